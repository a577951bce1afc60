"""Compare an adopted model's inpainting with diffusers' RePaint, on the same weights.

python benchmarks/inpainting.py CHECKPOINT MODEL TEST.npz

The masks alternate between the central square, the right half and the bottom half. A score is the
distance from the original image, in features as in RePaint's paper, and in the hidden pixels.
"""

import argparse

import diffusers
import numpy as np
import torch
from scipy.stats import sem

import partita
from common import describe_hardware, format_estimate, print_table
from image_scores import compute_features
from partita.runtime.hardware import select_device


def build_masks(count: int, size: int) -> np.ndarray:
    """Return (`count`, `size`, `size`), true where a pixel is hidden."""
    masks = np.zeros((3, size, size), bool)
    masks[0, size // 4 : -size // 4, size // 4 : -size // 4] = True
    masks[1, :, size // 2 :] = masks[2, size // 2 :] = True
    return np.resize(masks, (count, size, size))


def run_repaint(
    checkpoint: str, images: np.ndarray, masks: np.ndarray, schedule: list[int]
) -> tuple[np.ndarray, int]:
    """Return the completed images, and the number of network calls for each."""
    source = diffusers.DDPMPipeline.from_pretrained(checkpoint)
    scheduler = diffusers.RePaintScheduler.from_config(source.scheduler.config)
    pipeline = diffusers.RePaintPipeline(source.unet, scheduler).to(select_device())
    pipeline.set_progress_bar_config(disable=True)
    calls = []
    source.unet.register_forward_hook(lambda *_: calls.append(None))
    step_count, jump_length, repeat_count = schedule
    completed = pipeline(
        torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1,
        torch.tensor(~masks)[:, None].float(),
        num_inference_steps=step_count,
        eta=1.0,  # DDPM's steps, as in the paper
        jump_length=jump_length,
        jump_n_sample=repeat_count,
        generator=torch.Generator().manual_seed(0),
        output_type="np",
    ).images
    return np.where(masks[..., None], (255 * completed).round(), images).astype(np.uint8), len(
        calls
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("checkpoint", "model", "test"):
        parser.add_argument(name)
    parser.add_argument("-n", type=int, default=96)
    parser.add_argument("--steps", type=int, nargs="+", default=[20])
    parser.add_argument(
        "--repaint", type=int, nargs=3, default=[25, 5, 5], metavar=("STEPS", "JUMP", "REPEATS")
    )
    arguments = parser.parse_args()
    images = np.load(arguments.test)["images"][: arguments.n]
    masks, real = build_masks(*images.shape[:2]), compute_features(images)

    def compute_distances(completed: np.ndarray) -> np.ndarray:
        """Return the cosine distance of features and the RMSE of hidden pixels, (2, N)."""
        similarity = torch.cosine_similarity(compute_features(completed), real).numpy()
        errors = np.square(completed - images.astype(float)).mean(3)
        return np.stack([1 - similarity, np.sqrt(errors.mean((1, 2), where=masks))])

    def format_means(distances: np.ndarray) -> list[str]:
        return [format_estimate(values.mean(), sem(values), 3) for values in distances]

    completed, call_count = run_repaint(arguments.checkpoint, images, masks, arguments.repaint)
    baseline = compute_distances(completed)
    rows = [["RePaint", call_count, *format_means(baseline), "", ""]]
    model = partita.load(arguments.model)
    for step_count in arguments.steps:
        distances = compute_distances(model.complete(images, masks, steps=step_count, seed=0))
        differences = format_means(distances - baseline)
        rows.append(["partita", step_count, *format_means(distances), *differences])
    print(f"{describe_hardware()}, {len(images)} images")
    print_table(
        ["Method", "Calls", "Features", "Pixels", "Less RePaint's: features", "pixels"], rows
    )


if __name__ == "__main__":
    main()
