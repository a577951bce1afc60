"""Grouped Dirichlet diffusion, in the form with a slack coordinate."""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from partita.processes.base import Process, broadcast_per_sample
from partita.processes.dirichlet.distribution import GroupedDirichlet
from partita.processes.dirichlet.groups import Groups
from partita.processes.dirichlet.special import compute_lgamma_divergence
from partita.processes.dirichlet.standardization import LogitStandardizer
from partita.processes.schedules import Schedule, Sigmoid
from partita.runtime import rng
from partita.runtime.rng import GeneratorLike
from partita.settings import PUBLISHED_DIRICHLET_SCALE

# These floors keep the logarithms in a state finite.
MIN_PART = 1e-30
_MIN_SLACK = 1e-6
# A step of length 0 still requires a positive concentration.
_MIN_ALPHA = 1e-20
# This lets a closed group of zeros be normalised.
_PROPORTION_EPSILON = 1e-9
_MAX_INVERTED_ALPHA = 0.99
_LOG_ODDS_PER_TIME_UNIT = 8


@dataclass(eq=False)
class DirichletProcess(Process):
    """Grouped Dirichlet diffusion, which preserves the bounds and the sums of the data.

    The `D` values of a sample form `G` groups. A group has `K` scaled parts `x`, with `Σx < 1`,
    and its noisy parts `z` have the slack `1 − Σz`. For `s < t`:

        marginal  (z_t, slack) ~ Dir(η α_t x, η(1 − α_t Σx))
        forward   z_t = z_s · Beta(η α_t x, η(α_s − α_t) x), independently for each part
        reverse   z_s = z_t + (1 − Σz_t) p,  (p, ·) ~ Dir(η(α_s − α_t) x, η(1 − α_s Σx))

    Each group uses `ηK` for `η`, so that the noise in a part does not depend on the grouping. The
    state, (B, D + G), is the logarithm of the parts followed by that of the slacks.

    Attributes:
        grouping: Integers in the shape of one sample. Equal integers form a group.
        closed: Booleans in that shape, true for the parts of groups whose values sum to 1.
        bounds: The range of the data, which is mapped to values `u` in [0, 1].
        schedule: The log-odds of `α_t`.
        eta: The concentration `η`.
        scale: A value becomes the part `(scale · u + shift)/K`, or in a closed group
            `scale · u + shift/K`.
        shift: See `scale`. The sum of the two must be below 1.
        omega: The weight `ω` of the reverse step's KL in the loss; the marginal's has `1 − ω`.
        pi: The loss compares reverse steps from `t` to `s = πt`.
        objective: `klub` uses `KL(estimate ‖ data)`, and `elbo` uses `KL(data ‖ estimate)`.
    """

    grouping: Tensor
    closed: Tensor | None = None
    bounds: tuple[float, float] = (0.0, 1.0)
    schedule: Schedule = field(default_factory=Sigmoid)
    eta: float = 1e4
    scale: float = PUBLISHED_DIRICHLET_SCALE
    shift: float = 0.6
    omega: float = 0.99
    pi: float = 0.95
    objective: Literal["klub", "elbo"] = "klub"

    def __post_init__(self) -> None:
        # None of these is lazy: a tensor first created in a CUDA graph is invalid after a replay.
        self.groups = Groups.from_ids(self.grouping)
        self.state_groups = self.groups.append_slack()
        self._group_sizes = self.groups.broadcast(self.groups.sizes).float()
        self._mass_scale: Tensor | float = self.scale / self._data_range
        if self.closed is None:
            is_closed = torch.zeros_like(self._group_sizes, dtype=torch.bool)
        else:
            is_closed = self.closed.flatten()
            self._mass_scale *= self._group_sizes.where(is_closed, 1.0)
        self._standardizer = LogitStandardizer(self._group_sizes, is_closed, self.scale, self.shift)

    def alpha(self, t: Tensor) -> Tensor:
        """Return the signal fraction `α_t`, in the shape of `t`."""
        return self.schedule.log_odds(t).sigmoid()

    def alpha_gap(self, t: Tensor, s: Tensor) -> Tensor:
        """Compute `α_s − α_t` elementwise, without cancellation near `α = 1`."""
        logit_t, logit_s = self.schedule.log_odds(t), self.schedule.log_odds(s)
        return -logit_s.sigmoid() * (-logit_t).sigmoid() * (logit_t - logit_s).expm1()

    def concentration(self, x: Tensor, gained: Tensor, alpha: Tensor) -> Tensor:
        """Compute `(η · gained · x, η(1 − alpha · Σx))` in the layout of a state, (B, D + G).

        Args:
            x: The clean data, (B, ...).
            gained: `α_t` for a marginal, or `α_s − α_t` for a reverse step, (B,) or ().
            alpha: `α_t` for a marginal, or `α_s` for a reverse step, (B,) or ().
        """
        mass = self._compute_mass(x)
        parts = self._scale_by_eta(gained) * mass
        slack = self._compute_slack_concentration(self.groups.sum(mass), alpha)
        return torch.cat([parts, slack], -1)

    def draw(self, concentration: Tensor, generator: GeneratorLike) -> Tensor:
        """Sample each group's `Dir(concentration)` and return the logarithm, (B, D + G)."""
        distribution = GroupedDirichlet(concentration, self.state_groups, validate_args=False)
        return distribution.log_sample(generator=generator)

    def split(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Split `state` into the logarithms of the parts, (B, D), and of the slacks, (B, G)."""
        return state[:, : -self.groups.count], state[:, -self.groups.count :]

    def state_of_parts(self, parts: Tensor) -> Tensor:
        """Convert positive `parts`, (B, D), to a state, rescaling groups whose sum reaches 1."""
        totals = self.groups.sum(parts)
        slack = (1 - totals).clamp_min(_MIN_SLACK)
        factor = self.groups.broadcast((1 - _MIN_SLACK) / totals.clamp_min(1 - _MIN_SLACK))
        return torch.cat([(parts * factor).clamp_min(MIN_PART), slack], -1).log()

    def noise(self, x: Tensor, t: Tensor, generator: GeneratorLike = None) -> Tensor:
        alpha = self.alpha(t)
        return self.draw(self.concentration(x, alpha, alpha), generator)

    def prior(self, mean: Tensor, t: Tensor, generator: GeneratorLike = None) -> Tensor:
        return self.noise(mean, t, generator)

    def forward(
        self, state: Tensor, x: Tensor, s: Tensor, t: Tensor, generator: GeneratorLike = None
    ) -> Tensor:
        mass = self._compute_mass(x)
        # The Beta variate is a/(a + b), for two Gamma variates a and b.
        log_a, log_b = (
            rng.sample_log_gamma(self._scale_by_eta(fraction) * mass, generator)
            for fraction in (self.alpha(t), self.alpha_gap(t, s))
        )
        log_parts, log_slack = self.split(state)
        slack_increment = self.groups.sum(log_parts.exp() * (log_b - log_a).sigmoid())
        log_parts = log_parts + torch.nn.functional.logsigmoid(log_a - log_b)
        return torch.cat([log_parts, log_slack.logaddexp(slack_increment.log())], -1)

    def reverse(
        self, state: Tensor, x: Tensor, t: Tensor, s: Tensor, generator: GeneratorLike = None
    ) -> Tensor:
        """Sample a state, (B, D + G), from the reverse transition `q(state_s | state_t, x)`.

        Args:
            state: The state at time `t`, (B, D + G).
            x: The clean data or its estimate, (B, ...).
            t: The current time, (B,) or ().
            s: The earlier time, (B,) or ().
            generator: The source of random values.
        """
        concentration = self.concentration(x, self.alpha_gap(t, s), self.alpha(s))
        log_p, log_p_slack = self.split(self.draw(concentration, generator))
        log_parts, log_slack = self.split(state)
        log_parts = log_parts.logaddexp(self.groups.broadcast(log_slack) + log_p)
        return torch.cat([log_parts, log_slack + log_p_slack], -1)

    def loss(self, guess: Tensor, x: Tensor, t: Tensor) -> Tensor:
        """Compute `(ω KL(reverse step) + (1 − ω) KL(marginal))/D` for each sample, (B,)."""
        first, second = (guess, x) if self.objective == "klub" else (x, guess)
        masses = (
            self._compute_mass(first),
            self._compute_mass(second),
            (second - first).flatten(1) * self._mass_scale,
        )
        first_total, second_total, total_difference = (self.groups.sum(mass) for mass in masses)

        def sum_part_terms(fraction: Tensor) -> Tensor:
            a, b, difference = (self._scale_by_eta(fraction) * mass for mass in masses)
            return compute_lgamma_divergence(a, b, difference).sum(-1)

        def sum_slack_terms(alpha: Tensor) -> Tensor:
            a = self._compute_slack_concentration(first_total, alpha)
            b = self._compute_slack_concentration(second_total, alpha)
            difference = -self._scale_by_eta(alpha) * total_difference
            return compute_lgamma_divergence(a, b, difference).sum(-1)

        # A KL is the lnΓ divergence summed over the coordinates, minus that of their total. The
        # marginal's total is the constant ηK, and the reverse step's is the marginal's slack.
        s = self.pi * t
        alpha_t = self.alpha(t)
        slack_t = sum_slack_terms(alpha_t)
        step_kl = sum_part_terms(self.alpha_gap(t, s)) + sum_slack_terms(self.alpha(s)) - slack_t
        marginal_kl = sum_part_terms(alpha_t) + slack_t
        return marginal_kl.lerp(step_kl, self.omega) / self.grouping.numel()

    def loss_scale(self, t: Tensor) -> Tensor:
        relative_step = self.alpha_gap(t, self.pi * t) / self.alpha(t)
        return (self.omega * relative_step + 1 - self.omega) / (2 * self.level(t).square())

    def log_likelihood(self, state: Tensor, points: Tensor, t: Tensor) -> Tensor:
        alpha = self.alpha(t).double()
        concentration = self.concentration(points.double(), alpha, alpha)
        # Renormalise in float64, because η multiplies the state's rounding error.
        state = self.state_groups.log_softmax(state.double())
        return state @ concentration.T - concentration.lgamma().sum(-1)

    # For ηαx ≫ 1, √(Kz/α) is √(Kx) plus noise of variance 1/(4ηα). The signal is that root, under
    # the affine map that preserves `bounds` for a value outside a closed group.

    def level(self, t: Tensor) -> Tensor:
        return self._root_scale / (4 * self.eta * self.alpha(t)).sqrt()

    def log_odds_at(self, level: Tensor) -> Tensor:
        """Return the log-odds for the noise level `level`, or the nearest that `η` allows."""
        alpha = self._root_scale**2 / (4 * self.eta * level.square())
        return alpha.clamp_max(_MAX_INVERTED_ALPHA).logit()

    def signal(self, x: Tensor) -> Tensor:
        return self._map_roots_to_signal(self._compute_mass(x).sqrt())

    def data(self, signal: Tensor) -> Tensor:
        """Convert a signal to data within `bounds` and sums, with a straight-through gradient."""
        mass = self._map_signal_to_roots(signal).square()
        x = (mass - self.shift) / self._mass_scale + self.bounds[0]
        valid = x.detach().clamp(*self.bounds)
        if self.closed is not None:
            proportions = valid - self.bounds[0] + _PROPORTION_EPSILON
            proportions = proportions / self.groups.broadcast(self.groups.sum(proportions))
            valid = self._map_unit_to_bounds(proportions).where(self.closed.flatten(), valid)
        return self._unflatten(valid + (x - x.detach()))

    def observe(self, state: Tensor, t: Tensor) -> Tensor:
        alpha = broadcast_per_sample(self.alpha(t), state)
        roots = (self.split(state)[0] / 2).exp() * (self._group_sizes / alpha).sqrt()
        return self._map_roots_to_signal(roots + self._compute_root_bias(alpha))

    def state_of(self, observation: Tensor, t: Tensor) -> Tensor:
        alpha = self.alpha(t).reshape(-1, 1)
        roots = (self._map_signal_to_roots(observation) - self._compute_root_bias(alpha)).abs()
        return self.state_of_parts(roots.square() * alpha / self._group_sizes)

    def network_input(self, state: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return standardised `logit z`, in the shape of the data, and the time `−logit(α)/8`."""
        eta_alpha = self._scale_by_eta(self.alpha(t))
        logits = self._standardizer.standardize_logits(self.split(state)[0], self.eta, eta_alpha)
        return self._unflatten(logits), -self.schedule.log_odds(t) / _LOG_ODDS_PER_TIME_UNIT

    def network_guess(self, output: Tensor, state: Tensor, t: Tensor) -> Tensor:
        """Map `input + output` into `bounds` by a sigmoid, or by a softmax in a closed group."""
        logits = (self.network_input(state, t)[0] + output).flatten(1)
        unit = logits.sigmoid()
        if self.closed is not None:
            unit = self.groups.log_softmax(logits).exp().where(self.closed.flatten(), unit)
        return self._unflatten(self._map_unit_to_bounds(unit))

    def _scale_by_eta(self, fraction: Tensor) -> Tensor:
        """Return `η · fraction` as a column, for a value or an increment of `α`."""
        return self.eta * fraction.reshape(-1, 1).clamp_min(_MIN_ALPHA)

    def _compute_slack_concentration(self, total_mass: Tensor, alpha: Tensor) -> Tensor:
        """Compute `ηK(1 − αΣx)` from each group's `total_mass`, (B, G)."""
        return self.eta * self.groups.sizes - self._scale_by_eta(alpha) * total_mass

    def _compute_mass(self, x: Tensor) -> Tensor:
        """Compute the mass, which is `K` times the scaled parts, (B, D)."""
        return (x.flatten(1) - self.bounds[0]) * self._mass_scale + self.shift

    def _compute_root_bias(self, alpha: Tensor) -> Tensor:
        """Compute `√(Kx) − E√(Kz/α)` at the middle of the range, from `E√Gamma(a) ≈ √(a − ¼)`."""
        midpoint = self.shift + self.scale / 2
        expected_root = (midpoint - (1 - alpha) / (4 * self.eta * alpha)).relu().sqrt()
        return math.sqrt(midpoint) - expected_root

    def _map_roots_to_signal(self, roots: Tensor) -> Tensor:
        return self._unflatten((roots - math.sqrt(self.shift)) * self._root_scale + self.bounds[0])

    def _map_signal_to_roots(self, signal: Tensor) -> Tensor:
        return (signal.flatten(1) - self.bounds[0]) / self._root_scale + math.sqrt(self.shift)

    def _map_unit_to_bounds(self, unit: Tensor) -> Tensor:
        return self.bounds[0] + self._data_range * unit

    def _unflatten(self, values: Tensor) -> Tensor:
        return values.unflatten(1, self.grouping.shape)

    @property
    def _data_range(self) -> float:
        return self.bounds[1] - self.bounds[0]

    @property
    def _root_scale(self) -> float:
        return self._data_range / (math.sqrt(self.shift + self.scale) - math.sqrt(self.shift))
