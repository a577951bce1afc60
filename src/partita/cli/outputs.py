"""The files that `sample` and `complete` write."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

import numpy as np

from partita.data.codec import SavedCodec
from partita.data.formats.layout import FileLayout
from partita.data.formats.table_files import get_sidecar_path, get_table_suffix, write_table
from partita.data.outputs import validate_output_path, write_samples
from partita.data.raw import RawData, concatenate_batches
from partita.data.space import Modality
from partita.errors import PartitaError
from partita.evaluation.pixels import save_contact_sheet
from partita.model import DataSampler, Model
from partita.runtime.distributed import DistributedContext
from partita.runtime.files import require_unused_path
from partita.runtime.progress import track_batches

type WriteFunction = Callable[[Iterable[RawData], SavedCodec, Path], None]


def _write_contact_sheet(batches: Iterable[RawData], codec: SavedCodec, path: Path) -> None:
    save_contact_sheet(np.asarray(concatenate_batches(batches).content), path)


# Formats for viewing, by modality and suffix. `write_samples` has the formats that store data.
_DISPLAY_FORMATS: dict[tuple[Modality, str], WriteFunction] = {
    ("image", ".png"): _write_contact_sheet
}


class SampleWriter:
    """Writes samples to `path` on the main rank, and any planted effect to a file beside it.

    The constructor checks that the paths are unused, before any time is spent on sampling.
    """

    def __init__(
        self,
        path: Path,
        distributed: DistributedContext,
        has_planted_effect: bool = False,
        is_plain: bool = False,
    ) -> None:
        self._path = path
        self._is_plain = is_plain
        self._is_main_rank = distributed.is_main_rank
        if self._is_main_rank:
            require_unused_path(path)
            if has_planted_effect:
                require_unused_path(self._truth_path)

    def validate_format(self, model: Model) -> None:
        """Raise unless the path names a format for the samples of `model`."""
        modality = model.codec.space.modality
        suffixes = [suffix for key, suffix in _DISPLAY_FORMATS if key == modality]
        if self._is_main_rank:
            validate_output_path(self._path, model.codec, suffixes)

    def write_batches(
        self, batches: Iterable[RawData], sample_count: int, model: Model, sampler: DataSampler
    ) -> None:
        """Write the `batches` that `sampler` generates from `model`. Call it on every rank."""
        if not self._is_main_rank:
            deque(batches, maxlen=0)  # each batch needs this rank's share of the work
            return
        if self._is_plain:
            if get_table_suffix(self._path) is None:
                raise PartitaError(f"--plain applies only to a table file; got --out {self._path}.")
            batches = map(RawData.reset_text_style, batches)
        output_format = model.codec.space.modality, self._path.suffix.lower()
        write = _DISPLAY_FORMATS.get(output_format, write_samples)
        with closing(track_batches(batches, "Sampling", sample_count)) as tracked_batches:
            write(tracked_batches, model.codec, self._path)
        print(f"Wrote {sample_count:,} samples to {self._path}: {sampler.describe()}.")
        if (truth := sampler.compute_planted_truth()) is not None:
            write_table([truth], self._truth_path, FileLayout(), [])
            print(f"Wrote the planted effect to {self._truth_path}.")

    @property
    def _truth_path(self) -> Path:
        return get_sidecar_path(self._path, "truth.csv")
