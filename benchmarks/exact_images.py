"""Measure how much clusters gain on images when the denoiser has no error, and when it blurs.

python benchmarks/exact_images.py TRAIN.npz

The exact denoiser of a set of images returns one of them, so a sampler's whole error is in how
often it returns each. Blurring its results adds an error that no sampler can remove.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

import partita
from common import JACKKNIFE_FOLD_COUNT, describe_hardware, format_jackknife, print_table
from exact_mixture import Mixture
from image_scores import compute_features
from papers import resize_images
from partita.evaluation.distances import compute_cubic_kernel, find_nearest_neighbors

STEP_COUNT = 10
SAMPLE_COUNT = 1500
BLURRED_SIZE = 16
KERNELS = {"DDPM": partita.DDPM, "DDIM": partial(partita.DPMSolver, order=1)}


def count_samples(mixture: Mixture, kernel_name: str) -> Tensor:
    """Return how many samples are nearest to each image, (N,)."""
    process = partita.GaussianProcess()
    kernel = KERNELS[kernel_name](process)
    samples = mixture.sample_chain(process, kernel, SAMPLE_COUNT, steps=STEP_COUNT, merge="fixed")
    _, indices = find_nearest_neighbors(samples, mixture.means)
    return indices.bincount(minlength=len(mixture.means))


def compute_kid_replicates(counts: Tensor, synthetic: Tensor, real: Tensor) -> np.ndarray:
    """Return the KID without each jackknife fold of the images. No image is paired with itself.

    Args:
        counts: The number of samples of each image, (N,).
        synthetic: The features of the images as they are sampled, (N, D).
        real: The features of the original images, (N, D).
    """
    folds = torch.arange(len(real)) % JACKKNIFE_FOLD_COUNT
    real_weights = (folds != torch.arange(JACKKNIFE_FOLD_COUNT)[:, None]).double()

    def average_kernel(x: Tensor, x_weights: Tensor, y: Tensor, y_weights: Tensor) -> Tensor:
        gram = compute_cubic_kernel(x, y).fill_diagonal_(0)
        pair_counts = x_weights.sum(1) * y_weights.sum(1) - (x_weights * y_weights).sum(1)
        return (x_weights @ gram * y_weights).sum(1) / pair_counts

    x, y = (synthetic, real_weights * counts), (real, real_weights)
    return (average_kernel(*x, *x) + average_kernel(*y, *y) - 2 * average_kernel(*x, *y)).numpy()


def generate_rows(images: np.ndarray, labels: np.ndarray) -> Iterator[list[str]]:
    features = {
        name: compute_features(pixels)
        for name, pixels in (("exact", images), ("blurred", resize_images(images, BLURRED_SIZE)))
    }
    points = torch.tensor(images).flatten(1) / 127.5 - 1
    divided = Mixture(points, torch.ones(len(points)), torch.tensor(labels).long())
    undivided = replace(divided, clusters=torch.zeros_like(divided.clusters))
    for kernel_name in KERNELS:
        counts = [count_samples(mixture, kernel_name) for mixture in (undivided, divided)]
        for name, synthetic in features.items():
            plain, fixed = (compute_kid_replicates(c, synthetic, features["exact"]) for c in counts)
            cells = format_jackknife(plain, 2), format_jackknife(fixed, 2)
            yield [kernel_name, name, *cells, format_jackknife(100 * (1 - fixed / plain), 0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="an .npz file with uint8 `images` and `labels`")
    parser.add_argument("-n", type=int, default=600, help="the number of images")
    arguments = parser.parse_args()
    data = np.load(arguments.data)
    indices = np.random.default_rng(0).permutation(len(data["labels"]))[: arguments.n]
    print(describe_hardware())
    rows = generate_rows(data["images"][indices], data["labels"][indices])
    print_table(["Kernel", "Denoiser", "KID", "With FC", "Gain, %"], rows)


if __name__ == "__main__":
    main()
