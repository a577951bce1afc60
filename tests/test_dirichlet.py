"""The Dirichlet distribution, process and loss, against mpmath, SciPy and PyTorch."""

import math
from itertools import pairwise

import mpmath
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.distributions import Dirichlet, kl_divergence

from partita import DirichletProcess, GroupedDirichlet
from partita.errors import PartitaError
from partita.processes.base import Belief, Chain
from partita.processes.dirichlet.groupings import GROUPINGS, build_named_grouping
from partita.processes.dirichlet.kernels import ReverseSDE, forward_sde
from partita.processes.dirichlet.special import compute_lgamma_divergence
from partita.processes.schedules import BetaLinear, Sigmoid
from partita.runtime import rng

mpmath.mp.dps = 60

GROUPING = torch.tensor([0, 0, 0, 1, 2, 2])
CLOSED = GROUPING == 0
X = torch.tensor([[0.7, 0.3, 0.0, 1.0, 0.2, 0.9]])
SAMPLE_COUNT = 20_000


def compute_exact_divergence(a, b):
    return mpmath.loggamma(b) - mpmath.loggamma(a) - (b - a) * mpmath.digamma(a)


def compute_exact_kl(a, b):
    a, b = ([mpmath.mpf(float(value)) for value in values] for values in (a, b))
    part_terms = sum(map(compute_exact_divergence, a, b, strict=True))
    return part_terms - compute_exact_divergence(sum(a), sum(b))


def compute_exact_concentration(x, group, part_factor, alpha):
    """Return `ηK (part_factor · parts, 1 − α Σ parts)` for one group, with the default scaling."""
    mask = group == GROUPING
    size = int(mask.sum())
    divisor = 1 if CLOSED[mask][0] else size
    parts = 0.39 * x[0, mask].double() / divisor + 0.6 / size
    slack = 1 - alpha * float(parts.sum())
    return [1e4 * size * value for value in (*(part_factor * p for p in parts.tolist()), slack)]


def assert_marginal(process, state, t):
    """Assert that each part and each slack has its Beta marginal at time `t`."""
    alpha = process.alpha(t)
    concentrations = process.concentration(X, alpha, alpha)[0].double()
    totals = process.state_groups.broadcast(process.state_groups.sum(concentrations))
    for values, a, total in zip(state.double().exp().T, concentrations, totals, strict=True):
        if a < 0.99 * total:  # float32 cannot resolve a slack that is nearly 1
            assert stats.kstest(values, stats.beta(a, total - a).cdf).pvalue > 1e-4


@given(st.floats(-12, 11), st.floats(-6, 1), st.sampled_from([-1, 1]))
def test_lgamma_divergence_and_gradients_match_mpmath(a_exponent, distance_exponent, sign):
    a = torch.tensor([10**a_exponent], requires_grad=True)
    b = (a * math.exp(sign * 10**distance_exponent)).detach().requires_grad_()
    divergence = compute_lgamma_divergence(a, b, b - a)
    divergence.backward()
    exact_a, exact_b = mpmath.mpf(a.item()), mpmath.mpf(b.item())
    expected_divergence = compute_exact_divergence(exact_a, exact_b)
    expected_grad_a = (exact_a - exact_b) * mpmath.psi(1, exact_a)
    expected_grad_b = mpmath.digamma(exact_b) - mpmath.digamma(exact_a)
    assert divergence.item() == pytest.approx(expected_divergence, rel=3e-5, abs=0)
    assert a.grad.item() == pytest.approx(expected_grad_a, rel=3e-5, abs=0)
    assert b.grad.item() == pytest.approx(expected_grad_b, rel=3e-5, abs=0)


@pytest.mark.parametrize("concentration", [1e-3, 1.0, 1e4, 1e7])
def test_kl_divergence_matches_mpmath(concentration):
    a = concentration * torch.tensor([1.0, 2.0, 3.0, 0.5, 4.0])
    b = a * torch.tensor([1.01, 0.98, 1.0, 0.9, 1.2])
    groups = torch.tensor([7, 2, 7, 2, 7])
    expected = sum(compute_exact_kl(a[groups == group], b[groups == group]) for group in (2, 7))
    actual = kl_divergence(GroupedDirichlet(a, groups), GroupedDirichlet(b, groups))
    assert actual.item() == pytest.approx(expected, rel=5e-5)


