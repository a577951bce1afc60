"""Vary GDD's `η` and `ω` over three seeds, on small images, and test why a large `η` can lose.

python benchmarks/gdd_settings.py TRAIN.npz

KLUB weights a squared error by about `1/σ²`, and the lowest `σ²` is proportional to `1/η`. The row
with a capped weight has the noise of η = 10,000, and no weight above the largest of η = 1,000.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy.stats import sem
from torch import Tensor

import partita
from common import describe_hardware, format_estimate, print_table
from experiments import GDD
from papers import resize_images
from partita.data.space import Space
from partita.denoiser.preconditioning import PRECONDITIONERS, DirectPreconditioner, Estimate
from partita.evaluation.distances import compute_frechet_distance
from partita.recipes import RECIPES
from partita.recipes.published import PublishedRecipe

SEEDS = (0, 1, 2)
IMAGE_SIZE = 8
SAMPLE_COUNT = 512
STEP_COUNT = 50
NETWORK = {"type": "unet", "widths": [32, 32], "embedding": 64}
WEIGHT_CAP_RATIO = 10
VARIANTS: dict[str, dict[str, Any]] = {
    "η = 10,000, ω = 0.97": {},
    "η = 1,000": {"dirichlet": GDD["dirichlet"] | {"eta": 1000}},
    "η = 10,000, capped weight": {"recipe": "capped"},
    "ω = 0.95": {"dirichlet": {"omega": 0.95}},
    "ω = 0.99": {"dirichlet": {"omega": 0.99}},
}


class CappedPreconditioner(DirectPreconditioner):
    def weight_loss(self, loss: Tensor, estimate: Estimate) -> Tensor:
        weights = self.process.loss_scale(torch.linspace(0, 1, 100, device=loss.device))
        max_weight = weights.max() / WEIGHT_CAP_RATIO
        return loss * (max_weight / self.process.loss_scale(self.t)).clamp_max(1)


class CappedRecipe(PublishedRecipe):
    def get_preconditioning(self, space: Space, is_custom: bool) -> str:
        return "capped"


def generate_rows(images: np.ndarray, update_count: int) -> Iterator[list[str]]:
    real = torch.tensor(images).flatten(1).double() / 127.5
    base_settings = GDD | {"network": NETWORK, "updates": update_count, "held_out": 0}
    for name, changes in VARIANTS.items():
        distances = []
        for seed in SEEDS:
            model = partita.fit(images, seed=seed, quiet=True, **base_settings | changes)
            samples = model.sample(SAMPLE_COUNT, steps=STEP_COUNT, seed=seed)
            x = torch.tensor(samples).flatten(1) / 127.5
            distances.append(compute_frechet_distance(x, real.mean(0), real.T.cov()).value)
        yield [name, format_estimate(np.mean(distances), sem(distances))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="an .npz file with uint8 `images`")
    parser.add_argument("--updates", type=int, default=400)
    arguments = parser.parse_args()
    PRECONDITIONERS["capped"], RECIPES["capped"] = CappedPreconditioner, CappedRecipe()
    images = resize_images(np.load(arguments.data)["images"], IMAGE_SIZE)
    print(describe_hardware())
    print_table(["Settings", "Fréchet distance"], generate_rows(images, arguments.updates))


if __name__ == "__main__":
    main()
