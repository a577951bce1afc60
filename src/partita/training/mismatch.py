"""A test of whether images are from the distribution that a network was trained on.

On its own distribution a trained network is the optimal denoiser, so no blend with another one
lowers its error. The other denoiser here is one Gaussian, fitted to a part of the images. On the
rest, the blend `x̂ + β (x̂_Gaussian − x̂)` with the least squared error should have `β` = 0.
"""

import math
import time
from typing import NamedTuple

import torch
from torch import Tensor

from partita.clusters.spectral import SpectralGaussians
from partita.data.dataset import Dataset
from partita.denoiser.denoiser import Denoiser
from partita.nets.base import Condition
from partita.processes.base import Moments
from partita.runtime import rng

# At this multiple of the level where a cluster is close to Gaussian, an estimate depends on the
# distribution's mean and covariance more than on the detail, which all photographs share.
_SIGMA_FACTOR = 3
_MAX_TESTED_VALUES = 2**19
_TESTED_COUNT_RANGE = (32, 96)
_MAX_FITTED_VALUES = 2**24
# A trained network is not exactly optimal, so `β` may be this large.
_TOLERANCE = 0.15
_MIN_Z_SCORE = 2.5


class Comparison(NamedTuple):
    """The result of the test.

    Attributes:
        gaussian_weight: `β`, which is ½ if both denoisers have the same error.
        standard_error: That of `β`.
        seconds_per_image: The time that the network took.
    """

    gaussian_weight: float
    standard_error: float
    seconds_per_image: float

    @property
    def is_mismatch(self) -> bool:
        return self.gaussian_weight > _TOLERANCE + _MIN_Z_SCORE * self.standard_error


@torch.no_grad()
def compare_with_gaussian(denoiser: Denoiser, dataset: Dataset, indices: Tensor) -> Comparison:
    """Test `denoiser` on up to half of the distinct samples at `indices` of `dataset`."""
    config, process, device = denoiser.config, denoiser.process, denoiser.device
    space, generator = config.space, rng.create_generator(config.training.seed, "mismatch")
    min_count, max_count = _TESTED_COUNT_RANGE
    count = min(max(_MAX_TESTED_VALUES // space.value_count, min_count), max_count)
    count = min(count, math.ceil(len(indices) / 2))
    order = indices[torch.randperm(len(indices), generator=generator)]
    fitted_count = min(
        max(len(order) - count, 1), math.ceil(_MAX_FITTED_VALUES / space.value_count)
    )
    gaussians = SpectralGaussians(1, space.shape)
    gaussians.fit([dataset.codec.encode(dataset.compact[order[-fitted_count:]])], generator)

    x, classes = dataset.codec.encode(dataset.compact[order[:count]]), dataset.labels[order[:count]]
    t = process.time_at(torch.tensor(_SIGMA_FACTOR * config.sigma_range[1], device=device))
    sigma = float(process.level(t))
    observation = x + sigma * rng.sample_normal(x, generator)
    wiener_gain = gaussians.eigenvalues / (gaussians.eigenvalues + sigma**2)
    offsets = gaussians.from_basis(wiener_gain * gaussians.to_basis(observation - gaussians.mean))

    start_time = time.monotonic()
    estimates = []
    for batch in torch.arange(count).split(config.training.batch_size):
        state = process.state_of(observation[batch].to(device), t)
        labels = classes[batch].to(device)
        output = denoiser(state, t, Condition(labels))
        estimates.append(output.belief(torch.zeros_like(labels), Moments.MEAN).mean.cpu())
    seconds = time.monotonic() - start_time

    estimate = torch.cat(estimates)
    differences = (gaussians.mean + offsets - estimate).flatten(1)
    errors = (x - estimate).flatten(1)
    total = differences.square().sum() + 1e-20
    weight = (differences * errors).sum() / total
    standard_error = (differences * (errors - weight * differences)).sum(1).norm() / total
    return Comparison(float(weight), float(standard_error), seconds / count)