def test_grouped_dirichlet_matches_independent_dirichlets():
    uniform = torch.rand(2, 5, generator=rng.create_generator(0), dtype=torch.float64)
    concentration = 0.3 + 4 * uniform
    groups = torch.tensor([1, 0, 1, 0, 1])
    # Any use of `torch.compile` disables validation by default.
    distribution = GroupedDirichlet(concentration, groups, validate_args=True)
    samples = distribution.sample((SAMPLE_COUNT,), rng.create_generator(1))
    factors = [(Dirichlet(concentration[:, mask]), mask) for mask in (groups == 0, groups == 1)]
    expected_entropy = sum(factor.entropy() for factor, _ in factors)
    expected_log_prob = sum(factor.log_prob(samples[..., mask]) for factor, mask in factors)
    torch.testing.assert_close(distribution.entropy(), expected_entropy)
    torch.testing.assert_close(distribution.log_prob(samples), expected_log_prob)
    for factor, mask in factors:
        torch.testing.assert_close(distribution.mean[:, mask], factor.mean)
        torch.testing.assert_close(distribution.variance[:, mask], factor.variance)
    torch.testing.assert_close(samples.mean(0), distribution.mean, atol=0.006, rtol=0)
    with pytest.raises(ValueError, match="support"):
        distribution.log_prob(samples * 2)


def test_grouped_dirichlet_rejects_mismatched_groups():
    with pytest.raises(PartitaError, match=r"shape is \(3,\); got 2 values"):
        GroupedDirichlet(torch.ones(3), torch.tensor([0, 1]))
    p, q = (GroupedDirichlet(torch.ones(3), torch.tensor(ids)) for ids in ([0, 0, 1], [0, 1, 1]))
    with pytest.raises(PartitaError, match=r"same `groups`; got .*0, 0, 1.* and .*0, 1, 1"):
        kl_divergence(p, q)


@pytest.mark.parametrize("concentration", [1e-6, 0.02, 0.7, 1.0, 3.0, 500.0, 1e7])
def test_log_gamma_samples_match_scipy_distribution(concentration):
    samples = rng.sample_log_gamma(torch.full((100_000,), concentration), rng.create_generator(0))
    assert samples.isfinite().all()
    assert stats.kstest(samples.double(), stats.loggamma(concentration).cdf).pvalue > 1e-3


@pytest.mark.parametrize(("s", "t"), [(0.2, 0.3), (0.4, 0.65), (0.6, 0.8)])
def test_forward_and_reverse_steps_preserve_marginals(s, t):
    process = DirichletProcess(GROUPING, CLOSED, eta=300)
    generator = rng.create_generator(0)
    x = X.expand(SAMPLE_COUNT, -1)
    s, t = torch.tensor([s, t])
    state_s, state_t = process.noise(x, s, generator), process.noise(x, t, generator)
    assert_marginal(process, state_s, s)
    assert_marginal(process, process.forward(state_s, x, s, t, generator), t)
    assert_marginal(process, process.reverse(state_t, x, t, s, generator), s)
    mean = process.split(state_t)[0].exp().mean(0)
    parts = 0.39 * X[0] / torch.tensor([1, 1, 1, 1, 2, 2]) + 0.6 / torch.tensor([3, 3, 3, 1, 2, 2])
    torch.testing.assert_close(mean, process.alpha(t) * parts, rtol=0.1, atol=0)


@pytest.mark.parametrize("is_forward", [True, False])
def test_sde_preserves_marginals(is_forward):
    process = DirichletProcess(GROUPING, CLOSED)
    generator = rng.create_generator(0)
    x = X.expand(2000, -1)
    belief = Belief(x, None)
    times = torch.linspace(0.58, 0.66, 81) if is_forward else torch.linspace(0.66, 0.58, 81)
    state = initial_state = process.noise(x, times[0], generator)
    for start_time, end_time in pairwise(times):
        if is_forward:
            state = forward_sde(process, state, x, start_time, end_time, 2.0, generator)
        else:
            chain = ReverseSDE(process).step(Chain(state), belief, start_time, end_time, generator)
            state = chain.state
    assert_marginal(process, state, times[-1])
    # Exact steps would leave a correlation of 0.4, and the SDEs leave 0.06.
    assert abs(torch.stack([initial_state[:, 0], state[:, 0]]).corrcoef()[0, 1]) < 0.2


@pytest.mark.parametrize("objective", ["klub", "elbo"])
def test_loss_equals_weighted_sum_of_step_and_marginal_kl(objective):
    process = DirichletProcess(GROUPING, CLOSED, omega=0.9, objective=objective)
    estimate = torch.tensor([[0.6, 0.3, 0.1, 0.95, 0.3, 0.5]])
    kl_arguments = (estimate, X) if objective == "klub" else (X, estimate)
    for t in torch.tensor([0.05, 0.4, 0.7, 1.0]):
        alpha_t, alpha_s = (
            1 / (1 + mpmath.exp(23 * time - 10)) for time in (t.item(), 0.95 * t.item())
        )
        terms = [(0.9, alpha_s - alpha_t, alpha_s), (0.1, alpha_t, alpha_t)]
        expected = 0
        for group in range(3):
            for weight, part_factor, alpha in terms:
                a, b = (
                    compute_exact_concentration(x, group, part_factor, alpha) for x in kl_arguments
                )
                expected += weight * compute_exact_kl(a, b)
        assert 6 * process.loss(estimate, X, t).item() == pytest.approx(expected, rel=1e-4)


