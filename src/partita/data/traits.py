"""The traits of an input, which determine the options that apply to it."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from partita.applicability import Command, Facts, Trait, check_options
from partita.data.containers import ContainerKind, classify_container
from partita.data.formats.arrays import ARRAY_SUFFIXES
from partita.data.formats.image_directories import is_image_path
from partita.data.formats.published_datasets import is_published_dataset
from partita.data.raw import Data, RawData
from partita.data.reading import LoadedInput, list_paths, read_input, require_table_suffix
from partita.data.space import Modality
from partita.errors import prefix_errors
from partita.runtime.arguments import is_tensor
from partita.settings import Request, Settings

_TABLE_TRAITS = frozenset(
    {Trait.TABLE, Trait.NAMED_COLUMNS, Trait.TEXT_DATES, Trait.JOINED_COLUMNS}
)
_TRANSPOSABLE_TRAITS = _TABLE_TRAITS | {Trait.TRANSPOSABLE, Trait.TRANSPOSED}
_TEXT_TRAITS = _TRANSPOSABLE_TRAITS | {Trait.HEADER_ROW, Trait.ENCODED_TEXT}
_TRAITS_BY_SUFFIX = {
    ".xlsx": _TRANSPOSABLE_TRAITS | {Trait.HEADER_ROW, Trait.WORKSHEETS},
    ".parquet": _TRANSPOSABLE_TRAITS,
    **dict.fromkeys((".biom", ".h5ad", ".qza", ".dta", ".sav"), _TABLE_TRAITS),
}
_IMAGE_ARRAY_TRAITS = frozenset({Trait.IMAGES, Trait.IMAGE_ARRAY})
_CONTAINER_TRAITS: dict[ContainerKind, frozenset[Trait]] = {
    "frame": _TABLE_TRAITS,
    "rows": frozenset({Trait.TABLE}),
    "image array": _IMAGE_ARRAY_TRAITS,
    "pictures": frozenset({Trait.IMAGES, Trait.IMAGE_DIRECTORY}),
}
# Matches part of every date that type inference accepts.
_DATE_FRAGMENT = r"\d[-/. ]\w+[-/. ]\d"


def read_checked_data(
    command: Command, data: Data, request: Request, labels: ArrayLike | None = None
) -> RawData:
    """Read `data`, and reject the options that do not apply: before reading, where possible."""
    options = request.options | {"labels": labels}
    check_options(command, options, Facts(predict_traits(data), request.values))
    loaded = read_input(data, request.settings, labels)
    traits = confirm_traits(data, loaded, request.settings)
    check_options(command, options, Facts(traits, request.values))
    return loaded.raw


def predict_traits(data: Data) -> frozenset[Trait]:
    """Return every trait that `data` may have, from its type or file names, without reading it."""
    if kind := classify_container(data):
        return _CONTAINER_TRAITS[kind]
    if isinstance(data, pd.DataFrame):
        return _TABLE_TRAITS
    if isinstance(data, np.ndarray) or is_tensor(data):
        return _IMAGE_ARRAY_TRAITS if data.ndim > 2 else frozenset({Trait.TABLE})
    return frozenset(trait for path in list_paths(data) for trait in _predict_path_traits(path))


def confirm_traits(data: Data, loaded: LoadedInput, settings: Settings) -> frozenset[Trait]:
    """Return the predicted traits of `data` that its content, `loaded`, does not exclude."""
    return predict_traits(data) - _EXCLUSION_RULES[loaded.raw.modality](loaded, settings)


def _predict_path_traits(path: Path) -> frozenset[Trait]:
    if is_published_dataset(path):
        return frozenset({Trait.IMAGES})
    if is_image_path(path):
        return frozenset({Trait.IMAGES, Trait.IMAGE_DIRECTORY})
    if path.suffix.lower() in ARRAY_SUFFIXES:
        return _IMAGE_ARRAY_TRAITS | {Trait.TABLE}
    with prefix_errors(path):
        return _TRAITS_BY_SUFFIX.get(require_table_suffix(path), _TEXT_TRAITS)


def _find_excluded_table_traits(loaded: LoadedInput, settings: Settings) -> set[Trait]:
    raw = loaded.raw
    excluded = set(_IMAGE_ARRAY_TRAITS)
    if not raw.input_format.file_layout.is_transposed:
        excluded.add(Trait.TRANSPOSED)
    if not loaded.has_joined_columns:
        excluded.add(Trait.JOINED_COLUMNS)
    # The search reads every text cell, and only `day_first` depends on its result.
    if settings.day_first is not None and not _may_have_text_dates(pd.DataFrame(raw.content)):
        excluded.add(Trait.TEXT_DATES)
    return excluded


def _may_have_text_dates(table: pd.DataFrame) -> bool:
    text_columns = (cells for _, cells in table.items() if cells.dtype.kind == "O")
    return any(cells.astype(str).str.contains(_DATE_FRAGMENT).any() for cells in text_columns)


_EXCLUSION_RULES: dict[Modality, Callable[[LoadedInput, Settings], set[Trait]]] = {
    "table": _find_excluded_table_traits,
    "image": lambda loaded, settings: {Trait.TABLE},
}
