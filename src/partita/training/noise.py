"""Resolution of the process: its schedule, groups and constants, fitted to the data's variance."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import asdict, replace
from torch import Tensor

from partita.clusters.partition import compute_principal_axes
from partita.data.space import Space
from partita.denoiser.config import DirichletConfig, GaussianConfig, ProcessConfig
from partita.errors import PartitaError
from partita.processes.dirichlet.groupings import RANDOM_GROUPINGS, build_named_grouping
from partita.processes.dirichlet.process import DirichletProcess
from partita.processes.schedules import BetaLinear, Discrete, Schedule, Sigmoid
from partita.runtime import rng
from partita.settings import Settings
from partita.training.defaults import get_defaults
from partita.training.partitioning import read_indices

_CPU = torch.device("cpu")
_MAX_MEASURED_VALUES = 2**22
# The lowest noise level, as a fraction of the typical standard deviation within a cluster.
_MIN_SIGMA_FACTOR = 0.04
# The noise level that hides the class, as a multiple of the largest standard deviation.
_CLASS_HIDING_FACTOR = 3
_FITTED_SCHEDULE_POWER = 0.7
# A small η can put both ends of the range at α = 1.
_MIN_LOG_ODDS_SPAN = 4


def measure_sigma_range(
    cluster_samples: Sequence[Tensor], space: Space, must_hide_class: bool, seed: int
) -> tuple[float, float]:
    """Return the noise levels below which nothing is hidden, and above which all is Gaussian."""
    count = math.ceil(_MAX_MEASURED_VALUES / space.value_count / len(cluster_samples)) + 8
    residuals = torch.cat([(x[:count] - x.mean(0)).flatten(1) for x in cluster_samples])
    axis = compute_principal_axes(residuals, 1, rng.create_generator(seed, "widest axis"))
    typical_std, max_std = (
        max(float(values.square().mean().sqrt()), 1e-3) for values in (residuals, residuals @ axis)
    )
    sigma_max = get_defaults(space).max_sigma_factor * math.sqrt(typical_std * max_std)
    if must_hide_class:
        sigma_max = max(sigma_max, _CLASS_HIDING_FACTOR * max_std)
    return typical_std * _MIN_SIGMA_FACTOR, sigma_max


def resolve_process(
    settings: Settings,
    space: Space,
    sigma_range: tuple[float, float],
    fits_schedule: bool,
    schedule: Schedule | None,
) -> ProcessConfig:
    """With `fits_schedule`, and no schedule given or requested, it spans just `sigma_range`."""
    is_fitted = fits_schedule and settings.schedule is None and schedule is None
    schedule = schedule or _get_published_schedule(settings)
    config: ProcessConfig = GaussianConfig(schedule, settings.target)
    if settings.process == "dirichlet":
        config = _resolve_dirichlet(settings, space, schedule, sigma_range if is_fitted else None)
    if not is_fitted:
        return config
    first, last = config.build_process(space, _CPU).log_odds_at(torch.tensor(sigma_range)).tolist()
    power = settings.schedule_power or _FITTED_SCHEDULE_POWER
    return replace(config, schedule=Sigmoid(first, min(last, first - _MIN_LOG_ODDS_SPAN), power))


def _get_published_schedule(settings: Settings) -> Schedule:
    name = settings.schedule or ("linear" if settings.process == "gaussian" else "sigmoid")
    if name == "sigmoid":
        return Sigmoid(power=settings.schedule_power or 1.0)
    return BetaLinear() if name == "beta-linear" else Discrete(name)


def _resolve_dirichlet(
    settings: Settings, space: Space, schedule: Schedule, sigma_range: tuple[float, float] | None
) -> DirichletConfig:
    """Fit `scale` and `eta` to `sigma_range`, or use GDD's values if it is `None`."""
    requested = settings.dirichlet
    constants: dict[str, Any] = asdict(requested) | {
        "eta": requested.eta or DirichletProcess.eta,
        "scale": requested.scale or DirichletProcess.scale,
    }
    config = DirichletConfig(schedule, _resolve_groups(settings, space), **constants)
    if sigma_range is None:
        return config
    sigma_min, sigma_max = sigma_range
    # `scale` keeps two counts in a part at `sigma_max`, and `eta` reaches `sigma_min` at α = ½.
    max_scale = 2 * space.bound * config.shift / (sigma_max * math.sqrt(2))
    config = replace(config, scale=requested.scale or min(max_scale, 0.975 * (1 - config.shift)))
    unit_process = replace(config, schedule=Sigmoid(0, 0), eta=1.0).build_process(space, _CPU)
    unit_sigma = float(unit_process.level(torch.zeros(())))
    return replace(config, eta=requested.eta or (unit_sigma / sigma_min) ** 2)


def _resolve_groups(settings: Settings, space: Space) -> str | list[int] | None:
    """A grouping that is random or read from a file becomes a list, which the model stores."""
    groups = settings.groups
    if groups is None:
        return get_defaults(space).groups
    if isinstance(groups, list) or "." in groups:
        return _reshape_grouping(read_indices(groups), space.shape).flatten().tolist()
    grouping = build_named_grouping(groups, space.shape, settings.dirichlet.patch, settings.seed)
    return grouping.flatten().tolist() if groups in RANDOM_GROUPINGS else groups


def _reshape_grouping(grouping: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Accept a grouping that is flat, in `shape`, channels-last, or one index for each pixel."""
    if grouping.shape in (shape, (math.prod(shape),)):
        return grouping
    if grouping.shape == (*shape[1:], shape[0]):
        return grouping.movedim(-1, 0)
    if grouping.shape == shape[1:]:
        return grouping.expand(shape)
    raise PartitaError(
        f"`groups` must have the shape of a sample, {shape}; got {tuple(grouping.shape)}."
    )
