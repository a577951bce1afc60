"""With the exact denoiser of a finite set, every sampler must recover that set's weights."""

import math
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from partita import DirichletProcess, GaussianProcess
from partita.clusters.full import FullGaussians
from partita.processes.base import Belief, Chain
from partita.processes.chain import reverse_chain
from partita.processes.exact import ExactPredictor
from partita.processes.grids import build_geometric_grid, build_karras_grid, build_uniform_grid
from partita.processes.ode import DPMSolver
from partita.processes.schedules import Sigmoid
from partita.runtime import rng
from partita.sampling.registry import MERGES, SAMPLERS, list_samplers

POINTS = torch.tensor(
    [[0.7, 0.2, 0.1], [0.6, 0.4, 0.0], [0.1, 0.1, 0.8], [0.0, 0.3, 0.7], [0.3, 0.4, 0.3]]
)
WEIGHTS = torch.tensor([0.35, 0.05, 0.1, 0.3, 0.2])
PARTITIONS = {
    "none": [0, 0, 0, 0, 0],
    "nearest": [0, 0, 1, 1, 2],
    "arbitrary": [0, 1, 0, 1, 0],
    "singletons": [0, 1, 2, 3, 4],
}
SAMPLE_COUNT = 10_000
TOLERANCE = 0.025  # the mean error of `SAMPLE_COUNT` exact samples is 0.008
PROCESS_NAMES = ["gaussian", "dirichlet"]


def list_process_samplers(process_name):
    """List the registered samplers that require only a process."""
    config = SimpleNamespace(
        process=SimpleNamespace(name=process_name),
        architecture=SimpleNamespace(
            preconditioning="direct", fitted_solver=None, has_student=False
        ),
    )
    return list_samplers(config)


PROCESS_SAMPLERS = [
    (process_name, sampler_name)
    for process_name in PROCESS_NAMES
    for sampler_name in list_process_samplers(process_name)
]


def measure_error(process_name, sampler_name, step_count, partition="none", merge="fixed"):
    """Return the total variation from `WEIGHTS`. A sample far from every point adds to it."""
    generator = rng.create_generator(0)
    clusters = torch.tensor(PARTITIONS[partition])
    if process_name == "gaussian":
        process = GaussianProcess()
        times = build_uniform_grid(step_count)
    else:
        process = DirichletProcess(torch.zeros(3, dtype=int), torch.ones(3, dtype=bool))
        times = build_geometric_grid(process, step_count)
    cluster = clusters[rng.sample_categorical(WEIGHTS.expand(SAMPLE_COUNT, -1), generator)]
    state = process.prior((WEIGHTS @ POINTS).expand(SAMPLE_COUNT, -1), times[0], generator)
    if sampler_name == "cluster-ode":
        # The chain must start where the square roots of Dirichlet parts are nearly Gaussian.
        times = build_karras_grid(process, step_count, 2.0, 0.0)
        indices = rng.sample_categorical(WEIGHTS.expand(SAMPLE_COUNT, -1), generator)
        state = process.noise(POINTS[indices], times[0], generator)
        cluster = clusters[indices]

    # `cluster-ode` converges with any Gaussians, so these are not fitted.
    gaussians = FullGaussians(5, (3,))
    gaussians.eigenvalues *= 0.1
    kernel = SAMPLERS[sampler_name].build_kernel(
        SimpleNamespace(process=process), step_count, gaussians.create_cached_selector()
    )
    predictor = ExactPredictor(process, POINTS, WEIGHTS, clusters)
    *_, last = reverse_chain(predictor, kernel, state, cluster, times, MERGES[merge], generator)
    distances, nearest = torch.cdist(last.x, POINTS).min(1)
    frequencies = nearest[distances < 0.05].bincount(minlength=5) / SAMPLE_COUNT
    return float((frequencies - WEIGHTS).abs().sum() + 1 - frequencies.sum()) / 2


@pytest.mark.parametrize(
    ("process_name", "sampler_name"),
    PROCESS_SAMPLERS + [(process_name, "cluster-ode") for process_name in PROCESS_NAMES],
)
def test_sampler_recovers_weights(process_name, sampler_name):
    assert measure_error(process_name, sampler_name, 150) < TOLERANCE


@pytest.mark.parametrize("merge", MERGES)
@pytest.mark.parametrize(("process_name", "sampler_name"), PROCESS_SAMPLERS)
def test_singleton_clusters_converge_in_four_steps(process_name, sampler_name, merge):
    assert measure_error(process_name, sampler_name, 4, "singletons", merge) < TOLERANCE


@pytest.mark.parametrize("merge", MERGES)
@pytest.mark.parametrize("partition", ["nearest", "arbitrary"])
@pytest.mark.parametrize(
    ("process_name", "sampler_name"),
    [("gaussian", "ddpm"), ("gaussian", "dpm-solver"), ("dirichlet", "jump"), ("dirichlet", "ode")],
)
def test_any_partition_converges(process_name, sampler_name, partition, merge):
    """DC-DPM's Corollary 3."""
    assert measure_error(process_name, sampler_name, 200, partition, merge) < TOLERANCE
    assert measure_error(process_name, sampler_name, 2, partition, merge) > 2 * TOLERANCE


@pytest.mark.parametrize(
    ("process_name", "sampler_name"), [("gaussian", "ddpm"), ("dirichlet", "jump")]
)
def test_clustering_nearest_points_reduces_error_at_three_steps(process_name, sampler_name):
    unclustered_error = measure_error(process_name, sampler_name, 3)
    assert measure_error(process_name, sampler_name, 3, "nearest") < 0.8 * unclustered_error


@pytest.mark.parametrize("order", [1, 2, 3])
def test_dpm_solver_converges_at_its_order(order):
    """For standard normal data, `x_t` is constant along the ODE's solution."""
    process = GaussianProcess(Sigmoid(2, -6))
    cluster = torch.zeros(1, dtype=int)

    def measure_drift(step_count):
        chain = Chain(torch.ones(1, 1, dtype=torch.float64))
        times = torch.linspace(1, 0, step_count + 1, dtype=torch.float64)
        for t, s in pairwise(times):
            belief = Belief(process.alpha(t) * chain.state, cluster)
            chain = DPMSolver(process, order).step(chain, belief, t, s)
        return abs(float(chain.state) - 1)

    assert math.log2(measure_drift(16) / measure_drift(32)) > order - 0.3
