"""Noise schedules: the fraction of the signal that remains at a time `t` in [0, 1].

The fraction is `α²` for Gaussian noise and `α` for Dirichlet noise. A schedule's `log_odds(t)`
returns its logit, in the shape of `t`. The logit keeps its precision at both ends of the range,
where the fraction does not.
"""

import math
from typing import Literal

import msgspec
import numpy as np
import torch
from torch import Tensor

from partita.runtime.hardware import get_constant

DISCRETE_TIME_COUNT = 1000

# At t = 0 the beta-linear fraction is exactly 1, and its logit is infinite.
_MIN_BETA_LINEAR_TIME = 1e-5
_COSINE_OFFSET = 0.008
_MAX_COSINE_BETA = 0.999


class Sigmoid(msgspec.Struct, frozen=True, tag="sigmoid", forbid_unknown_fields=True):
    """A schedule whose log-odds are linear in a power of the time. The defaults are GDD's.

        fraction(t) = sigmoid(first + (last − first) t^power)

    Attributes:
        first: The log-odds at `t = 0`.
        last: The log-odds at `t = 1`.
        power: The exponent of the time.
    """

    first: float = 10.0
    last: float = -13.0
    power: float = 1.0

    def log_odds(self, t: Tensor) -> Tensor:
        """Return the logit of the signal fraction, in the shape of `t`."""
        return self.first + (self.last - self.first) * t**self.power


class BetaLinear(msgspec.Struct, frozen=True, tag="beta-linear", forbid_unknown_fields=True):
    """Beta Diffusion's schedule with a linear rate `β(t)`: `fraction(t) = exp(−0.1t − 9.95t²)`."""

    def log_odds(self, t: Tensor) -> Tensor:
        """Return the logit of the signal fraction, in the shape of `t`."""
        t = t.clamp_min(_MIN_BETA_LINEAR_TIME)
        exponent = t * (0.1 + 9.95 * t)
        return -exponent.expm1().log()


class Discrete(msgspec.Struct, frozen=True, tag="discrete", forbid_unknown_fields=True):
    """A published schedule of 1,000 timesteps, with the log-odds interpolated between them.

        fraction(t) = Π_{i ≤ n} (1 − β_i),  n = 1 + 999t

    Attributes:
        name: `linear` has `β` linear from 1e-4 to 0.02. `cosine` has an offset of 0.008 and `β` at
            most 0.999. `latent` has `√β` linear, and `β` from 0.0015 to 0.0195.
    """

    name: Literal["linear", "cosine", "latent"] = "linear"

    def log_odds(self, t: Tensor) -> Tensor:
        """Return the logit of the signal fraction, in the shape of `t`."""
        return _interpolate_constant(_LOG_ODDS[self.name], t)


class Tabulated(msgspec.Struct, frozen=True, tag="tabled", forbid_unknown_fields=True):
    """The schedule of an adopted checkpoint.

    Attributes:
        table: The log-odds at uniformly spaced times from 0 to 1.
    """

    table: tuple[float, ...]

    def log_odds(self, t: Tensor) -> Tensor:
        """Return the logit of the signal fraction, in the shape of `t`."""
        return _interpolate_constant(self.table, t)


type Schedule = Sigmoid | BetaLinear | Discrete | Tabulated


def interpolate(table: Tensor, t: Tensor, *columns: Tensor) -> Tensor:
    """Linearly interpolate `table`, whose rows are uniformly spaced over [0, 1], at times `t`.

    `columns` index its other dimensions, and broadcast with `t`.
    """
    position = t * (len(table) - 1)
    index = position.floor().long().clamp(0, len(table) - 2)
    return torch.lerp(table[index, *columns], table[index + 1, *columns], position - index)


def _interpolate_constant(table: tuple[float, ...], t: Tensor) -> Tensor:
    return interpolate(get_constant(table, t.device).to(t.dtype), t)


def _tabulate_log_odds(betas: np.ndarray) -> tuple[float, ...]:
    fractions = (1 - betas).cumprod()
    return tuple(np.log(fractions / (1 - fractions)).tolist())


def _compute_cosine_betas() -> np.ndarray:
    times = np.linspace(0, 1, DISCRETE_TIME_COUNT + 1)
    fractions = np.cos((times + _COSINE_OFFSET) / (1 + _COSINE_OFFSET) * math.pi / 2) ** 2
    return np.minimum(1 - fractions[1:] / fractions[:-1], _MAX_COSINE_BETA)


_LOG_ODDS = {
    "linear": _tabulate_log_odds(np.linspace(1e-4, 0.02, DISCRETE_TIME_COUNT)),
    "latent": _tabulate_log_odds(np.linspace(0.0015**0.5, 0.0195**0.5, DISCRETE_TIME_COUNT) ** 2),
    "cosine": _tabulate_log_odds(_compute_cosine_betas()),
}
