"""The interface of a codec, and the registry that selects and fits one for raw data.

To add a codec, implement `Codec` as a tagged `Record`, and add it to `SavedCodec` and its builder
to `_BUILDER_TYPES`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
from torch import Tensor

from partita.data.images.duplicates import group_duplicates
from partita.data.images.latent_codec import LatentCodec
from partita.data.images.pixel_codec import PixelCodec
from partita.data.raw import RawData
from partita.data.space import Space
from partita.data.tables.analysis import TableAnalysis
from partita.data.tables.codec import TableCodec
from partita.data.tables.mixed_codec import AnyTableCodec, MixedTableCodec
from partita.data.tables.schema import format_list
from partita.data.tables.token_selection import TokenTrial
from partita.errors import PartitaError, prefix_errors
from partita.runtime.hardware import select_device
from partita.runtime.rng import GeneratorLike
from partita.settings import Settings

# The tagged union in saved models.
type SavedCodec = TableCodec | MixedTableCodec | PixelCodec | LatentCodec


class Codec(Protocol):
    """The map between data in its own units and the tensors that a denoiser models.

    Fitting a codec also gives the training data in a compact form, (N, ...), which is held in
    memory and is encoded one batch at a time.
    """

    @property
    def space(self) -> Space:
        """The space of the tensors that `encode` returns and `decode` takes."""

    def encode(self, compact: Tensor, generator: GeneratorLike = None) -> Tensor:
        """Expand compact samples, (B, ...), to float32, (B, *`space.shape`), on the same device.

        `generator` supplies the noise of a stochastic encoding.
        """

    def decode(self, x: Tensor, class_names: np.ndarray | None = None) -> pd.DataFrame | np.ndarray:
        """Convert any `x`, (B, *`space.shape`), to valid rows or to (B, H, W, C) images.

        Any tokens follow the values of `x`. A codec may restrict samples by `class_names`, (B,).
        """

    def describe(self) -> list[str]:
        """Return lines of text for the user. The first gives the size of one sample."""


class FitContext(NamedTuple):
    """What the fit of a codec takes from its run.

    Attributes:
        saved_codec: That of a resumed run, whose choices the new one repeats.
        prefers_tokens: Decides whether to tokenise the columns that do not require it.
        revision: The commit hash of a pretrained network's autoencoder.
    """

    saved_codec: SavedCodec | None = None
    prefers_tokens: TokenTrial | None = None
    revision: str | None = None


class CodecBuilder(ABC):
    """Fits one type of codec. The constructor does only the cheap analysis.

    Attributes:
        notes: Lines of text about the data that the codec does not store.
        subjects: Each sample's subject index from 0, (N,) in int64.
        duplicates: Likewise, an index that is equal for exact or near duplicates. Training uses
            one of the samples that have the same subject and the same index here.
        incomplete_matrix: As in `Dataset`.
    """

    notes: Sequence[str] = ()
    incomplete_matrix: np.ndarray | None = None

    def __init__(self, raw: RawData, settings: Settings) -> None:
        self.settings = settings
        self.subjects: np.ndarray = np.arange(len(raw), dtype=np.int64)
        self.duplicates: np.ndarray = np.arange(len(raw), dtype=np.int64)

    @staticmethod
    @abstractmethod
    def accepts_data(raw: RawData, settings: Settings) -> bool: ...

    @abstractmethod
    def fit_codec(self, context: FitContext) -> tuple[SavedCodec, Tensor]:
        """Return the codec and the compact samples."""


class _TableCodecBuilder(CodecBuilder):
    def __init__(self, raw: RawData, settings: Settings) -> None:
        super().__init__(raw, settings)
        with prefix_errors(raw.source):
            self._analysis = analysis = TableAnalysis(raw, settings)
        self.notes = analysis.describe_rows()
        self.subjects = analysis.subjects.indices
        self.duplicates = analysis.subjects.duplicates
        if np.isnan(analysis.matrix).any():
            self.incomplete_matrix = analysis.matrix

    @staticmethod
    def accepts_data(raw: RawData, settings: Settings) -> bool:
        return isinstance(raw.content, pd.DataFrame)

    def fit_codec(self, context: FitContext) -> tuple[SavedCodec, Tensor]:
        if isinstance(context.saved_codec, AnyTableCodec):
            return self._analysis.reuse_codec(context.saved_codec)
        return self._analysis.fit_codec(context.prefers_tokens)


class _PixelCodecBuilder(CodecBuilder):
    def __init__(self, raw: RawData, settings: Settings) -> None:
        super().__init__(raw, settings)
        assert isinstance(raw.content, np.ndarray)
        self._images = raw.content
        self.notes = []
        if any(names := raw.input_format.band_names):
            self.notes.append(f"bands: {format_list(map(repr, names))}")
        if nodata_count := int(np.ma.getmask(raw.content).sum()):
            self.notes.append(f"excluded {nodata_count:,} no-data values")
        self.subjects = self.duplicates = group_duplicates(np.ma.filled(raw.content, 0))
        if copy_count := len(raw) - 1 - self.duplicates.max():
            self.notes.append(f"duplicate images, which count once: {copy_count:,}")

    @staticmethod
    def accepts_data(raw: RawData, settings: Settings) -> bool:
        return isinstance(raw.content, np.ndarray) and settings.autoencoder is None

    def fit_codec(self, context: FitContext) -> tuple[SavedCodec, Tensor]:
        codec = self._fit_pixel_codec(context.saved_codec)
        return codec, codec.to_compact(self._images)

    def _fit_pixel_codec(self, saved_codec: SavedCodec | None) -> PixelCodec:
        """A resumed run keeps its codec, on which the compact form depends."""
        if isinstance(saved_codec, PixelCodec | LatentCodec):
            return saved_codec.pixels
        return PixelCodec.fit(self._images)


class _LatentCodecBuilder(_PixelCodecBuilder):
    @staticmethod
    def accepts_data(raw: RawData, settings: Settings) -> bool:
        return isinstance(raw.content, np.ndarray) and settings.autoencoder is not None

    def fit_codec(self, context: FitContext) -> tuple[SavedCodec, Tensor]:
        """A resumed run keeps the autoencoder's revision."""
        assert self.settings.autoencoder is not None
        device = select_device(self.settings.device)
        saved_codec = context.saved_codec
        revision = (saved_codec if isinstance(saved_codec, LatentCodec) else context).revision
        if np.ma.is_masked(self._images):
            raise PartitaError(
                "`autoencoder` requires images without no-data, as a latent mixes many pixels. "
                "Omit it, or fill in the no-data."
            )
        pixel_codec = self._fit_pixel_codec(saved_codec)
        pixels = pixel_codec.to_compact(self._images)
        return LatentCodec.fit(pixel_codec, pixels, self.settings.autoencoder, device, revision)


_BUILDER_TYPES: tuple[type[CodecBuilder], ...] = (
    _TableCodecBuilder,
    _PixelCodecBuilder,
    _LatentCodecBuilder,
)


def describe_images(raw: RawData, settings: Settings) -> list[str]:
    """Return the lines of text on the images of `raw` that are known without an autoencoder."""
    assert isinstance(raw.content, np.ndarray)
    return [*PixelCodec.fit(raw.content).describe(), *_PixelCodecBuilder(raw, settings).notes]


def create_codec_builder(raw: RawData, settings: Settings) -> CodecBuilder:
    """Analyse `raw` with the first builder that accepts it."""
    for builder_type in _BUILDER_TYPES:
        if builder_type.accepts_data(raw, settings):
            return builder_type(raw, settings)
    raise TypeError(f"No codec accepts data of type {type(raw.content).__name__}.")
