"""Compare an adopted model with diffusers' schedulers, on the same weights and precision.

partita adopt CHECKPOINT --data TRAIN --out MODEL
python benchmarks/adopt.py CHECKPOINT MODEL TEST.npz --keep DIRECTORY

A method is `partita`, `partita/SAMPLER`, or one of diffusers' schedulers.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import diffusers
import numpy as np

import partita
from common import describe_hardware, print_table
from image_peer import SCHEDULERS, generate_peer_images
from image_scores import SECONDARY_FEATURES, KIDScorer
from partita.evaluation.features import DEFAULT_FEATURES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("checkpoint", "model", "test"):
        parser.add_argument(name)
    parser.add_argument("-n", type=int, default=1000)
    parser.add_argument("--steps", type=int, nargs="+", default=[3, 5, 10])
    parser.add_argument("--methods", nargs="+", default=["partita", *SCHEDULERS])
    parser.add_argument("--keep", type=Path, required=True, help="a directory for the samples")
    arguments = parser.parse_args()
    output_directory = arguments.keep
    pipeline = diffusers.DDPMPipeline.from_pretrained(arguments.checkpoint)
    model = partita.load(arguments.model)
    test_images = np.load(arguments.test)["images"]
    scorer = KIDScorer(test_images, output_directory, [DEFAULT_FEATURES, SECONDARY_FEATURES])

    def generate_images(method: str, step_count: int) -> np.ndarray:
        library, _, sampler = method.partition("/")
        if library == "partita":
            return model.sample(arguments.n, steps=step_count, sampler=sampler or None, seed=0)
        config = pipeline.scheduler.config
        return generate_peer_images(pipeline.unet, config, method, step_count, arguments.n)

    def generate_rows() -> Iterator[list[object]]:
        for step_count in arguments.steps:
            for method in arguments.methods:
                images = generate_images(method, step_count)
                file_name = f"{method.replace('/', '-')}-{step_count}"
                np.savez(output_directory / file_name, images=images)
                yield [step_count, method, *scorer.compute_cells(images)]

    print(f"{describe_hardware()}, {arguments.n:,} samples")
    print_table(["Calls", "Method", *scorer.header], generate_rows())


if __name__ == "__main__":
    main()
