"""Reverse kernels for Dirichlet noise, and the forward SDE. `DirichletProcess` has the notation."""

from dataclasses import dataclass

from torch import Tensor

from partita.processes.base import Belief, Chain, Kernel
from partita.processes.dirichlet.process import MIN_PART, DirichletProcess
from partita.processes.ode import DPMSolver
from partita.runtime import rng
from partita.runtime.rng import GeneratorLike

# Euler–Maruyama is accurate within these limits on the relative change of α, and on ηαx.
_MAX_SDE_STEP_SIZE = 0.1
_MIN_SDE_CONCENTRATION = 5.0
# The square root of a part is nearly Gaussian when ηαx is at least this.
_MIN_ODE_CONCENTRATION = 1.5


@dataclass(frozen=True)
class Jump(Kernel):
    """The exact reverse step with `x̂` substituted for `x` (GDD, Algorithm 2, corrected).

        z_s = z_t + (1 − Σz_t) p,  (p, ·) ~ Dir(η(α_s − α_t) x̂, η(1 − α_s Σx̂))

    Attributes:
        process: The Dirichlet process.
        from_state: If true, the final sample is `z/α` after one more step to `t = 0` (the paper's
            `out₁`). Otherwise it is the last `x̂` (the paper's `out`).
    """

    process: DirichletProcess
    from_state: bool = False

    def step(
        self, chain: Chain, belief: Belief, t: Tensor, s: Tensor, generator: GeneratorLike = None
    ) -> Chain:
        return Chain(self.process.reverse(chain.state, belief.mean, t, s, generator))

    def finish(
        self, chain: Chain, belief: Belief, t: Tensor, generator: GeneratorLike = None
    ) -> Tensor:
        if not self.from_state:
            return belief.mean
        s = t.new_zeros(())
        state = self.process.reverse(chain.state, belief.mean, t, s, generator)
        return self.process.data(self.process.observe(state, s))


@dataclass(frozen=True)
class DirichletODE(Kernel):
    """`DPMSolver` on the square roots of the parts, whose noise is nearly Gaussian.

    That requires a concentration `ηαx ≥ 1.5` in every part; below it, the step is that of `Jump`.
    The residual recipe starts above the limit, and so is deterministic. The published schedule
    starts far below it.

    Attributes:
        process: The Dirichlet process.
        order: The order of `DPMSolver`.
    """

    process: DirichletProcess
    order: int = 2

    def step(
        self, chain: Chain, belief: Belief, t: Tensor, s: Tensor, generator: GeneratorLike = None
    ) -> Chain:
        process = self.process
        is_gaussian = process.eta * process.alpha(t) * process.shift >= _MIN_ODE_CONCENTRATION
        kernel = DPMSolver(process, self.order) if is_gaussian else Jump(process)
        return kernel.step(chain, belief, t, s, generator)


@dataclass(frozen=True)
class ReverseSDE(Kernel):
    """An Euler–Maruyama step of the reverse SDE (GDD, appendix B, corrected).

        Δz = Δm + κh(m − z) + √((2κ + 1)h/η) Σ(z)^½ ξ,  ξ ~ N(0, I)

    Here `m = (αx̂, 1 − αΣx̂)`, `h = |Δα|/α` and `Σ(z) = diag z − zzᵀ`. A group takes the step of
    `Jump` instead if `h` is too large, a concentration is too small or a part would be negative.

    Attributes:
        process: The Dirichlet process.
        kappa: The rate of mean reversion. Any `κ ≥ 0` preserves the marginals.
    """

    process: DirichletProcess
    kappa: float = 1.0

    def step(
        self, chain: Chain, belief: Belief, t: Tensor, s: Tensor, generator: GeneratorLike = None
    ) -> Chain:
        exact_state = self.process.reverse(chain.state, belief.mean, t, s, generator)
        state = _integrate_sde(
            self.process, chain.state, belief.mean, t, s, self.kappa, exact_state, generator
        )
        return Chain(state)


def forward_sde(
    process: DirichletProcess,
    state: Tensor,
    x: Tensor,
    s: Tensor,
    t: Tensor,
    kappa: float = 1.0,
    generator: GeneratorLike = None,
) -> Tensor:
    """Take an Euler–Maruyama step of the forward SDE, in the notation of `ReverseSDE`.

        Δz = Δm + κh(m − z) + √((2κ − 1)h/η) Σ(z)^½ ξ

    A group in which that step is inaccurate takes the exact step, `process.forward`.

    Args:
        process: The Dirichlet process.
        state: The state at time `s`, (B, D + G).
        x: The clean data, (B, ...).
        s: The current time, ().
        t: The later time, ().
        kappa: The rate of mean reversion, `κ ≥ ½`.
        generator: The source of random values.

    Returns:
        The state at time `t`, (B, D + G).
    """
    exact_state = process.forward(state, x, s, t, generator)
    return _integrate_sde(process, state, x, s, t, kappa, exact_state, generator)


def _integrate_sde(
    process: DirichletProcess,
    state: Tensor,
    x: Tensor,
    start_time: Tensor,
    end_time: Tensor,
    kappa: float,
    exact_state: Tensor,
    generator: GeneratorLike,
) -> Tensor:
    """Take one step in either direction, and use `exact_state` in groups where it is inaccurate.

    The sign in the noise's factor `2κ ± 1` is that of `Δα`.
    """
    groups = process.state_groups
    alpha = process.alpha(start_time)
    delta_alpha = process.alpha_gap(start_time, end_time)
    step_size = delta_alpha.abs() / alpha
    concentration = process.concentration(x, alpha, alpha)
    eta = groups.broadcast(groups.sum(concentration))
    mean = concentration / eta
    next_alpha = alpha + delta_alpha
    next_mean = process.concentration(x, next_alpha, next_alpha) / eta

    z = state.exp()
    noise = z.sqrt() * rng.sample_normal(z, generator)
    noise = noise - z * groups.broadcast(groups.sum(noise))
    drift = next_mean - mean + kappa * step_size * (mean - z)
    next_z = z + drift + ((2 * kappa + delta_alpha.sign()) * step_size / eta).sqrt() * noise

    is_inaccurate = (
        (concentration < _MIN_SDE_CONCENTRATION)
        | (next_z <= 0)
        | (step_size * max(kappa, 1) > _MAX_SDE_STEP_SIZE)
    )
    uses_exact = groups.broadcast(groups.sum(is_inaccurate.to(z))) > 0
    return exact_state.where(uses_exact, groups.log_softmax(next_z.clamp_min(MIN_PART).log()))
