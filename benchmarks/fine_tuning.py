"""Compare fine-tuning a diffusers checkpoint with a plain diffusers loop that has twice the time.

python benchmarks/fine_tuning.py CHECKPOINT TRAIN.npz TEST.npz --keep DIRECTORY

The peer's update rate is measured first, and its minutes are converted to updates at that rate.
Models that the directory already contains are scored without being trained again.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import diffusers
import numpy as np
import torch

import partita
from common import describe_hardware, format_estimate, print_table, time_interleaved
from image_peer import SCHEDULERS, PeerTrainer, generate_peer_images
from partita.data.dataset import Dataset
from partita.data.reading import read_data
from partita.evaluation.features import DEFAULT_FEATURES, FeatureNetwork
from partita.evaluation.images import ImageEvaluator
from partita.runtime.distributed import SINGLE_PROCESS
from partita.runtime.hardware import has_bfloat16, select_device
from partita.settings import make_settings

PEER_TIME_FACTOR = 2
PEER_BATCH_SIZE = 8
# The default of diffusers' training example.
PEER_LEARNING_RATE = 1e-4
SCORE_NAMES = ("recall", "near_copies", "near_copies_baseline")


def train_peer(arguments: argparse.Namespace, images: np.ndarray, directory: Path) -> None:
    pipeline = diffusers.DDPMPipeline.from_pretrained(arguments.checkpoint)
    settings = make_settings()
    create_trainer = partial(
        PeerTrainer,
        dataset=Dataset.from_raw(read_data(images, settings), settings),
        batch_size=PEER_BATCH_SIZE,
        bfloat16=has_bfloat16(select_device()),
        channels_last=has_bfloat16(select_device()),  # it is slower in float32
        learning_rate=PEER_LEARNING_RATE,
        scheduler=pipeline.scheduler,
    )
    update_count = arguments.peer_updates
    if update_count is None:
        job = partial(create_trainer(copy.deepcopy(pipeline.unet)).run_updates, 1)
        seconds = statistics.median(time_interleaved({"peer": job}, round_count=3)["peer"])
        update_count = max(1, round(60 * PEER_TIME_FACTOR * arguments.minutes / seconds))
    print(f"The peer makes {update_count:,} updates.")
    torch.manual_seed(0)
    trainer = create_trainer(pipeline.unet.train(), total_update_count=update_count)
    trainer.run_updates(update_count)
    trainer.apply_ema().to(memory_format=torch.contiguous_format)
    pipeline.save_pretrained(directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("checkpoint", "train", "test"):
        parser.add_argument(name)
    parser.add_argument("--keep", type=Path, required=True, help="a directory for the results")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--updates", type=int, help="partita's budget, instead of the minutes")
    parser.add_argument("--peer-updates", type=int, help="the peer's, instead of the minutes")
    parser.add_argument("--train-count", type=int, help="use a random subset of this many images")
    parser.add_argument("-n", type=int, default=1000)
    parser.add_argument("--steps", type=int, nargs="+", default=[4])
    parser.add_argument("--methods", nargs="+", default=["partita", *SCHEDULERS])
    arguments = parser.parse_args()
    model_directory, peer_directory = arguments.keep / "partita", arguments.keep / "diffusers"
    train = np.load(arguments.train)
    indices = np.random.default_rng(0).permutation(len(train["images"]))[: arguments.train_count]
    images, labels = train["images"][indices], train["labels"][indices]

    print(f"{describe_hardware()}, {len(images):,} training images, {arguments.n:,} samples")
    if "partita" in arguments.methods:
        start_time = time.process_time()
        partita.fit(
            images,
            labels,
            pretrained=arguments.checkpoint,
            minutes=None if arguments.updates else arguments.minutes,
            updates=arguments.updates,
            out=model_directory,
            resume=True,
        )
        print(f"partita took {(time.process_time() - start_time) / 60:.1f} minutes of CPU time.")
    if set(arguments.methods) != {"partita"} and not peer_directory.exists():
        train_peer(arguments, images, peer_directory)

    def generate_images(method: str, step_count: int) -> np.ndarray:
        if method == "partita":
            return partita.load(model_directory).sample(arguments.n, steps=step_count, seed=0)
        peer = diffusers.DDPMPipeline.from_pretrained(peer_directory)
        config = peer.scheduler.config
        return generate_peer_images(peer.unet, config, method, step_count, arguments.n)

    network = FeatureNetwork(DEFAULT_FEATURES, SINGLE_PROCESS)
    evaluator = ImageEvaluator(np.load(arguments.test)["images"], images, network, None)

    def generate_rows() -> Iterator[list[object]]:
        for step_count in arguments.steps:
            for method in arguments.methods:
                samples = generate_images(method, step_count)
                np.savez(
                    arguments.keep / f"{method.replace('/', '-')}-{step_count}", images=samples
                )
                scores = evaluator.compute_scores(samples)
                kid = format_estimate(scores["kid"], scores["kid_error"])
                yield [step_count, method, kid, *(f"{scores[name]:.3f}" for name in SCORE_NAMES)]

    print_table(["Calls", "Method", "KID", *SCORE_NAMES], generate_rows())


if __name__ == "__main__":
    main()
