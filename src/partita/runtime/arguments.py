"""Validation and conversion of the Python objects that the public API takes."""

import reprlib
import sys
from numbers import Integral
from types import UnionType
from typing import TYPE_CHECKING, Any, TypeIs

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
from narwhals.dependencies import is_polars_dataframe

from partita.errors import PartitaError

if TYPE_CHECKING:
    import torch

type Seed = int | np.random.Generator | np.random.RandomState | torch.Generator

_SEED_LIMIT = 2**32


def require_type(name: str, value: object, expected: type | UnionType, description: str) -> None:
    """Raise unless the parameter `name` has the type `expected`. A bool is not a number."""
    if not isinstance(value, expected) or isinstance(value, bool):
        raise PartitaError(f"`{name}` must be {description}; got {reprlib.repr(value)}.")


def convert_seed(seed: Seed) -> int:
    """Return `seed` as an integer. A generator supplies one, which advances its state."""
    if isinstance(seed, np.random.Generator | np.random.RandomState):
        return int.from_bytes(seed.bytes(4))
    if not isinstance(seed, int):
        import torch

        if isinstance(seed, torch.Generator):
            return int(torch.randint(_SEED_LIMIT, (), generator=seed, device=seed.device))
    require_type("seed", seed, Integral, "an integer, or a NumPy or torch generator")
    if seed < 0:
        raise PartitaError(f"`seed` must be at least 0; got {seed}.")
    return int(seed)


def is_tensor(data: object) -> TypeIs[torch.Tensor]:
    """This does not import PyTorch, as no tensor can exist before something else has."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(data, torch.Tensor)


def is_arrow_table(data: object) -> bool:
    """Whether `data` is a polars DataFrame or a PyArrow table."""
    return is_polars_dataframe(data) or isinstance(data, pa.Table)


def convert_to_pandas(data: Any) -> pd.DataFrame:
    """Convert a polars or PyArrow table. Integers and booleans with nulls keep their type."""
    table = nw.from_native(data, eager_only=True).to_arrow()
    converted = table.to_pandas()
    for name, column in zip(table.column_names, table.columns, strict=True):
        is_discrete = pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)
        # pandas' own metadata may turn a column into the index, or its name into an integer.
        if is_discrete and column.null_count and name in converted:
            cells = pd.Series(pd.arrays.ArrowExtensionArray(column), converted.index)
            converted[name] = cells.convert_dtypes(dtype_backend="numpy_nullable")
    return converted


def move_ids_to_column(table: pd.DataFrame) -> pd.DataFrame:
    """Make the index a column if it may hold IDs: if it has a name, or is not integers."""
    index = table.index
    has_ids = index.name is not None or index.dtype.kind not in "iu"
    return table.reset_index() if has_ids and index.name not in table.columns else table


def convert_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    """Replace a generator as `seed` with an integer, and a table as `metadata` with its rows."""
    converted = dict(keywords)
    if "seed" in keywords:
        converted["seed"] = convert_seed(keywords["seed"])
    metadata = keywords.get("metadata")
    if is_arrow_table(metadata):
        metadata = convert_to_pandas(metadata)
    if isinstance(metadata, pd.DataFrame):
        table = move_ids_to_column(metadata).astype(object)
        rows = table.where(table.notna(), None).to_numpy().tolist()
        converted["metadata"] = [table.columns.tolist(), *rows]
    return converted
