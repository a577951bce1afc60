"""Conversion between class names and class indices, and assignment of the requested classes."""

from collections.abc import Mapping, Sequence
from functools import cache
from numbers import Integral

import numpy as np
import pandas as pd
from torch import Tensor

from partita.data.classes import ClassName
from partita.data.columns.category import to_canonical_text
from partita.data.raw import UNLABELED
from partita.denoiser.denoiser import Denoiser
from partita.errors import PartitaError
from partita.priors.base import ANY_CLASS

type ClassLabels = ClassName | Sequence[ClassName] | None

_MAX_LISTED_CLASSES = 50


class ClassSelection:
    """The classes that `label` requests. Sample `i` gets the `i`-th, cyclically."""

    def __init__(self, denoiser: Denoiser, label: ClassLabels) -> None:
        self._denoiser = denoiser
        self._names = denoiser.config.classes
        self._indices = {to_canonical_text(name): index for index, name in enumerate(self._names)}
        requested_names = np.array(() if label is None else label, object).ravel()
        self.is_requested = len(requested_names) > 0
        get_index = cache(self.get_index)  # there may be a name for every sample
        self.cycle = np.array([get_index(name) for name in requested_names] or [ANY_CLASS])

    def get_index(self, name: ClassName, parameter: str = "label") -> int:
        """Return the index of the class `name`, which the user gave as `parameter`."""
        if not self._names:
            raise PartitaError(
                f"`{parameter}` requires a model with classes, and this one was trained without "
                f"labels; got {name!r}."
            )
        self.require_known(name, f"`{parameter}`")
        is_conditional = self._denoiser.config.architecture.is_conditional
        if not is_conditional and not self._denoiser.prior.cluster_determines_class:
            raise PartitaError(
                f"`{parameter}` requires a model trained with conditional=true, as this one's "
                f"clusters mix classes; got {name!r}."
            )
        return self._indices[to_canonical_text(name)]

    def require_known(self, name: ClassName, subject: str) -> None:
        """Raise an error about `subject` unless `name` is one of the model's classes."""
        if to_canonical_text(name) not in self._indices:
            allowed = list(self._indices)[:_MAX_LISTED_CLASSES]
            raise PartitaError(f"{subject} must be one of {allowed}; got {name!r}.")

    def get_names(self, indices: Tensor) -> np.ndarray | None:
        """Return the names as the training data had them, or `None` if it had no labels."""
        return np.array(self._names)[indices.numpy()] if self._names else None

    def assign_requested(self, start: int, count: int) -> np.ndarray:
        """Return the class indices of `count` samples from `start`, or `ANY_CLASS` for each."""
        return self.cycle[np.arange(start, start + count) % len(self.cycle)]

    def assign_observed(self, labels: np.ndarray | None, count: int) -> np.ndarray:
        """Return the index of each label that names a class, and otherwise a requested one."""
        codes, names = pd.factorize(np.full(count, None) if labels is None else labels.ravel())
        indices = [self._indices.get(to_canonical_text(name), ANY_CLASS) for name in names]
        observed = np.array([*indices, ANY_CLASS])[codes]  # the code of a missing label is −1
        return np.where(observed == ANY_CLASS, self.assign_requested(0, count), observed)


def resolve_sample_count(
    denoiser: Denoiser,
    n: int | Mapping[ClassName, int] | None,
    top_up_to: int | None,
    label: ClassLabels,
) -> tuple[int, ClassLabels]:
    """Convert these arguments of `Model.sample` to the number of samples and their `label`."""
    if (n is None) == (top_up_to is None):
        raise PartitaError(
            f"Give either `n` or `top_up_to` (-n or --top-up-to); got {n} and {top_up_to}."
        )
    if n is None:
        assert top_up_to is not None
        class_counts = _compute_shortfalls(denoiser, top_up_to, label)
    elif not isinstance(n, Mapping | pd.Series):
        return n, label
    elif label is not None:
        raise PartitaError(f"`label` applies only to one number as `n`; got n={dict(n)}.")
    else:
        class_counts = dict(n)
    selection = ClassSelection(denoiser, None)
    for name, count in class_counts.items():
        selection.get_index(name, "n")
        if not isinstance(count, Integral) or count < 0:
            raise PartitaError(f"`n` must give {name!r} an integer of at least 0; got {count}.")
    labels = [name for name, count in class_counts.items() for _ in range(count)]
    return len(labels), labels


def _compute_shortfalls(
    denoiser: Denoiser, target_count: int, label: ClassLabels
) -> dict[ClassName, int]:
    """Return how many training samples each class lacks of `target_count`."""
    names = denoiser.config.classes
    if not names:
        raise PartitaError(
            f"`top_up_to` requires a model with classes, and this one was trained without labels; "
            f"got {target_count}."
        )
    selection = ClassSelection(denoiser, label)
    indices = [index for index, name in enumerate(names) if name != UNLABELED]
    if selection.is_requested:
        indices = selection.cycle.tolist()
    counts = denoiser.prior.get_class_counts()
    min_count = min(counts[index] for index in indices)
    if not isinstance(target_count, Integral) or target_count <= min_count:
        raise PartitaError(
            f"`top_up_to` must be an integer above {min_count}, the size of the smallest class; "
            f"got {target_count}."
        )
    return {names[index]: max(target_count - counts[index], 0) for index in indices}
