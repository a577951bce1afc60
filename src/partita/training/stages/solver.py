"""Fitting of the `fitted` solver to the network's own ODE trajectories, traced in short steps.

Each step is fitted from the state that the earlier steps really produce, so it also compensates
for their errors, and for the start from a Gaussian.
"""

import math
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import torch
from torch import Tensor

from partita.denoiser.config import ModelConfig, TrainingConfig
from partita.denoiser.denoiser import Denoiser
from partita.denoiser.solver_tables import MAX_FITTED_STEPS
from partita.nets.base import Condition
from partita.processes.base import HistoryEntry
from partita.processes.chain import Step, reverse_chain
from partita.processes.grids import build_karras_grid
from partita.processes.ode import DPMSolver
from partita.recipes import get_recipe
from partita.sampling.cluster_ode import unwhiten, whiten
from partita.sampling.fitted import CorrectionSolver
from partita.sampling.sampler import Sampler
from partita.training.stages.base import Stage
from partita.training.state import StageState, Status

_NODE_COUNT = 28
_MAX_TRACED_VALUES = 2**18
_MAX_WEIGHT_SCALE = 1.5
# Those of the second-order Adams–Bashforth method.
_INITIAL_WEIGHTS = (1.0, 0.5)
# The network calls that trace one trajectory, and then fit every solver to it.
_CALL_COUNT = _NODE_COUNT + sum(range(MAX_FITTED_STEPS))
_TRACING_FRACTION = _NODE_COUNT / _CALL_COUNT
# The speed varies, so only this fraction of the time is planned.
_TIME_MARGIN = 0.95
# A backward pass costs two forward passes.
_CALLS_PER_TRAINING_SAMPLE = 3


class _Trajectories(NamedTuple):
    """`white` is `w` at each node, (B, nodes, ...), of chains with these clusters and classes."""

    white: Tensor
    cluster: Tensor
    classes: Tensor


@dataclass(frozen=True)
class _LeastSquaresSolver(CorrectionSolver):
    """Fits each step's weights as it takes the step.

    Attributes:
        targets: The trajectories' `w` at each time of the chain, (steps, B, ...).
        white: The chain's own `w`, which is updated in place.
    """

    targets: Tensor
    white: Tensor

    def estimate_slope(
        self,
        latest: HistoryEntry,
        history: tuple[HistoryEntry, ...],
        step_angle: Tensor,
        eigenvalues: Tensor,
    ) -> Tensor:
        """Least squares shrinks an uncertain step, which blurs the sample.

        So the weights are scaled up until the step is as long as the trajectories' own.
        """
        step_index = len(history)
        start, target = self.targets[step_index : step_index + 2]
        terms = (self.stack_terms(latest, history) * step_angle).flatten(1).cpu().double()
        projections = terms @ (target - self.white).flatten().cpu().double()
        weights = torch.linalg.pinv(terms @ terms.T) @ projections
        true_length = float((target - (start if history else self.white)).norm())
        scale = true_length / (float((weights @ terms).norm()) + 1e-30)
        self.weights[step_index] = weights * min(max(scale, 1), _MAX_WEIGHT_SCALE)
        slope = super().estimate_slope(latest, history, step_angle, eigenvalues)
        self.white.addcmul_(step_angle, slope)
        return slope


