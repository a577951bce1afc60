"""Parsing of declared numeric constraints."""

import numpy as np
import pytest

from numeric_cases import Fitted, create_orders, create_stays
from partita.data.tables.constraints.numeric_syntax import parse_numeric_constraint
from partita.data.tables.schema import Schema
from partita.errors import PartitaError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("subtotal = price * qty", "subtotal = qty * price"),
        ("total - shipping == `subtotal`", "subtotal = total - shipping"),
        ("shipping + price <= total", "total >= shipping + price"),
        ("shipping < total", "total > shipping"),
        ("total >= 0.5 * (price + 1)", "total >= 0.5 * price + 0.5"),
        ("qty <= 9", "qty <= 9"),
        ("price % 0.01 = 0", "price % 0.01 = 0"),
    ],
)
def test_declared_constraint_holds_and_its_description_parses(text, expected):
    fitted = Fitted(create_orders(), declared=[text])
    constraint = parse_numeric_constraint(text, fitted.schema, fitted.matrix)
    assert constraint.describe(fitted.schema) == expected
    assert parse_numeric_constraint(expected, fitted.schema, fitted.matrix) == constraint
    table = fitted.sample()
    assert not constraint.find_violations(fitted.schema.parse_table(table)).any()
    assert table.total.equals((table.price * table.qty + table.shipping).round(2))


def test_names_that_are_not_identifiers_are_in_backticks():
    stays = create_stays()
    text = "`a->b = c` > `from`"
    assert Fitted({"a->b = c": stays["end"], "from": stays["start"]}, [text]).descriptions == [text]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("total = price", r"'total = price': 100.0% of the rows .* The first is row 1\."),
        ("totl >= price", "no column 'totl'"),
        ("qty % 0 = 0", r"remainder must be in \[0, 0\)"),
        ("qty % 0.5 = 0", "at most 0 decimal places"),
        *[
            (text, "Expected one comparison")
            for text in ("", "qty", "1 = 1", "qty != 1", "abs(qty) = 1", "total = price / qty")
        ],
    ],
)
def test_invalid_declaration_is_an_error(text, message):
    with pytest.raises(PartitaError, match=message):
        Fitted(create_orders(), declared=[text])


@pytest.mark.parametrize("text", ["town -> region", "onehot(a, b)"])
def test_combination_syntax_is_not_parsed(text):
    assert parse_numeric_constraint(text, Schema([], []), np.empty((0, 0))) is None
