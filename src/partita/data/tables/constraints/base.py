"""What every constraint provides."""

from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray

from partita.data.columns.base import FloatArray
from partita.data.tables.schema import Schema
from partita.settings import Record

type BoolArray = NDArray[np.bool_]


class BaseConstraint(Record, frozen=True):
    """A relation between columns of a schema's matrix.

    With a label, the matrix of a constraint has one more column at its end: the class index.
    """

    @property
    @abstractmethod
    def column_indices(self) -> tuple[int, ...]:
        """The columns that it involves."""

    @abstractmethod
    def describe(self, schema: Schema) -> str:
        """Return one line for the user, in the syntax of `--constraint` where there is one."""

    @abstractmethod
    def find_violations(self, matrix: FloatArray) -> BoolArray:
        """Return the mask, (N,), of the rows of `matrix`, (N, D), that violate it."""
