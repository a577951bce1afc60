"""Variance-preserving Gaussian diffusion."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from partita.processes.base import Process, broadcast_per_sample
from partita.processes.schedules import DISCRETE_TIME_COUNT, Discrete, Schedule
from partita.runtime import rng
from partita.runtime.rng import GeneratorLike
from partita.settings import Target


@dataclass(frozen=True)
class GaussianProcess(Process):
    """Variance-preserving Gaussian diffusion.

        x_t = α_t (x + σ_t ε),  ε ~ N(0, I),  α_t² (1 + σ_t²) = 1

    The state is `x_t`, in the shape of the data. The observation is `x_t/α_t`, and its noise level
    is `σ_t`. The loss is the mean squared error of the target.

    Attributes:
        schedule: The log-odds of `α_t²`.
        target: What the published recipe's network predicts: `noise` is `ε`, `data` is `x`, and
            `velocity` is `α_t (ε − σ_t x)`.
    """

    schedule: Schedule = field(default_factory=Discrete)
    target: Target = "noise"

    def log_odds_at(self, level: Tensor) -> Tensor:
        return -2 * level.log()

    def alpha(self, t: Tensor) -> Tensor:
        """Return the scale `α_t` of the data in the state, in the shape of `t`."""
        return self.schedule.log_odds(t).sigmoid().sqrt()

    def level(self, t: Tensor) -> Tensor:
        return (-self.schedule.log_odds(t) / 2).exp()

    def noise(self, x: Tensor, t: Tensor, generator: GeneratorLike = None) -> Tensor:
        sigma = broadcast_per_sample(self.level(t), x)
        return self.state_of(x.addcmul(sigma, rng.sample_normal(x, generator)), t)

    def forward(
        self, state: Tensor, x: Tensor, s: Tensor, t: Tensor, generator: GeneratorLike = None
    ) -> Tensor:
        added_variance = self.level(t).square() - self.level(s).square()
        added_std = broadcast_per_sample(added_variance.sqrt(), state)
        observation = self.observe(state, s) + added_std * rng.sample_normal(state, generator)
        return self.state_of(observation, t)

    def prior(self, mean: Tensor, t: Tensor, generator: GeneratorLike = None) -> Tensor:
        return rng.sample_normal(mean, generator)

    def loss(self, guess: Tensor, x: Tensor, t: Tensor) -> Tensor:
        return (guess - x).square().flatten(1).mean(1) * self.loss_scale(t)

    def loss_scale(self, t: Tensor) -> Tensor:
        sigma = self.level(t)
        if self.target == "data":
            return torch.ones_like(sigma)
        if self.target == "velocity":
            return sigma**-2 + 1
        return sigma**-2

    def log_likelihood(self, state: Tensor, points: Tensor, t: Tensor) -> Tensor:
        residuals = self.observe(state, t).flatten(1)[:, None] - points.flatten(1)
        return -residuals.square().sum(-1) / (2 * self.level(t).reshape(-1, 1).square())

    def observe(self, state: Tensor, t: Tensor) -> Tensor:
        return state / broadcast_per_sample(self.alpha(t), state)

    def state_of(self, observation: Tensor, t: Tensor) -> Tensor:
        return observation * broadcast_per_sample(self.alpha(t), observation)

    def network_input(self, state: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        return state, t * (DISCRETE_TIME_COUNT - 1)

    def network_guess(self, output: Tensor, state: Tensor, t: Tensor) -> Tensor:
        if self.target == "data":
            return output
        sigma = broadcast_per_sample(self.level(t), output)
        if self.target == "velocity":
            return self.state_of(state - sigma * output, t)
        return self.observe(state, t) - sigma * output
