"""The classes of a data set."""

import numpy as np
import pandas as pd

from partita.data.columns.category import to_cell_value
from partita.data.raw import RawData
from partita.errors import PartitaError

type ClassName = bool | int | float | str

_MAX_CLASS_COUNT = 10_000


def factorize_labels(raw: RawData) -> tuple[np.ndarray, list[ClassName]]:
    """Return each sample's class index, (N,), and the class names."""
    if raw.labels is None:
        return np.zeros(len(raw), np.int64), []
    labels, names = pd.factorize(raw.labels.ravel(), sort=True)
    if labels.min() < 0:
        raise PartitaError(f"Sample {labels.argmin()} has no label; every sample must have one.")
    max_class_count = min(_MAX_CLASS_COUNT, len(labels) // 2)
    if len(names) > max_class_count:
        raise PartitaError(
            f"{len(labels)} samples have {len(names)} different labels; expected at most "
            f"{max_class_count}. Labels must be classes, not IDs or measurements."
        )
    return labels, [to_cell_value(name) for name in names.tolist()]
