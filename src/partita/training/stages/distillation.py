"""Distillation: a copy of the network learns the model's own map from noise to sample.

The student's whole chain is regressed on the end of the teacher's. Both start from one draw of the
cluster's Gaussian, which already accounts for most of the sample. No data is used.
"""

import math
from collections import deque
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from partita.data.space import Space
from partita.denoiser.config import DistillationConfig, TrainingConfig
from partita.denoiser.student import MAX_DISTILLED_STEPS, Student
from partita.nets.base import Condition
from partita.processes.chain import reverse_chain
from partita.recipes import get_recipe
from partita.runtime import rng
from partita.sampling import cluster_ode
from partita.sampling.distilled import StudentSolver
from partita.settings import Settings
from partita.training.batches import Shard
from partita.training.loop import build_optimizers, compute_mean_loss
from partita.training.stages.base import Stage
from partita.training.state import StageState, Status

# The teacher's steps, unless the model has its own default.
_TEACHER_STEP_COUNT = 8
# Each batch of the teacher's is used this often, with this many other batches in between.
_REUSE_COUNT = 3
_REUSE_LAG = 4
# The chain of one call is trained on this fraction of a batch.
_ONE_CALL_FRACTION = 0.25
# A student's sample costs as much time as this many of the denoiser's, with the teacher's calls.
_COST_RATIO = 5
# With fewer updates than this, a run has no student.
_MIN_UPDATES = 20
# The noise levels of 1 and 2 calls, as multiples of the highest in `sigma_range`.
_SIGMA_FACTORS = ((0.3, 0.0), (0.5, 0.15))
# A long step needs more than the correction at its start.
_INITIAL_GAINS = ((1.4, 1.0), (1.6, 1.2))
_GAIN_LEARNING_RATE = 0.01
# Regression blurs what it cannot predict, so the gains rise by this times the relative error.
_SHARPENING_FACTOR = 0.4
_SHARPENING_SAMPLE_COUNT = 32
_LOG_INTERVAL = 50


class _Pairs(NamedTuple):
    """The `white` noise, (B, ...), that the teacher maps to the samples `x`."""

    white: Tensor
    cluster: Tensor
    classes: Tensor | None
    x: Tensor

    def take_first(self, count: int) -> _Pairs:
        classes = None if self.classes is None else self.classes[:count]
        return _Pairs(self.white[:count], self.cluster[:count], classes, self.x[:count])