def test_mean_minimizes_klub_but_not_elbo():
    x = torch.tensor([[0.0], [1.0]])
    gradients = {}
    for objective in ("klub", "elbo"):
        estimate = torch.tensor([[0.5]], requires_grad=True)
        process = DirichletProcess(torch.zeros(1, dtype=int), objective=objective)
        process.loss(estimate.expand(2, 1), x, torch.tensor(0.9)).sum().backward()
        gradients[objective] = abs(estimate.grad.item())
    assert gradients["klub"] < 1e-4 * gradients["elbo"]


def test_observation_is_signal_plus_white_noise():
    process = DirichletProcess(GROUPING, CLOSED, bounds=(0, 1))
    t = torch.tensor(0.7)
    state = process.noise(X.expand(SAMPLE_COUNT, -1), t, rng.create_generator(0))
    observation = process.observe(state, t)
    noise = (observation - process.signal(X)) / process.level(t)
    torch.testing.assert_close(noise.mean(0), torch.zeros(6), atol=0.03, rtol=0)
    torch.testing.assert_close(noise.T.cov(), torch.eye(6), atol=0.04, rtol=0)
    torch.testing.assert_close(process.state_of(observation, t), state, atol=1e-4, rtol=0)
    torch.testing.assert_close(process.data(process.signal(X)), X, atol=1e-5, rtol=0)


@given(
    eta=st.floats(1, 7).map(lambda exponent: 10**exponent),
    group_size=st.sampled_from([1, 2, 7, 300, 10_000]),
    is_closed=st.booleans(),
    schedule=st.sampled_from([Sigmoid(), Sigmoid(power=0.5), BetaLinear()]),
    objective=st.sampled_from(["klub", "elbo"]),
    seed=st.integers(0, 1000),
)
def test_process_stays_finite_on_extreme_inputs(
    eta, group_size, is_closed, schedule, objective, seed
):
    generator = rng.create_generator(seed)
    process = DirichletProcess(
        grouping=torch.zeros(group_size, dtype=int),
        closed=torch.full((group_size,), is_closed),
        bounds=(0, 1),
        schedule=schedule,
        eta=eta,
        objective=objective,
    )
    x = (torch.rand(6, group_size, generator=generator) < 0.5).float()
    x[0], x[1] = 1, 0
    if is_closed:
        x = torch.zeros(6, group_size).index_fill(1, torch.tensor(0), 1)
    t = torch.tensor([0, 1e-6, 1, *torch.rand(3, generator=generator)]).roll(seed)
    state = process.noise(x, t, generator)
    output = (30 * torch.randn(6, group_size, generator=generator)).bfloat16().requires_grad_()
    published_estimate = process.network_guess(output.float(), state, t)
    residual_estimate = process.data(process.observe(state, t) + output.float())
    loss = process.loss(published_estimate, x, t)
    loss = loss + process.loss(residual_estimate, x, t) / process.loss_scale(t)
    loss.sum().backward()
    belief = Belief(published_estimate.detach(), None)
    sde_time = t.max() * 0.6
    results = [
        loss,
        output.grad,
        process.network_input(state, t)[0],
        process.reverse(state, belief.mean, t, t / 2, generator),
        process.forward(state, x, t, (t + 1) / 2, generator),
        process.state_of(output.detach().float(), t),
        ReverseSDE(process).step(Chain(state), belief, sde_time, sde_time * 0.999, generator).state,
    ]
    assert all(result.isfinite().all() for result in results)


def test_named_groupings_have_expected_group_sizes():
    shape = (3, 8, 8)
    sizes = {
        name: build_named_grouping(name, shape, 4, 0).unique(return_counts=True)[1]
        for name in GROUPINGS
    }
    assert sizes["element"].tolist() == [1] * 192
    assert sizes["channel"].tolist() == [64] * 3
    assert sizes["pixel"].tolist() == [3] * 64
    assert sizes["patch"].tolist() == sizes["random"].tolist() == [48] * 4
    assert len(sizes["irregular"]) == 4
    assert len(sizes["irregular"].unique()) > 1
    assert build_named_grouping("patch", shape, 4, 0)[:, :4, 4:].unique().numel() == 1
    assert build_named_grouping("patch", (10,), 4, 0).tolist() == [0] * 4 + [1] * 4 + [2] * 2


def test_named_grouping_rejects_unknown_name():
    with pytest.raises(PartitaError, match=r"`groups` must be .* element, .*; got 'row'"):
        build_named_grouping("row", (3, 8, 8), 4, 0)
