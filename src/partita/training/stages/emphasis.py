"""Amplification of a weak network's correction, until samples are as structured as real images.

A small network learns only part of what separates images from their cluster's Gaussian, so its
samples are too close to that Gaussian. The sign of this is the ratio of the network's error to the
Gaussian's, which is higher on its own samples than on real images. Multiplying its correction, as
autoguidance does (Karras and others, 2024), closes the difference. A perfect network has none.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from partita.data.space import Space
from partita.denoiser.config import TrainingConfig
from partita.nets.base import Condition
from partita.runtime import rng
from partita.sampling.chain_setup import ChainSetup
from partita.settings import Settings
from partita.training.stages.base import Stage
from partita.training.state import StageState, Status

_ROUND_COUNT = 3
# The approximate increase in emphasis that lowers the log error ratio by 1.
_STEP_SIZE = 1.2
_MAX_EMPHASIS = 2.0
_MIN_HOLDOUT_COUNT = 16
_MEASUREMENT_BATCH_SIZE = 32
# Above this, the network corrects too little for its emphasis to matter.
_MAX_LOG_ERROR_RATIO = math.log(0.97)


class EmphasisStage(Stage):
    """Held-out images set the target, as the network's error is lower on those that it learnt."""

    name = "emphasis"
    title = "Fitting emphasis"
    is_correction = True

    @classmethod
    def applies_to(cls, space: Space, settings: Settings) -> bool:
        return space.modality == "image" and settings.emphasis is not False

    @classmethod
    def plan(
        cls, training: TrainingConfig, previous: StageState | None, seconds: float
    ) -> StageState:
        return StageState(cls.name, updates=_ROUND_COUNT)

    def run(self) -> Iterator[Status]:
        holdout = self.context.holdout
        if len(holdout) < _MIN_HOLDOUT_COUNT:
            return
        count = min(max(2**19 // self.config.space.value_count, 32), 192)
        real = holdout.sample_batch(self.denoiser, self.name, 0, min(count, len(holdout)))
        target, error = self._measure_log_error_ratio(real.x, real.cluster, real.condition.classes)
        if self.context.distributed.all_reduce_max(float(target.min())) <= _MAX_LOG_ERROR_RATIO:
            yield from self.iterate_rounds(partial(self._update_emphasis, count, target, error))

    def _update_emphasis(self, count: int, target: Tensor, standard_error: Tensor) -> None:
        assert self.denoiser.emphasis is not None
        sampler, bound = self.create_sampler(), self.config.space.bound
        generators = sampler.create_generators(range(math.ceil(count / sampler.block_size)))
        (cluster, classes, _), chain = sampler.run_chain(generators)
        assert isinstance(chain, ChainSetup)
        # A block of small images has many times `count`, so the rest are not denoised.
        cluster, classes = cluster[:count], None if classes is None else classes[:count]
        predictor = partial(self.denoiser, condition=Condition(classes))
        chain = replace(chain, predictor=predictor, state=chain.state[:count], cluster=cluster)
        (last,) = deque(chain, maxlen=1)
        log_ratio, _ = self._measure_log_error_ratio(last.x.clamp(-bound, bound), cluster, classes)
        # A difference within the target's sampling error does not raise the emphasis.
        difference = log_ratio - target - standard_error / 2
        self.denoiser.emphasis.add_(_STEP_SIZE * difference).clamp_(1, _MAX_EMPHASIS)

    @torch.no_grad()
    def _measure_log_error_ratio(
        self, x: Tensor, cluster: Tensor, classes: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return log(network's ÷ Gaussian's squared error) at each knot, and its standard error."""
        denoiser = self.denoiser
        assert denoiser.emphasis is not None
        knot_count, seed = len(denoiser.emphasis), self.config.training.seed
        generator = rng.create_generator(seed, self.name, "noise", device=x.device)
        errors = x.new_empty(2, knot_count, len(x))
        for knot, t in enumerate(torch.linspace(0, 1, knot_count, device=x.device)):
            for indices in torch.arange(len(x), device=x.device).split(_MEASUREMENT_BATCH_SIZE):
                condition = Condition(None if classes is None else classes[indices])
                output = denoiser(denoiser.process.noise(x[indices], t, generator), t, condition)
                for emphasis in (0, 1):
                    mean = output.estimate(cluster[indices], t.new_tensor(emphasis)).mean
                    errors[emphasis, knot, indices] = (
                        (mean - x[indices]).square().flatten(1).mean(1)
                    )
        mean_errors = errors.mean(2, keepdim=True) + 1e-20
        standard_error = (errors / mean_errors).diff(dim=0).std(2) / math.sqrt(len(x))
        return mean_errors.log().diff(dim=0).flatten(), standard_error.flatten()