class SolverStage(Stage):
    """The budget decides how many trajectories are traced. A resumed stage traces them again.

    It yields after every network call. Steps that are not fitted in time keep their weights.
    """

    name = "solver"
    title = "Fitting the solver"

    @classmethod
    def plan(
        cls, training: TrainingConfig, previous: StageState | None, seconds: float
    ) -> StageState:
        return StageState(cls.name, training.updates, training.solver_share * seconds)

    def run(self) -> Iterator[Status]:
        self._start_time = time.monotonic()
        for work_fraction in self._fit_solvers():
            time_fraction = self._measure_time_fraction()
            self.state.spent = min(max(work_fraction, time_fraction), 1)
            yield self.get_status()
            if time_fraction >= 1:
                return

    def _measure_time_fraction(self) -> float:
        """Return the used fraction of a budget of time, which is the same on every rank."""
        if self.state.updates is not None:
            return 0.0
        fraction = (time.monotonic() - self._start_time) / max(self.state.seconds, 1e-9)
        return self.context.distributed.all_reduce_max(fraction)

    def _fit_solvers(self) -> Iterator[float]:
        """Yield the completed fraction of the work after each network call."""
        times = _build_node_times(self.denoiser)
        sampler = self.create_sampler(self.config.training.seed)
        max_size, max_count = sampler.block_size, self._get_max_trajectory_count(sampler.block_size)
        blocks: list[_Trajectories] = []
        # With a budget of time, one trajectory measures the speed.
        count, target_count = 0, 1 if self.state.updates is None else max_count
        while count < target_count:
            sampler.block_size = min(target_count - count, max_size)
            work_fraction = _TRACING_FRACTION * count / max_count
            block = yield from self._trace_block(sampler, len(blocks) + 1, times, work_fraction)
            blocks.append(block)
            count += sampler.block_size
            if time_fraction := self._measure_time_fraction():
                affordable_count = _TIME_MARGIN * _TRACING_FRACTION * count / time_fraction
                target_count = min(int(affordable_count), max_count)

        trajectories = _Trajectories(*(torch.cat(field) for field in zip(*blocks, strict=True)))
        steps = chain.from_iterable(
            self._fit_solver(step_count, trajectories, times)
            for step_count in range(2, MAX_FITTED_STEPS + 1)
        )
        for call_count, _ in enumerate(steps, _NODE_COUNT + 1):
            yield call_count / _CALL_COUNT

    def _get_max_trajectory_count(self, block_size: int) -> int:
        training = self.config.training
        block_count = math.ceil(_MAX_TRACED_VALUES / block_size / self.config.space.value_count)
        if training.updates is None:
            return block_size * block_count
        if "denoiser" not in training.stages:
            return block_size * min(block_count, training.updates)
        call_count = _CALLS_PER_TRAINING_SAMPLE * training.updates * training.batch_size
        affordable_count = math.ceil(training.solver_share * call_count / _CALL_COUNT)
        return min(block_size * block_count, affordable_count)

    def _trace_block(
        self, sampler: Sampler, block_index: int, times: Tensor, work_fraction: float
    ) -> Generator[float, None, _Trajectories]:
        """Yield `work_fraction` after each network call."""
        denoiser, process = self.denoiser, self.denoiser.process
        generators = sampler.create_generators(range(block_index, block_index + 1))
        cluster, classes, _ = sampler.sample_assignment(generators)
        batch, sigmas = denoiser.gaussians.select(cluster), process.level(times)
        state = process.state_of(batch.sample(sigmas[0], generators), times[0])
        predictor = partial(denoiser, condition=Condition(classes))
        steps = reverse_chain(predictor, DPMSolver(process, order=3), state, cluster, times)
        white = []
        for step, t, sigma in zip(steps, times, sigmas.tolist(), strict=True):
            white.append(whiten(batch, process.observe(step.state, t), step.x, sigma)[0])
            yield work_fraction
        classes = torch.zeros_like(cluster) if classes is None else classes
        return _Trajectories(torch.stack(white, 1), cluster, classes)

    def _fit_solver(
        self, step_count: int, trajectories: _Trajectories, times: Tensor
    ) -> Iterator[Step]:
        """Return the steps of a chain, each of which fits its own weights."""
        denoiser, process = self.denoiser, self.denoiser.process
        assert denoiser.fitted is not None
        sigmas = process.level(times)
        nodes = _select_nodes(self.config, step_count, sigmas)

        # Above its first node the solver follows the Gaussian's trajectory, where `w` is constant.
        white, cluster = trajectories.white.transpose(0, 1), trajectories.cluster
        select = denoiser.gaussians.create_cached_selector()
        observation = unwhiten(select(cluster), white[0], float(sigmas[nodes[0]]))
        state = process.state_of(observation, times[nodes[0]])
        weights = denoiser.fitted.weights[step_count - 1]
        kernel = _LeastSquaresSolver(process, select, weights, white[nodes], white[0].clone())
        predictor = partial(denoiser, condition=Condition(trajectories.classes))
        steps = reverse_chain(predictor, kernel, state, cluster, times[nodes])
        return islice(steps, step_count - 1)  # the last call has no weights to fit


def initialize_solver(denoiser: Denoiser) -> None:
    """Set the solver's noise levels, and weights with which the model can sample before the fit."""
    assert denoiser.fitted is not None
    sigmas = denoiser.process.level(_build_node_times(denoiser))
    for step_count in range(1, MAX_FITTED_STEPS + 1):
        nodes = _select_nodes(denoiser.config, step_count, sigmas)
        denoiser.fitted.sigmas[step_count - 1, :step_count] = sigmas[nodes]
    denoiser.fitted.weights[:] = torch.tensor(_INITIAL_WEIGHTS)


def _build_node_times(denoiser: Denoiser) -> Tensor:
    config = denoiser.config
    sigma_start = get_recipe(config.recipe).get_max_sigma(config, _NODE_COUNT)
    times = build_karras_grid(denoiser.process, _NODE_COUNT, sigma_start, 2 * config.sigma_range[0])
    return times.to(denoiser.device)


def _select_nodes(config: ModelConfig, step_count: int, sigmas: Tensor) -> list[int]:
    """Select evenly spaced nodes. Fewer steps start at a lower noise, and end at a higher."""
    sigma_min, sigma_max = config.sigma_range
    sigma_start = sigma_max * max(step_count**1.3 / 3, 0.5)
    sigma_end = min(sigma_min * 128 / step_count**2, sigma_start / 2.5)
    first, last = (int((sigmas / end).log().abs().argmin()) for end in (sigma_start, sigma_end))
    first = min(first, _NODE_COUNT - step_count)
    last = max(last, first + step_count - 1)
    return torch.linspace(first, last, step_count).round().long().tolist()
