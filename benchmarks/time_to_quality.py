"""Compare a short run of partita's defaults with a long run of a diffusers training loop.

python benchmarks/time_to_quality.py TRAIN.npz... --test TEST.npz --keep DIRECTORY

The peer's update rate is measured first, and its minutes are converted to updates at that rate.
Models that the directory already contains are scored without being trained again.
"""

import argparse
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from diffusers import UNet2DModel

import partita
from common import UNLIMITED_UPDATES, describe_hardware, load_dataset, print_table, time_interleaved
from image_peer import (
    SCHEDULERS,
    TRAINING_SCHEDULER,
    PeerTrainer,
    build_small_network,
    generate_peer_images,
)
from image_scores import KIDScorer
from partita.data.dataset import Dataset

PEER_BATCH_SIZE = 64
UPDATES_PER_ROUND = 4
STEP_COUNT = 10
# On the cosine schedule, diffusers' Karras grid repeats a timestep and then fails.
COSINE_SCHEDULERS = [name for name in SCHEDULERS if "karras" not in name]


def create_peer_trainer(
    dataset: Dataset, channels_last: bool, total_update_count: int = UNLIMITED_UPDATES
) -> PeerTrainer:
    """Its network is conditioned on each image's class, as partita's is."""
    channel_count, image_size, _ = dataset.codec.space.shape
    torch.manual_seed(0)
    network = build_small_network(
        channel_count, sample_size=image_size, num_class_embeds=len(dataset.classes) or None
    )
    return PeerTrainer(
        network,
        dataset,
        PEER_BATCH_SIZE,
        channels_last=channels_last,
        total_update_count=total_update_count,
    )


def measure_peer_rate(dataset: Dataset) -> tuple[float, bool]:
    """Return the updates per minute in the faster memory format, and if that is channels-last."""
    jobs = {
        channels_last: partial(
            create_peer_trainer(dataset, channels_last).run_updates, UPDATES_PER_ROUND
        )
        for channels_last in (False, True)
    }
    return max(
        (60 * UPDATES_PER_ROUND / statistics.median(seconds), channels_last)
        for channels_last, seconds in time_interleaved(jobs, round_count=7).items()
    )


def train_peer(dataset: Dataset, minutes: float, output_directory: Path) -> None:
    updates_per_minute, channels_last = measure_peer_rate(dataset)
    print(f"The peer makes {updates_per_minute:.0f} updates a minute.")
    update_count = round(updates_per_minute * minutes)
    trainer = create_peer_trainer(dataset, channels_last, update_count)
    trainer.run_updates(update_count)
    network = trainer.apply_ema().to(memory_format=torch.contiguous_format)
    network.save_pretrained(output_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--test", required=True)
    parser.add_argument("--keep", type=Path, required=True, help="a directory for the models")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--peer-minutes", type=float, default=40)
    parser.add_argument("-n", type=int, default=1000)
    parser.add_argument("--peer-steps", type=int, nargs="+", default=[25, 100])
    parser.add_argument("--schedulers", nargs="*", default=COSINE_SCHEDULERS)
    arguments = parser.parse_args()
    model_directory = arguments.keep / "partita"
    peer_directory = arguments.keep / "diffusers"
    print(f"{describe_hardware()}, {arguments.n:,} samples")
    if not model_directory.exists():
        partita.fit(arguments.data, minutes=arguments.minutes).save(model_directory)
    if not peer_directory.exists():
        train_peer(load_dataset(arguments.data), arguments.peer_minutes, peer_directory)
    model = partita.load(model_directory)
    peer = UNet2DModel.from_pretrained(peer_directory)
    scorer = KIDScorer(np.load(arguments.test)["images"], arguments.keep)

    def generate_rows() -> Iterator[list[object]]:
        images = model.sample(arguments.n, steps=STEP_COUNT, seed=0)
        yield [STEP_COUNT, "partita", *scorer.compute_cells(images)]
        config = TRAINING_SCHEDULER.config
        for step_count in arguments.peer_steps:
            for name in arguments.schedulers:
                images = generate_peer_images(peer, config, name, step_count, arguments.n)
                yield [step_count, name, *scorer.compute_cells(images)]

    print_table(["Calls", "Method", *scorer.header], generate_rows())


if __name__ == "__main__":
    main()
