"""Reproduce DC-DPM's Tables 1 and 2 by fine-tuning a diffusers checkpoint on its own data.

python benchmarks/pretrained_kernels.py google/ddpm-cifar10-32 TRAIN.npz... --keep DIRECTORY

One copy gets the labels as clusters, and one gets none. Both have the published recipe and equal
updates, and a third copy becomes the label network. The control is the copy with clusters, after
each cluster's embedding is replaced by their mean. The directory caches the models and the
samples, so a second run continues the first.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from rich.console import Console
from torch import Tensor

import partita
from common import (
    JACKKNIFE_FOLD_COUNT,
    describe_hardware,
    format_jackknife,
    format_proportion,
    print_table,
)
from experiments import KERNEL_FIDS, KERNEL_METHODS, Method
from image_scores import REFERENCE_IMAGE_COUNT, compute_features, create_classifier
from papers import compute_cache_key
from partita.data.dataset import Dataset
from partita.data.raw import RawData
from partita.data.reading import read_data
from partita.denoiser.config import ModelConfig
from partita.evaluation.distances import compute_cubic_kernel, compute_mmd
from partita.evaluation.features import DEFAULT_FEATURES
from partita.model import is_model_directory
from partita.processes.base import Kernel
from partita.recipes.published import PublishedRecipe
from partita.settings import make_settings
from partita.training.fit import run_trainer
from partita.training.sources import read_source
from partita.training.trainer import Trainer

# With no held-out images, no run stops early.
SETTINGS = {"recipe": "published", "conditional": False, "held_out": 0, "learning_rate": 2e-4}
SCHEDULE = partita.Discrete("linear")
MAX_LOG_ODDS_ERROR = 0.01
CONTROL_SUFFIX = ", control"
HEADER = ["Steps", "Method", "KID", "Gain, %", "Over the control", "The paper's", "Class accuracy"]


class LabeledFeatures(NamedTuple):
    """The features of images, (N, D), and their labels, (N,)."""

    features: Tensor
    labels: np.ndarray


def fine_tune(checkpoint: str, raw: RawData, changes: dict[str, Any]) -> partita.Model:
    """Train as `fit` does, which gives a checkpoint another recipe than the published one."""
    source, times = read_source(checkpoint, None), torch.linspace(0, 1, 100)
    error = float((source.schedule.log_odds(times) - SCHEDULE.log_odds(times)).abs().max())
    if error > MAX_LOG_ODDS_ERROR:
        sys.exit(f"`checkpoint` must have the linear schedule; its log-odds differ by {error:.2g}.")
    source.schedule = SCHEDULE  # the recipe caps the last step's variance by the schedule's name
    settings = make_settings(
        pretrained=checkpoint, **source.get_required_settings() | SETTINGS | changes
    )
    trainer = Trainer(Dataset.from_raw(raw, settings), settings, source=source)
    return run_trainer(trainer, seconds=0, console=Console(stderr=True))


def cap_last_variance(variance: float | None) -> AbstractContextManager[object]:
    """Replace the papers' cap on the variance of the last step, unless `variance` is `None`."""

    def configure_kernel(config: ModelConfig, kernel: Kernel) -> Kernel:
        is_stochastic = isinstance(kernel, partita.DDPM)
        return replace(kernel, last_variance=variance) if is_stochastic else kernel

    if variance is None:
        return nullcontext()
    return patch.object(PublishedRecipe, "configure_kernel", staticmethod(configure_kernel))


