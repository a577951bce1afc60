"""Fitting of the thresholds at which pixels saturate to black or white."""

from collections.abc import Iterator

from partita.data.space import Space
from partita.denoiser.backgrounds import measure_saturation
from partita.settings import Settings
from partita.training.stages.base import Stage
from partita.training.state import Status

_REAL_VALUE_COUNT = 2**20
_MIN_IMAGES = 16
# A pixel further from the end than this multiple of the lowest noise level is no background.
_MAX_THRESHOLD_FACTOR = 4


class BackgroundsStage(Stage):
    name = "backgrounds"
    title = "Fitting backgrounds"
    is_correction = True

    @classmethod
    def applies_to(cls, space: Space, settings: Settings) -> bool:
        return space.has_pixels

    def run(self) -> Iterator[Status]:
        return self.iterate_rounds(self._fit_thresholds)

    def _fit_thresholds(self) -> None:
        assert self.denoiser.backgrounds is not None
        count = max(_REAL_VALUE_COUNT // self.config.space.value_count, _MIN_IMAGES)
        real = self.context.train.sample_batch(self.denoiser, self.name, 0, count).x
        fractions = measure_saturation(real)
        if fractions.any():
            max_threshold = _MAX_THRESHOLD_FACTOR * self.config.sigma_range[0]
            synthetic = self.generate_samples(_MIN_IMAGES)
            self.denoiser.backgrounds.fit(synthetic, fractions, max_threshold)
