"""Independent Dirichlet distributions over groups of unequal size, as one distribution."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, register_kl

from partita.errors import PartitaError
from partita.processes.dirichlet.groups import Groups
from partita.processes.dirichlet.special import compute_lgamma_divergence
from partita.runtime import rng
from partita.runtime.rng import GeneratorLike

_SIMPLEX_TOLERANCE = 1e-4


class GroupedDirichlet(Distribution):
    """A product of Dirichlet distributions, one for each group `g` of coordinates.

        p(z) = Π_g Dir(z_g; a_g)

    The coordinates of each group sum to 1. `torch.distributions.kl_divergence` accepts two of
    these with the same groups, and is accurate in float32 at large concentrations.

    Args:
        concentration: The positive parameters `a`, (..., D).
        groups: An integer for each coordinate, (D,). Equal integers form a group.
        validate_args: Whether to check `concentration`, and the values passed to `log_prob`.
    """

    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}  # noqa: RUF012

    def __init__(
        self, concentration: Tensor, groups: Tensor | Groups, validate_args: bool | None = None
    ) -> None:
        if not isinstance(groups, Groups):
            groups = Groups.from_ids(groups.to(concentration.device))
        if groups.index.shape != concentration.shape[-1:]:
            raise PartitaError(
                "`groups` must have one value for each index of the last dimension of "
                f"`concentration`, whose shape is {tuple(concentration.shape)}; "
                f"got {len(groups.index)} values."
            )
        self.concentration = concentration
        self.groups = groups
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    @property
    def support(self) -> constraints.Constraint:
        return _GroupedSimplex(self.groups)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.groups.broadcast(self._totals)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.mean) / self.groups.broadcast(self._totals + 1)

    def expand(
        self, batch_shape: Sequence[int], _instance: Distribution | None = None
    ) -> GroupedDirichlet:
        concentration = self.concentration.expand(*batch_shape, -1)
        return GroupedDirichlet(concentration, self.groups, self._validate_args)

    def log_sample(
        self, sample_shape: Sequence[int] = (), generator: GeneratorLike = None
    ) -> Tensor:
        """Sample `log z`, (*sample_shape, ..., D), which is finite even where `z` underflows."""
        concentration = self.concentration.detach().expand(*sample_shape, *self.concentration.shape)
        return self.groups.log_softmax(rng.sample_log_gamma(concentration, generator))

    def sample(self, sample_shape: Sequence[int] = (), generator: GeneratorLike = None) -> Tensor:
        """Sample `z`, (*sample_shape, ..., D), clamped to the smallest positive normal float."""
        min_value = torch.finfo(self.concentration.dtype).tiny
        return self.log_sample(sample_shape, generator).exp().clamp_min(min_value)

    def log_prob(self, value: Tensor) -> Tensor:
        """Compute the log-density of `value`, (..., D), summed over the groups, (...)."""
        if self._validate_args:
            self._validate_sample(value)
        return torch.xlogy(self.concentration - 1, value).sum(-1) - self._log_normalizer

    def log_prob_of_logs(self, log_value: Tensor) -> Tensor:
        """Compute `log_prob(log_value.exp())` without underflow, for results of `log_sample`."""
        return ((self.concentration - 1) * log_value).sum(-1) - self._log_normalizer

    def entropy(self) -> Tensor:
        """Compute the differential entropy, summed over the groups, (...)."""
        expected_log = self.concentration.digamma() - self.groups.broadcast(self._totals.digamma())
        return -self.log_prob_of_logs(expected_log)

    @property
    def _totals(self) -> Tensor:
        return self.groups.sum(self.concentration)

    @property
    def _log_normalizer(self) -> Tensor:
        return self.concentration.lgamma().sum(-1) - self._totals.lgamma().sum(-1)


class _GroupedSimplex(constraints.Constraint):
    event_dim = 1

    def __init__(self, groups: Groups) -> None:
        self.groups = groups

    def check(self, value: Tensor) -> Tensor:
        is_normalized = (self.groups.sum(value) - 1).abs() < _SIMPLEX_TOLERANCE
        return (value >= 0).all(-1) & is_normalized.all(-1)


@register_kl(GroupedDirichlet, GroupedDirichlet)  # type: ignore[untyped-decorator]
def _compute_kl(p: GroupedDirichlet, q: GroupedDirichlet) -> Tensor:
    """Compute `KL(Dir a ‖ Dir b) = Σ G(aᵢ, bᵢ) − G(Σa, Σb)`, summed over the groups."""
    if not torch.equal(p.groups.index, q.groups.index):
        raise PartitaError(
            "`p` and `q` of a KL divergence must have the same `groups`; "
            f"got the group indices {p.groups.index} and {q.groups.index}."
        )
    a, b = torch.broadcast_tensors(p.concentration, q.concentration)
    parts = a, b, b - a
    part_terms = compute_lgamma_divergence(*parts).sum(-1)
    totals = (p.groups.sum(values) for values in parts)
    return part_terms - compute_lgamma_divergence(*totals).sum(-1)