class Comparison:
    """The samples of each method, and their scores against training images."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._raw = raw = read_data(arguments.data, make_settings())
        indices = np.random.default_rng(0).permutation(len(raw.content))[:REFERENCE_IMAGE_COUNT]
        self._real = self._load_features(
            compute_cache_key(arguments.data), lambda: (raw.content[indices], raw.labels[indices])
        )
        self._classifier = create_classifier().fit(*self._real)

    def generate_rows(self, step_count: int, sampler: str) -> Iterator[list[object]]:
        """The methods start from the same noise, so a gain has the error of paired samples."""
        plain, fixed, label = (m for m in KERNEL_METHODS if m.sampling["sampler"] == sampler)
        control = replace(fixed, name=f"{plain.name}{CONTROL_SUFFIX}", published_fid={})
        methods = plain, control, fixed, label
        sample_sets = [self._load_samples(method, step_count) for method in methods]
        replicate_sets = [self._compute_kid_replicates(samples.features) for samples in sample_sets]
        baselines = replicate_sets[:2]
        for method, samples, replicates in zip(methods, sample_sets, replicate_sets, strict=True):
            kid = compute_mmd(samples.features, self._real.features, compute_cubic_kernel)
            fid = method.published_fid.get(step_count)
            yield [
                step_count,
                method.name,
                f"{kid.value:.3g} ± {kid.error:.2g}",
                *(format_jackknife(100 * (1 - replicates / baseline), 0) for baseline in baselines),
                "" if fid is None else f"{100 * (1 - fid / plain.published_fid[step_count]):.0f}",
                format_proportion(self._classifier.score(*samples), len(samples.labels)),
            ]

    def _load_samples(self, method: Method, step_count: int) -> LabeledFeatures:
        arguments = self._arguments
        heads = {"share": arguments.heads_share, "label_network": "separate"}
        budget = {"updates": arguments.updates, "batch_size": arguments.batch_size}
        changes = budget | method.training | {"heads": heads}
        run_key = compute_cache_key(arguments.checkpoint, arguments.data, changes)
        model_directory = arguments.keep / run_key
        if not is_model_directory(model_directory):
            fine_tune(arguments.checkpoint, self._raw, changes).save(model_directory)

        def generate_images() -> tuple[np.ndarray, np.ndarray]:
            model = partita.load(model_directory)
            if method.name.endswith(CONTROL_SUFFIX):
                embeddings = model.denoiser.network.clusters.weight.detach()
                embeddings[:] = embeddings.mean(0)
            options = {"steps": step_count, "seed": 0, "return_labels": True}
            with cap_last_variance(arguments.last_variance):
                return model.sample(arguments.n, **options, **method.sampling)

        key = compute_cache_key(
            run_key, method.name, step_count, arguments.n, arguments.last_variance
        )
        return self._load_features(key, generate_images)

    def _compute_kid_replicates(self, features: Tensor) -> np.ndarray:
        """Return the KID without each jackknife fold of the samples."""
        folds = torch.arange(len(features)) % JACKKNIFE_FOLD_COUNT
        subsets = (features[folds != fold] for fold in folds.unique())
        real = self._real.features
        return np.array([compute_mmd(x, real, compute_cubic_kernel).value for x in subsets])

    def _load_features(
        self, key: str, generate_images: Callable[[], tuple[np.ndarray, np.ndarray]]
    ) -> LabeledFeatures:
        """Cache the images and their features apart, so that another network can score them."""
        directory, network_name = self._arguments.keep, self._arguments.features
        images_path = directory / f"{key}.npz"
        features_path = directory / f"{compute_cache_key(key, network_name)}.npy"
        if not images_path.exists():
            images, labels = generate_images()
            np.savez(images_path, images=images, labels=labels.astype(str))
        with np.load(images_path) as file:
            if not features_path.exists():
                np.save(features_path, compute_features(file["images"], network_name))
            return LabeledFeatures(torch.from_numpy(np.load(features_path)), file["labels"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("data", nargs="+")
    parser.add_argument("--keep", type=Path, required=True, help="the cache directory")
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--heads-share", type=float, default=0.5, help="a multiple of --updates")
    parser.add_argument("--steps", type=int, nargs="+", default=[10, 25])
    parser.add_argument("--samplers", nargs="+", choices=KERNEL_FIDS, default=KERNEL_FIDS)
    parser.add_argument("--last-variance", type=float, help="replaces the papers' cap")
    parser.add_argument("--features", default=DEFAULT_FEATURES)
    parser.add_argument("-n", type=int, default=2048)
    arguments = parser.parse_args()
    arguments.keep.mkdir(parents=True, exist_ok=True)
    comparison = Comparison(arguments)
    cells = product(arguments.steps, arguments.samplers)
    print(f"{describe_hardware()}, {arguments.n:,} samples")
    print_table(HEADER, (row for cell in cells for row in comparison.generate_rows(*cell)))


if __name__ == "__main__":
    main()
