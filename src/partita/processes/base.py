"""The interfaces of a noising process and of a reverse kernel.

Notation, here and in every implementation:

- `x` is clean data, (B, ...).
- `state` is the process's own representation of noisy data, (B, ...).
- `t` and `s` are times from 0 (clean) to 1 (noise), with `s < t`, of shape (B,) or ().
- `generator` is the source of random values; `None` is PyTorch's global generator.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from partita.processes.schedules import Schedule
from partita.runtime.rng import GeneratorLike

# Each bisection step determines one bit of a float32 significand.
_BISECTION_STEP_COUNT = 24


def broadcast_per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Reshape `values`, (B,) or (), to broadcast against `like`, (B, ...)."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


class Process(ABC):
    """A noising process `q(state_t | x)`, with the loss that trains its denoiser.

    Every process defines an observation `y_t`, which is a signal plus white noise:

        y_t = observe(state_t, t) ≈ signal(x) + level(t) ε,  ε ~ N(0, I)

    That is exact for Gaussian noise, and approximate for Dirichlet noise after a square root. It
    lets both use the clusters' Gaussians and the ODE solvers.

    Data, signals and observations have the same shape, (B, ...). A state may have another. Times
    run from 0 (clean) to 1 (noise) and have the shape (B,) or ().

    Attributes:
        schedule: The noise schedule.
    """

    schedule: Schedule

    @abstractmethod
    def noise(self, x: Tensor, t: Tensor, generator: GeneratorLike = None) -> Tensor:
        """Sample a state from the marginal `q(state_t | x)`.

        Args:
            x: The clean data, (B, ...).
            t: The time, (B,) or ().
            generator: The source of random values.
        """

    @abstractmethod
    def forward(
        self, state: Tensor, x: Tensor, s: Tensor, t: Tensor, generator: GeneratorLike = None
    ) -> Tensor:
        """Sample a state from the forward transition `q(state_t | state_s, x)`.

        Args:
            state: The state at time `s`, (B, ...).
            x: The clean data, (B, ...).
            s: The current time, (B,) or ().
            t: The later time, (B,) or ().
            generator: The source of random values.
        """

    @abstractmethod
    def prior(self, mean: Tensor, t: Tensor, generator: GeneratorLike = None) -> Tensor:
        """Sample the initial state of a reverse chain, as the published recipe does.

        Args:
            mean: The mean of the data, repeated for each sample, (B, ...).
            t: The chain's first time, (B,) or ().
            generator: The source of random values.
        """

    @abstractmethod
    def loss(self, guess: Tensor, x: Tensor, t: Tensor) -> Tensor:
        """Compute the published loss, whose minimiser is `E[x | state_t]`.

        Args:
            guess: The estimate `x̂`, (B, ...).
            x: The clean data, (B, ...).
            t: The time of the state from which `guess` was estimated, (B,) or ().

        Returns:
            Each sample's loss, (B,).
        """

    @abstractmethod
    def loss_scale(self, t: Tensor) -> Tensor:
        """Return the weight `w_t` of a squared error in the signal, in the shape of `t`.

        To leading order, `loss(x̂, x, t) = w_t mean((signal(x̂) − signal(x))²)`.
        """

    @abstractmethod
    def log_likelihood(self, state: Tensor, points: Tensor, t: Tensor) -> Tensor:
        """Compute `log q(state_t | x)` for every pair of a state and a point `x`.

        Args:
            state: The states, (B, ...).
            points: The clean points, (N, ...).
            t: The time, ().

        Returns:
            The log-likelihoods up to a constant per row, (B, N).
        """

    @abstractmethod
    def level(self, t: Tensor) -> Tensor:
        """Return the standard deviation of the noise in an observation, in the shape of `t`."""

    @abstractmethod
    def log_odds_at(self, level: Tensor) -> Tensor:
        """Return the schedule's log-odds at which the noise level is `level`, elementwise."""

    @abstractmethod
    def observe(self, state: Tensor, t: Tensor) -> Tensor:
        """Convert `state` at time `t` to the observation `y_t`, in the shape of the data."""

    @abstractmethod
    def state_of(self, observation: Tensor, t: Tensor) -> Tensor:
        """Convert `observation` at time `t` to a state. This inverts `observe`."""

    @abstractmethod
    def network_input(self, state: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """Convert `state` at time `t` to the inputs of the published recipe's network.

        Returns:
            The input, in the shape of the data; and the time input, in the shape of `t`.
        """

    @abstractmethod
    def network_guess(self, output: Tensor, state: Tensor, t: Tensor) -> Tensor:
        """Convert the output of the published recipe's network to the estimate `x̂`, (B, ...).

        Args:
            output: The network's output for `network_input(state, t)`, in the shape of the data.
            state: The state, (B, ...).
            t: Its time, (B,) or ().
        """

    def signal(self, x: Tensor) -> Tensor:
        """Convert the data `x` to the mean of its observations."""
        return x

    def data(self, signal: Tensor) -> Tensor:
        """Convert a signal to data. This inverts the method `signal`."""
        return signal

    def time_at(self, level: Tensor) -> Tensor:
        """Find the time at which the noise level is `level`, elementwise and clamped to [0, 1]."""
        lower, upper = torch.zeros_like(level), torch.ones_like(level)
        for _ in range(_BISECTION_STEP_COUNT):
            midpoint = (lower + upper) / 2
            is_above = self.level(midpoint) > level
            lower, upper = lower.where(is_above, midpoint), midpoint.where(is_above, upper)
        return (lower + upper) / 2


class Moments(Enum):
    """The moments of `x` that a kernel requires in its `Belief`.

    Attributes:
        MEAN: The mean only.
        SHARED_VARIANCE: The mean, and one variance for each time and cluster.
        VARIANCE: The mean and the per-coordinate variance.
        SKEW: The mean, the per-coordinate variance and the third central moment.
    """

    MEAN = auto()
    SHARED_VARIANCE = auto()
    VARIANCE = auto()
    SKEW = auto()


@dataclass(frozen=True)
class Belief:
    """Moments of `p(x | state_t, k)`, from which a kernel takes one reverse step.

    Attributes:
        mean: The estimate `x̂` of the clean data, (B, ...).
        cluster: Each sample's cluster index `k`, (B,).
        variance: `E[(x − x̂)²]`, broadcastable to `mean`. Required by `AnalyticDPM`, `SNDDPM` and
            `GMS`.
        third: `E[(x − x̂)³]`, (B, ...). Required by `GMS`.
    """

    mean: Tensor
    cluster: Tensor
    variance: Tensor | None = None
    third: Tensor | None = None


class HistoryEntry(NamedTuple):
    """A multistep solver's record of one earlier step.

    Attributes:
        sigma: The noise level at which the denoiser was called.
        value: The quantity that the solver extrapolates, (B, ...).
        cluster: Each sample's cluster index at that step, (B,).
    """

    sigma: float
    value: Tensor
    cluster: Tensor


class Chain(NamedTuple):
    """Everything that one reverse step passes to the next.

    Attributes:
        state: The process's state, (B, ...).
        history: A multistep solver's earlier steps, newest first.
    """

    state: Tensor
    history: tuple[HistoryEntry, ...] = ()


class Kernel(ABC):
    """The reverse transition `p(state_s | state_t, k)`, given a `Belief` about the clean data.

    A kernel has no weights, so it can be chosen after training.

    Attributes:
        moments: The moments that `step` reads from its belief.
    """

    moments: ClassVar[Moments] = Moments.MEAN

    @abstractmethod
    def step(
        self, chain: Chain, belief: Belief, t: Tensor, s: Tensor, generator: GeneratorLike = None
    ) -> Chain:
        """Return the chain at the earlier time `s`.

        Args:
            chain: The chain at time `t`.
            belief: The moments of `x` given `chain.state`.
            t: The current time, ().
            s: The next time, ().
            generator: The source of random values.
        """

    def finish(
        self, chain: Chain, belief: Belief, t: Tensor, generator: GeneratorLike = None
    ) -> Tensor:
        """Return the final sample, in the shape of the data. The default is `belief.mean`.

        Args:
            chain: The chain at time `t`.
            belief: The mean of `x` given `chain.state`; it need not have the other moments.
            t: The chain's last time, ().
            generator: The source of random values.
        """
        return belief.mean
