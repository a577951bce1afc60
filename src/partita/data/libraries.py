"""Conversion of samples to the container of the library that the user's data came from."""

from importlib.util import find_spec
from typing import Any, Literal

import narwhals as nw
import pyarrow as pa
from scipy import sparse

from partita.errors import PartitaError

type Library = Literal["polars", "pyarrow", "csr_array", "csr_matrix"]


def convert_samples(samples: Any, library: Library | None) -> Any:
    """Convert a pandas DataFrame to a table of `library`, or an array to a sparse one."""
    if library is None:
        return samples
    if library in ("csr_array", "csr_matrix"):
        return getattr(sparse, library)(samples)
    if find_spec(library) is None:
        raise PartitaError(f"The model returns {library} tables, like its data. Install {library}.")
    table = pa.Table.from_pandas(samples, preserve_index=False).replace_schema_metadata()
    return nw.from_arrow(table, backend=library).to_native()