class DistillationStage(Stage):
    """The model gets its student only at the end, so an interrupted one has none."""

    name = "distillation"
    title = "Distilling"

    @classmethod
    def applies_to(cls, space: Space, settings: Settings) -> bool:
        return get_recipe(settings.recipe).get_distillation_share(space, settings) > 0

    @classmethod
    def plan(
        cls, training: TrainingConfig, previous: StageState | None, seconds: float
    ) -> StageState:
        """Alone, it has the whole budget. Else its cost is in proportion to the denoiser's."""
        distillation = training.distillation
        assert distillation is not None
        updates = training.updates
        if previous is not None and updates is not None:
            cost_ratio = distillation.share / (1 - distillation.share) / _COST_RATIO
            updates = round(cost_ratio * updates * training.batch_size / distillation.batch_size)
            if updates < _MIN_UPDATES:
                return StageState(cls.name, updates=0, spent=1.0)
        return StageState(cls.name, updates, distillation.share * seconds)

    @property
    def distillation(self) -> DistillationConfig:
        assert self.config.training.distillation is not None
        return self.config.training.distillation

    def run(self) -> Iterator[Status]:
        state, distillation = self.state, self.distillation
        if state.updates == 0:
            return
        self.components["student"] = student = self._create_student()
        layers = nn.ModuleList([student.network, student.head])
        optimizers = build_optimizers(layers, distillation.optimizer, distillation.learning_rate)
        optimizers.append(torch.optim.Adam([student.gains, student.details], _GAIN_LEARNING_RATE))

        pass_count = self._count_passes()
        cache_size = pass_count * ((_REUSE_COUNT - 1) * _REUSE_LAG + 1)
        generate_pairs = lru_cache(cache_size)(self._generate_pairs)

        def compute_loss(update: int, shard: Shard) -> Tensor:
            index, use = divmod(update, _REUSE_COUNT)
            size = len(range(shard.offset, distillation.batch_size, shard.stride))
            pairs = generate_pairs(size, max(index - use * _REUSE_LAG, 0), shard.offset)
            subset = pairs.take_first(math.ceil(_ONE_CALL_FRACTION * size))
            one_call_loss = (self._run_student(student, subset, 1) - subset.x).abs().mean()
            two_call_loss = (self._run_student(student, pairs, 2) - pairs.x).abs().mean()
            return two_call_loss + _ONE_CALL_FRACTION * one_call_loss

        for loss in self.minimize(compute_loss, student, optimizers, pass_count):
            is_logged = state.update % _LOG_INTERVAL == 0 or state.spent == 1
            yield self.get_status(compute_mean_loss([loss], state.update) if is_logged else None)
        self._sharpen(student.requires_grad_(False))
        self.denoiser.attach_student(student)

    def _create_student(self) -> Student:
        """Copy the teacher. The copy stays in evaluation mode, as its targets are deterministic."""
        denoiser, config = self.denoiser, self.config
        student = Student(denoiser.network, denoiser.head)
        student.requires_grad_(False)
        student.sigmas[:] = config.sigma_range[1] * torch.tensor(_SIGMA_FACTORS)
        student.gains[:] = torch.tensor(_INITIAL_GAINS)
        student.details[:] = float(cluster_ode.is_available(config))
        student.to(denoiser.device).eval()
        if config.architecture.fitted_solver == "correction":  # its chain is the better start
            assert denoiser.fitted is not None
            student.sigmas[:] = denoiser.fitted.sigmas[:MAX_DISTILLED_STEPS, :MAX_DISTILLED_STEPS]
            student.gains[1] = denoiser.fitted.weights[1, :MAX_DISTILLED_STEPS, 0]
        student.requires_grad_(True)
        student.network.enable_gradients()
        return student

    def _count_passes(self) -> int:
        """A sample of the student's holds the activations of every call."""
        distributed = self.context.distributed
        local_size = self.distillation.batch_size // distributed.world_size
        call_count = local_size * (MAX_DISTILLED_STEPS + _ONE_CALL_FRACTION)
        pass_count = math.ceil(call_count / self.context.execution.micro_batch_size)
        return int(distributed.all_reduce_max(min(pass_count, local_size)))

    @torch.no_grad()
    def _generate_pairs(self, count: int, *stream: int | str) -> _Pairs:
        """Run the teacher on the noise that `stream` names."""
        denoiser, process = self.denoiser, self.denoiser.process
        seed = rng.derive_seed(self.config.training.seed, self.name, *stream)
        sampler = self.create_sampler(seed, self.config.step_count or _TEACHER_STEP_COUNT)
        sampler.block_size = count
        (cluster, classes, _), steps = sampler.run_chain(sampler.create_generators(range(1)))
        first, *_, last = steps
        t, batch = sampler.times[0], denoiser.gaussians.select(cluster)
        observation = process.observe(first.state, t)
        white, _ = cluster_ode.whiten(batch, observation, first.x, float(process.level(t)))
        return _Pairs(white, cluster, classes, last.x)

    def _run_student(self, student: Student, pairs: _Pairs, step_count: int) -> Tensor:
        denoiser, process = self.denoiser, self.denoiser.process
        select = denoiser.gaussians.create_cached_selector()
        times = process.time_at(student.get_sigmas(step_count))
        sigma = float(process.level(times[0]))
        observation = cluster_ode.unwhiten(select(pairs.cluster), pairs.white, sigma)
        predictor = partial(
            denoiser, condition=Condition(pairs.classes), select_gaussians=select, student=student
        )
        kernel = StudentSolver.from_student(student, process, step_count, select)
        state = process.state_of(observation, times[0])
        (last,) = deque(reverse_chain(predictor, kernel, state, pairs.cluster, times), maxlen=1)
        return last.x

    def _sharpen(self, student: Student) -> None:
        """The error is relative to that of the Gaussian alone, on pairs that are new."""
        count = self.get_evaluation_batch_size(_SHARPENING_SAMPLE_COUNT)
        pairs = self._generate_pairs(count, "sharpening")
        batch = self.denoiser.gaussians.select(pairs.cluster)
        baseline = self.denoiser.process.data(cluster_ode.unwhiten(batch, pairs.white, 0.0))
        for step_count, gains in enumerate(student.gains, 1):
            error = (self._run_student(student, pairs, step_count) - pairs.x).norm()
            relative_error = error / (baseline - pairs.x).norm().maximum(error).clamp_min(1e-12)
            gains *= 1 + _SHARPENING_FACTOR * relative_error
