"""Reading the inputs of `evaluate`."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Set
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from msgspec.structs import replace

from partita.applicability import Trait
from partita.data.formats.layout import TableFile
from partita.data.formats.table_files import METADATA_SUFFIX, get_sidecar_path
from partita.data.metadata import join_metadata
from partita.data.raw import Data, RawData
from partita.data.reading import read_input
from partita.data.traits import confirm_traits, predict_traits
from partita.evaluation.statistics import FeatureStatistics
from partita.keywords import ReadingKeywords
from partita.model import Model
from partita.settings import Settings, make_settings

COLUMN_TYPE_SETTINGS = ("ids", "categories", "numbers")

# The others refer to the training files, and the label column is optional in evaluation.
_INHERITED_SETTINGS = ReadingKeywords.__optional_keys__ - {
    "label",
    "metadata",
    "covariates",
    "sheet",
}


class Inputs(NamedTuple):
    """The content of each input, which is a table or (N, H, W, C) images, and how it was read.

    A table includes its label column.
    """

    real: pd.DataFrame | np.ndarray | FeatureStatistics
    synthetic: pd.DataFrame | np.ndarray | Model
    train: pd.DataFrame | np.ndarray | None
    settings: Settings


def inherit_reading_settings(model: Model, overrides: Mapping[str, object]) -> Settings:
    """Return the settings with which the training data of `model` was read, with `overrides`."""
    model_settings = model.settings
    inherited = {name: getattr(model_settings, name) for name in _INHERITED_SETTINGS}
    # A column that `overrides` gives a type loses the type that it had in training.
    retyped_columns = get_typed_columns(make_settings(**overrides))
    for name in COLUMN_TYPE_SETTINGS:
        inherited[name] = [column for column in inherited[name] if column not in retyped_columns]
    return make_settings(**{**inherited, **overrides})


def get_typed_columns(settings: Settings) -> set[str]:
    """Return the names of the columns whose type `settings` specify."""
    return {column for name in COLUMN_TYPE_SETTINGS for column in getattr(settings, name)}


def get_labeled_content(raw: RawData) -> pd.DataFrame | np.ndarray:
    """Return the content of `raw`, with the label column if it is a table that has one."""
    if raw.input_format.label_column is None:
        return raw.content
    return pd.DataFrame(raw.restore_layout())


def _join_sidecar(raw: RawData, settings: Settings) -> RawData:
    """Append the columns that `sample` wrote beside a file that has a sample in each column."""
    if raw.source is None or not raw.input_format.file_layout.is_transposed:
        return raw
    path = get_sidecar_path(Path(raw.source), METADATA_SUFFIX)
    if not path.is_file():
        return raw
    file = TableFile(pd.DataFrame(raw.content))
    joined = join_metadata(file, replace(settings, metadata=str(path), decimal="point"))
    return dataclasses.replace(raw, content=joined.file.table)


def read_inputs(
    real: Data,
    synthetic: Data | Model,
    train: Data | None,
    settings: Settings,
    check_traits: Callable[[Set[Trait]], None],
) -> Inputs:
    """Call `check_traits` with the union of the inputs' traits, before and after reading them."""
    statistics = None
    if isinstance(real, str | os.PathLike):
        statistics = FeatureStatistics.read_file(Path(real))

    traits: set[Trait] = set()
    sources: dict[str, tuple[Data, Settings]] = {}
    if statistics is None:
        sources["real"] = real, settings
    else:
        traits |= {Trait.IMAGES, Trait.STATISTICS}
    if train is not None:
        sources["train"] = train, settings
    if isinstance(synthetic, Model):
        traits.add(Trait.MODEL)
    else:
        # Only the real data must have labels, as any extra column of the samples is ignored.
        # Likewise `sheet` selects from the real workbook, if there is one.
        has_workbook = any(Trait.WORKSHEETS in predict_traits(data) for data, _ in sources.values())
        sheet = None if has_workbook else settings.sheet
        unjoined = replace(settings, label=None, metadata=None, covariates=(), sheet=sheet)
        sources["synthetic"] = synthetic, unjoined
    check_traits(traits.union(*(predict_traits(data) for data, _ in sources.values())))

    contents = {}
    for parameter, (data, source_settings) in sources.items():
        loaded = read_input(data, source_settings)
        raw = _join_sidecar(loaded.raw, source_settings) if parameter == "synthetic" else loaded.raw
        contents[parameter] = get_labeled_content(raw)
        traits |= confirm_traits(data, loaded, source_settings)
    check_traits(traits)
    return Inputs(
        statistics or contents["real"],
        synthetic if isinstance(synthetic, Model) else contents["synthetic"],
        contents.get("train"),
        settings,
    )
