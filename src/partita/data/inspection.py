"""The description of data before any fit. For a table it does not import PyTorch."""

from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from partita.data.classes import factorize_labels
from partita.data.raw import Data, RawData
from partita.data.tables.schema import format_list
from partita.data.tables.structure import TableStructure
from partita.data.traits import read_checked_data
from partita.errors import prefix_errors
from partita.keywords import ReadingKeywords
from partita.settings import make_request


def inspect(
    data: Data, labels: ArrayLike | None = None, **settings: Unpack[ReadingKeywords]
) -> dict[str, Any]:
    """Report how `fit` would interpret the data, without fitting anything.

    Args:
        data: A table, images, or the paths of their files.
        labels: Each sample's class, (N,).
        **settings: The settings that control reading.

    Returns:
        A dict of `samples` (their count), `shape` (that of one sample), `classes` (their names)
        and `description` (lines of text).
    """
    request = make_request(**settings)
    raw = read_checked_data("inspect", data, request, labels)
    if raw.modality == "table":
        with prefix_errors(raw.source):
            structure = TableStructure(raw, request.settings)
        shape = [len(structure.schema.modeled_columns)]
        lines = [*structure.describe_columns(), *structure.describe_rows()]
    else:
        from partita.data.codec import describe_images

        shape = list(raw.content.shape[1:])
        lines = describe_images(raw, request.settings)
    return {
        "samples": len(raw),
        "shape": shape,
        "classes": factorize_labels(raw)[1],
        "description": describe_data(raw, lines),
    }


def describe_data(raw: RawData, content_lines: list[str]) -> list[str]:
    """Add the sample count, notes and classes to `content_lines`, which start with a size."""
    sample_size, *details = content_lines
    lines = [f"{len(raw):,} samples, {sample_size}", *details, *raw.notes]
    labels, classes = factorize_labels(raw)
    if classes:
        class_sizes = zip(classes, np.bincount(labels), strict=True)
        entries = format_list(f"{name!r} ({size:,})" for name, size in class_sizes)
        lines.append(f"{len(classes)} classes: {entries}")
    return lines
