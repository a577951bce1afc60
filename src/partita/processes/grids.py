"""Time grids: the decreasing times, (`step_count`,), at which a sampler calls the denoiser."""

import torch
from torch import Tensor

from partita.processes.base import Process
from partita.processes.schedules import DISCRETE_TIME_COUNT

_MAX_GEOMETRIC_STEP_COUNT = 350
_KARRAS_RHO = 5


def build_uniform_grid(step_count: int) -> Tensor:
    """Build DC-DPM's grid: uniform from 1 to 0, rounded to the 1,000 training times.

    A grid of more than 1,000 steps is not rounded.
    """
    times = torch.linspace(1, 0, step_count, dtype=torch.float64)
    if step_count <= DISCRETE_TIME_COUNT:
        times = (times * (DISCRETE_TIME_COUNT - 1)).round() / (DISCRETE_TIME_COUNT - 1)
    return times.float()


def build_geometric_grid(process: Process, step_count: int) -> Tensor:
    """Build GDD's grid: geometric in `α` up to 350 steps, and uniform in time above that.

    It excludes `t = 0`, so the network never gets `α = 1`.
    """
    fractions = torch.linspace(1, 0, step_count + 1)[:-1]
    if step_count > _MAX_GEOMETRIC_STEP_COUNT:
        return fractions
    sigma_min, sigma_max = process.level(torch.tensor([0.0, 1.0]))
    return process.time_at(sigma_min * (sigma_max / sigma_min) ** fractions)


def build_karras_grid(
    process: Process, step_count: int, sigma_start: float, sigma_end: float
) -> Tensor:
    """Build a grid that is uniform in `σ^(1/ρ)`, with `ρ = 5` (Karras et al., 2022).

    Args:
        process: Both noise levels are clamped to the range of its schedule.
        step_count: The number of times.
        sigma_start: The first noise level.
        sigma_end: The last noise level; at most half of the first.
    """
    sigma_min, sigma_max = process.level(torch.tensor([0.0, 1.0])).tolist()
    sigma_start = min(max(sigma_start, 2 * sigma_min), sigma_max)
    sigma_end = max(min(sigma_end, sigma_start / 2), sigma_min)
    exponent = 1 / _KARRAS_RHO
    roots = torch.linspace(sigma_start**exponent, sigma_end**exponent, step_count)
    return process.time_at(roots**_KARRAS_RHO)
