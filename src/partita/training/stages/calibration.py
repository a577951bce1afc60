"""Fitting of a table's calibration, from the quantiles of samples and of the data."""

import math
from collections.abc import Iterator

import torch

from partita.data.space import Space
from partita.runtime import rng
from partita.settings import Settings
from partita.training.stages.base import Stage
from partita.training.state import Status

_SAMPLES_PER_ROW = 20
_MAX_VALUES = 2**22
_MIN_SAMPLES = 2**10
_MAX_SAMPLES = 2**16


class CalibrationStage(Stage):
    name = "calibration"
    title = "Calibrating"
    is_correction = True

    @classmethod
    def applies_to(cls, space: Space, settings: Settings) -> bool:
        return space.is_rank_encoded and space.dense_count > 0

    def run(self) -> Iterator[Status]:
        return self.iterate_rounds(self._fit_calibration)

    def _fit_calibration(self) -> None:
        assert self.denoiser.calibration is not None
        compact, seed = self.context.train.compact, self.config.training.seed
        count = min(_SAMPLES_PER_ROW * len(compact), _MAX_VALUES // compact.shape[1], _MAX_SAMPLES)
        count = max(count, _MIN_SAMPLES)
        synthetic = self.generate_samples(count)[:, : self.config.space.value_count]

        generator = rng.create_generator(seed, self.name, device=compact.device)
        order = torch.randperm(len(compact), generator=generator, device=compact.device)
        indices = order.repeat(math.ceil(count / len(order)))[:count]
        real = self.config.codec.encode(compact[indices], generator)
        self.denoiser.calibration.fit(synthetic, real)
