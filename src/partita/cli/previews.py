"""The figures that `train` writes to its output directory: loss curves and samples."""

import time
from pathlib import Path

from partita.evaluation import figures
from partita.evaluation.plotters import create_plotter
from partita.model import Model
from partita.training.log import read_log
from partita.training.state import Status

_INITIAL_DELAY_SECONDS = 45
# The approximate fraction of the run's time that previews may take.
_MAX_TIME_FRACTION = 0.015
_MIN_UPDATE = 100
# After this fraction of the budget, the final preview is imminent.
_MAX_PROGRESS = 0.9
_MAX_STEP_COUNT = 20
_PREVIEW_DIRECTORY = "previews"
_LOG_KEYS_BY_CURVE = {"training": "loss", "held out": "held_out"}


class PreviewWriter:
    """Previews show only generated data, from the weights at the time."""

    def __init__(self, output_directory: Path) -> None:
        self._output_directory = output_directory
        self._next_preview_time = time.monotonic() + _INITIAL_DELAY_SECONDS

    def write_figures_if_due(self, model: Model, status: Status) -> None:
        """The `watch` callback of `fit`."""
        start_time = time.monotonic()
        is_due = (
            status.stage == "denoiser"
            and status.loss is not None
            and status.update >= _MIN_UPDATE
            and status.spent < _MAX_PROGRESS
            and start_time > self._next_preview_time
        )
        if is_due:
            self.write_figures(model, f"{status.update:07d}")
            duration = time.monotonic() - start_time
            self._next_preview_time = start_time + duration / _MAX_TIME_FRACTION

    def write_figures(self, model: Model, name: str) -> None:
        """Replace `loss.png`, and write samples to `previews/{name}.png`."""
        directory = self._output_directory
        curves = {title: self._read_curve(key) for title, key in _LOG_KEYS_BY_CURVE.items()}
        figures.save_figure(
            figures.plot_loss_curves(curves), directory / "loss.png", overwrite=True
        )

        plotter = create_plotter(model)
        sampler = model.create_sampler(steps=min(model.default_steps, _MAX_STEP_COUNT), seed=0)
        batch = next(sampler.generate_batches(plotter.preview_count))
        figures.save_figure(
            plotter.plot_preview(batch.content),
            directory / _PREVIEW_DIRECTORY / f"{name}.png",
            overwrite=True,
        )

    def delete_overfitted_previews(self) -> None:
        """Delete the previews from after the best update, which can resemble training samples."""
        if not (curve := self._read_curve("held_out")):
            return
        best_update, _ = min(curve, key=lambda point: point[1])
        for path in (self._output_directory / _PREVIEW_DIRECTORY).glob("*.png"):
            if path.stem.isdecimal() and int(path.stem) > best_update:
                path.unlink()

    def _read_curve(self, key: str) -> list[tuple[int, float]]:
        """Return the denoiser's updates that logged the loss `key`, each with that loss."""
        return [
            (entry["update"], entry[key])
            for entry in read_log(self._output_directory)
            if entry["stage"] == "denoiser" and entry[key] is not None
        ]
