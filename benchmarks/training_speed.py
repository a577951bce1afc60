"""Compare the training throughput on images with that of a small diffusers `UNet2DModel`.

python benchmarks/training_speed.py IMAGES.npz
"""

import argparse
from collections.abc import Iterator
from functools import partial

from common import (
    PROCESSES,
    UNLIMITED_UPDATES,
    describe_hardware,
    format_quartiles,
    format_ratios,
    iterate_updates,
    load_dataset,
    print_table,
    time_interleaved,
)
from image_peer import PeerTrainer, build_small_network, count_parameters
from partita import Status
from partita.settings import make_settings
from partita.training.trainer import Trainer

UPDATES_PER_ROUND = 3
BASELINE_NAME = "diffusers, float32"
PEER_OPTIONS = {
    BASELINE_NAME: {"bfloat16": False},
    "diffusers, bfloat16": {"bfloat16": True},
    "diffusers, bfloat16, channels-last": {"bfloat16": True, "channels_last": True},
}


def run_round(updates: Iterator[Status]) -> None:
    for _ in range(UPDATES_PER_ROUND):
        next(updates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--rounds", type=int, default=8)
    arguments = parser.parse_args()
    dataset = load_dataset(arguments.data)

    jobs = {}
    parameter_counts = {}
    for process in PROCESSES:
        name = f"partita, {process}"
        trainer = Trainer(dataset, make_settings(process=process, updates=UNLIMITED_UPDATES))
        denoiser = trainer.denoiser
        jobs[name] = partial(run_round, iterate_updates(trainer))
        parameter_counts[name] = sum(map(count_parameters, (denoiser.network, denoiser.head)))
    batch_size = denoiser.config.training.batch_size
    for name, options in PEER_OPTIONS.items():
        network = build_small_network(dataset.codec.space.shape[0])
        peer = PeerTrainer(network, dataset, batch_size, **options)
        jobs[name] = partial(peer.run_updates, UPDATES_PER_ROUND)
        parameter_counts[name] = count_parameters(network)

    seconds = time_interleaved(jobs, arguments.rounds)
    images_per_round = UPDATES_PER_ROUND * batch_size
    rows = (
        [
            name,
            f"{parameter_counts[name]:,}",
            format_quartiles((images_per_round / duration for duration in durations), digits=0),
            format_ratios(seconds[BASELINE_NAME], durations, digits=1),
        ]
        for name, durations in seconds.items()
    )
    print(f"{describe_hardware()}, batch {batch_size}")
    print_table(["Loop", "Weights", "Images a second", "× the float32 peer"], rows)


if __name__ == "__main__":
    main()
