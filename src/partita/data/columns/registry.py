"""The column types. To add one, import it and insert it in `Column`."""

from typing import get_args

from partita.data.columns.category import Category
from partita.data.columns.censored import CensoredNumber
from partita.data.columns.date import Date
from partita.data.columns.duration import Duration
from partita.data.columns.identifier import Identifier
from partita.data.columns.number import Number

# The tagged union in saved models. Inference tries the types in this order.
type Column = Identifier | Date | Duration | CensoredNumber | Number | Category

COLUMN_TYPES: tuple[type[Column], ...] = get_args(Column.__value__)
