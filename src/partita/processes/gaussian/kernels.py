"""Stochastic reverse kernels for Gaussian noise.

In terms of the observation `y = x_t/α_t` and its noise level `σ`, the exact step given `x` is
`N((1 − c) y + c x, c σ_s²)` with `c = 1 − σ_s²/σ_t²` (DC-DPM, Eq. 25). The kernels differ in the
moments of `x` that they propagate through that step.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from partita.processes.base import Belief, Chain, Kernel, Moments, broadcast_per_sample
from partita.processes.gaussian.process import GaussianProcess
from partita.runtime import rng
from partita.runtime.rng import GeneratorLike

# The two-component mixture exists up to a skewness of 0.707, where its components' variance is 0.
_MAX_SKEWNESS = 0.6


@dataclass(frozen=True)
class DDPM(Kernel):
    """The exact reverse step with the estimate `x̂` substituted for `x` (Ho et al., 2020).

        y_s ~ N((1 − c) y_t + c x̂, c σ_s²),  c = 1 − σ_s²/σ_t²

    `y` is the observation and `σ` its noise level.

    Attributes:
        process: The Gaussian process.
        last_variance: The maximum variance of the step to `t = 0`. The papers set one for pixels.
        moments_cutoff: A step that ends below this noise level uses only the mean of `x`.
    """

    process: GaussianProcess
    last_variance: float = torch.inf
    moments_cutoff: float = field(default=0.0, kw_only=True)

    def step(
        self, chain: Chain, belief: Belief, t: Tensor, s: Tensor, generator: GeneratorLike = None
    ) -> Chain:
        log_odds = self.process.schedule.log_odds
        c = -(log_odds(t) - log_odds(s)).expm1()
        mean = self.process.observe(chain.state, t).lerp(belief.mean, c)
        sigma_s = self.process.level(s)
        variance = c * sigma_s.square()
        pull = c.where(sigma_s >= self.moments_cutoff, 0)
        if self.moments is not Moments.MEAN:
            assert belief.variance is not None
            variance = variance + pull.square() * belief.variance.clamp_min(0)
        variance = variance.where(s > 0, variance.clamp_max(self.last_variance))
        deviation = self.deviation(variance.expand_as(mean), pull, belief, generator)
        return Chain(self.process.state_of(mean + deviation, s))

    def deviation(
        self, variance: Tensor, pull: Tensor, belief: Belief, generator: GeneratorLike
    ) -> Tensor:
        """Sample the deviation of `y_s` from its mean, (B, ...).

        Args:
            variance: The variance of the step, (B, ...).
            pull: The weight `c` of `x̂` in the mean, (); 0 below `moments_cutoff`.
            belief: The moments of `x`.
            generator: The source of random values.
        """
        return variance.sqrt() * rng.sample_normal(variance, generator)


class AnalyticDPM(DDPM):
    """`DDPM` with one variance `v` of `x` for each time and cluster (Bao et al., 2022b).

        y_s ~ N((1 − c) y_t + c x̂, c σ_s² + c² v)

    The arguments and the other symbols are those of `DDPM`.
    """

    moments = Moments.SHARED_VARIANCE


class SNDDPM(DDPM):
    """`DDPM` with a variance `v` of `x` for each sample and coordinate (Bao et al., 2022a).

        y_s ~ N((1 − c) y_t + c x̂, c σ_s² + c² diag v)

    The arguments and the other symbols are those of `DDPM`.
    """

    moments = Moments.VARIANCE


@dataclass(frozen=True)
class GMS(DDPM):
    """A Gaussian mixture that matches three moments of the reverse step (Guo et al., 2023).

        y_s ~ ⅓ N(m + 2d/3, r²) + ⅔ N(m − d/3, r²),  d = ∛(27κ/2),  r² = v − 2d²/9

    `m` and `v` are the mean and variance of `SNDDPM`'s step, and `κ` is `c³` times the third
    central moment of `x`. The skewness `κ/v^1.5` is clamped to ±0.6.

    Attributes:
        per_coordinate: Whether to sample a component for each coordinate. The authors sample one
            for a whole sample, which correlates unrelated coordinates.
    """

    moments = Moments.SKEW
    per_coordinate: bool = True

    def deviation(
        self, variance: Tensor, pull: Tensor, belief: Belief, generator: GeneratorLike
    ) -> Tensor:
        assert belief.third is not None
        abs_kappa = (pull**3 * belief.third.abs()).minimum(_MAX_SKEWNESS * variance**1.5)
        d = belief.third.sign() * (27 / 2 * abs_kappa) ** (1 / 3)
        template = d if self.per_coordinate else broadcast_per_sample(d.flatten(1)[:, 0], d)
        is_first_component = rng.sample_uniform(template, generator) <= 1 / 3
        component_mean = d * (is_first_component.to(d) - 1 / 3)
        component_variance = (variance - 2 / 9 * d.square()).clamp_min(0)
        return component_mean + super().deviation(component_variance, pull, belief, generator)
