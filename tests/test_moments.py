"""The learnt moments of `x` against exact ones, and the noise that they leave in images."""

from functools import cache

import pytest
import torch

from conftest import make_bars, quick_fit
from partita import ExactPredictor
from partita.nets.base import Condition
from partita.processes.base import Chain, Moments
from partita.runtime import rng

# Each column is independent, and a mixture of a narrow and a wide Gaussian.
WEIGHTS, MEANS, STDS = torch.tensor([[0.7, 0.3], [-0.2, 0.5], [0.02, 0.2]])
MIXTURE = torch.distributions.MixtureSameFamily(
    torch.distributions.Categorical(WEIGHTS), torch.distributions.Normal(MEANS, STDS)
)
QUADRATURE_POINTS = torch.linspace(-0.5, 1.4, 400)
DENOISER_UPDATES = 60
LEVEL_COUNT = 12


def sample_mixture(count, seed):
    with rng.fork_global_rng(seed):
        return MIXTURE.sample((count, 2))


@cache
def fit_denoiser(recipe, form, head_updates):
    heads = {"variance": form, "share": head_updates / DENOISER_UPDATES}
    options = {"encoding": "raw", "clusters": 1, "batch_size": 128, "learning_rate": 0.02}
    if recipe == "published":
        options["target"] = "velocity"
    return quick_fit(
        sample_mixture(4096, seed=0).numpy(),
        recipe=recipe,
        updates=DENOISER_UPDATES,
        optimiser="adam",
        held_out=0,
        heads=heads,
        **options,
    ).denoiser


def iterate_moments(denoiser):
    """Yield Analytic-DPM's variance, the heads' belief, and the exact moments of `x − x̂`.

    The noise levels span the schedule, and all but the two ends lie between the table's knots.
    """
    process, x = denoiser.process, sample_mixture(512, seed=1)
    weights = MIXTURE.log_prob(QUADRATURE_POINTS).exp()
    point_clusters = torch.zeros(len(weights), dtype=torch.long)
    predictor = ExactPredictor(process, QUADRATURE_POINTS[:, None], weights, point_clusters)
    log_sigmas = torch.linspace(*process.level(torch.tensor([0.0, 1.0])).log(), LEVEL_COUNT)
    for t in process.time_at(log_sigmas.exp()):
        state = process.noise(x, t, rng.create_generator(2))
        output, cluster = denoiser(state, t, Condition()), torch.zeros(len(x), dtype=torch.long)
        shared = output.belief(cluster, Moments.SHARED_VARIANCE).variance
        learnt = output.belief(cluster, Moments.SKEW)
        exact = predictor(state.reshape(-1, 1), t).belief(cluster.repeat(2), Moments.SKEW)
        bias, variance = exact.mean.view_as(x) - learnt.mean, exact.variance.view_as(x)
        third = exact.third.view_as(x) + 3 * bias * variance + bias**3
        yield shared, learnt, variance + bias**2, third


@pytest.mark.parametrize(
    ("recipe", "form", "head_updates"),
    [
        ("published", "npr", 1),
        ("published", "sn", 1),
        ("residual", "npr", 20),
        ("residual", "npr", 200),
    ],
)
def test_mean_variance_matches_exact_at_every_noise_level(recipe, form, head_updates):
    for shared, learnt, variance, _ in iterate_moments(fit_denoiser(recipe, form, head_updates)):
        assert shared.mean() / variance.mean() == pytest.approx(1, abs=0.2)
        assert learnt.variance.mean() / variance.mean() == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("form", ["npr", "sn"])
def test_untrained_heads_equal_analytic_dpm(form):
    for shared, learnt, _, _ in iterate_moments(fit_denoiser("published", form, 1)):
        torch.testing.assert_close(learnt.variance, shared.expand(-1, 2), rtol=0.01, atol=0)
        assert (learnt.third / learnt.variance**1.5).abs().max() < 0.01


def test_trained_heads_are_closer_to_exact_moments_than_analytic_dpm():
    def compute_divergence(variance, exact):
        """Twice the KL divergence of zero-mean Gaussians."""
        return (exact / variance - (exact / variance).log() - 1).mean()

    errors = [
        (
            (compute_divergence(learnt.variance, variance), compute_divergence(shared, variance)),
            ((learnt.third - third).square().mean() / third.square().mean(), 1),
        )
        for shared, learnt, variance, third in iterate_moments(fit_denoiser("residual", "npr", 200))
    ]
    learnt_errors, analytic_errors = torch.tensor(errors).mean(0).T
    assert (learnt_errors < torch.tensor([0.7, 0.9]) * analytic_errors).all()


def test_last_steps_add_no_variance_to_pixels():
    """From one state and with one seed, a late step equals DDPM's and an early one does not."""
    model = quick_fit(make_bars(24)[0])

    def take_step(sampler, index):
        chain = model.prepare_chain(64, sampler=sampler, steps=10, seed=0)
        t, s = chain.times[index : index + 2]
        belief = chain.predictor(chain.state, t).belief(chain.cluster, chain.kernel.moments)
        start = Chain(chain.state)
        return chain.kernel.step(start, belief, t, s, rng.create_generator(0)).state

    for sampler in ("analytic", "sn"):
        assert torch.equal(take_step(sampler, 8), take_step("ddpm", 8))
        assert not torch.equal(take_step(sampler, 0), take_step("ddpm", 0))
