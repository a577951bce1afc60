"""The Gaussian kernels and solvers, against diffusers and the papers' equations."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from partita import GaussianProcess
from partita.processes.base import Belief, Chain, HistoryEntry
from partita.processes.gaussian.kernels import DDPM, GMS, SNDDPM, AnalyticDPM
from partita.processes.grids import build_uniform_grid
from partita.processes.ode import PNDM, DPMSolver, extrapolate_history
from partita.processes.schedules import Discrete
from partita.runtime import rng

diffusers = pytest.importorskip("diffusers", reason="diffusers requires the `images` extra")

SCHEDULER_OPTIONS = {
    "linear": {"beta_schedule": "linear"},
    "cosine": {"beta_schedule": "squaredcos_cap_v2"},
    "latent": {"beta_schedule": "scaled_linear", "beta_start": 0.0015, "beta_end": 0.0195},
}
INITIAL_STATE = torch.randn(4, 3, 2, 2, generator=rng.create_generator(1))
CLUSTER = torch.zeros(4, dtype=int)


def predict_noise(state, timestep):
    """An arbitrary nonlinear function in place of a network."""
    return torch.sin(2 * state + timestep / 300) / 2 + state / 2


def run_scheduler(scheduler, timesteps):
    options = {}
    if isinstance(scheduler, diffusers.DDPMScheduler):
        options["generator"] = rng.create_generator(0)
    state = INITIAL_STATE
    for timestep in timesteps[:-1]:
        noise = predict_noise(state, timestep)
        state = scheduler.step(noise, timestep, state, **options).prev_sample
    return state


def run_kernel(kernel, timesteps):
    generator = rng.create_generator(0)
    chain = Chain(INITIAL_STATE)
    for timestep, next_timestep in pairwise(timesteps):
        t, s = timestep / 999, next_timestep / 999
        noise = predict_noise(chain.state, timestep)
        estimate = kernel.process.network_guess(noise, chain.state, t)
        chain = kernel.step(chain, Belief(estimate, CLUSTER), t, s, generator)
    return chain.state


@pytest.mark.parametrize("schedule_name", SCHEDULER_OPTIONS)
@pytest.mark.parametrize("scheduler_name", ["DDPMScheduler", "DDIMScheduler"])
def test_ddpm_and_ddim_match_diffusers(schedule_name, scheduler_name):
    scheduler_type = getattr(diffusers, scheduler_name)
    scheduler = scheduler_type(clip_sample=False, **SCHEDULER_OPTIONS[schedule_name])
    scheduler.set_timesteps(10)
    process = GaussianProcess(Discrete(schedule_name))
    kernel = DDPM(process) if scheduler_name == "DDPMScheduler" else DPMSolver(process, order=1)
    expected = run_scheduler(scheduler, scheduler.timesteps)
    actual = run_kernel(kernel, scheduler.timesteps)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_pndm_matches_diffusers_at_fourth_order():
    noises = torch.randn(4, *INITIAL_STATE.shape, generator=rng.create_generator(2))
    scheduler = diffusers.PNDMScheduler(skip_prk_steps=True)
    scheduler.set_timesteps(10)
    scheduler.ets = list(noises[:3])
    scheduler.counter = 5
    expected = scheduler.step(noises[3], 500, INITIAL_STATE).prev_sample

    process = GaussianProcess()
    t, s = torch.tensor([500, 400]) / 999
    history = tuple(HistoryEntry(0, noise, CLUSTER) for noise in noises[:3].flip(0))
    belief = Belief(process.network_guess(noises[3], INITIAL_STATE, t), CLUSTER)
    actual = PNDM(process).step(Chain(INITIAL_STATE, history), belief, t, s).state
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_uniform_grid_matches_published_timesteps():
    expected = [round(1 + k * 999 / 9) for k in reversed(range(10))]
    assert (build_uniform_grid(10) * 999 + 1).round().tolist() == expected


@pytest.mark.parametrize(
    ("kernel_type", "cutoff"), [(DDPM, 0), (AnalyticDPM, 0), (SNDDPM, 0), (GMS, 0.3), (GMS, 0.4)]
)
def test_kernel_step_propagates_belief_moments_above_cutoff(kernel_type, cutoff):
    process = GaussianProcess()
    t, s = torch.tensor([0.4, 0.1])
    state = torch.full((400_000, 1), 0.3)
    mean, variance, third = (torch.full_like(state, value) for value in (0.5, 0.6, 0.2))
    belief = Belief(mean, torch.zeros(len(state)), variance, third)
    kernel = kernel_type(process, moments_cutoff=cutoff)
    chain = kernel.step(Chain(state), belief, t, s, rng.create_generator(0))
    samples = chain.state.double().numpy()

    # DC-DPM's Eq. 25, as printed.
    alpha_t, alpha_s = float(process.alpha(t)), float(process.alpha(s))
    variance_t, variance_s = 1 - alpha_t**2, 1 - alpha_s**2
    alpha_ts = alpha_t / alpha_s
    variance_ts = variance_t - alpha_ts**2 * variance_s
    c = alpha_s * variance_ts / variance_t
    expected_mean = alpha_ts * variance_s / variance_t * 0.3 + c * 0.5
    expected_variance = variance_ts * variance_s / variance_t
    is_above_cutoff = process.level(s) > cutoff  # the level is 0.34
    if kernel_type is not DDPM and is_above_cutoff:
        expected_variance += c**2 * 0.6
    expected_third = c**3 * 0.2 if kernel_type is GMS and is_above_cutoff else 0
    assert samples.mean() == pytest.approx(expected_mean, abs=4e-3)
    assert samples.var() == pytest.approx(expected_variance, rel=0.01)
    assert np.mean((samples - samples.mean()) ** 3) == pytest.approx(expected_third, abs=6e-3)


def test_extrapolation_ignores_history_before_cluster_change():
    clusters = torch.tensor([[0, 0, 0], [0, 0, 1], [0, 1, 0]])
    history = [
        HistoryEntry(1, torch.full((3, 1), 10.0**index), cluster)
        for index, cluster in enumerate(clusters)
    ]
    total = extrapolate_history(history, lambda sigmas: [1] * len(sigmas))
    assert total.flatten().tolist() == [111, 11, 1]
