"""Parses the text of a declared relation or grid. The text is never evaluated."""

import ast
import math
import re

import numpy as np

from partita.data.columns.base import FloatArray
from partita.data.columns.date import Date
from partita.data.columns.number import count_decimals
from partita.data.tables.constraints.arithmetic import Product, Sum, get_date_units
from partita.data.tables.constraints.evidence import compute_max_error_count, is_satisfied
from partita.data.tables.constraints.grids import SECONDS_PER_UNIT, Grid
from partita.data.tables.constraints.relation_factories import (
    MIRRORED_OPERATORS,
    create_order,
    create_product,
    create_sum,
)
from partita.data.tables.constraints.relations import Operator
from partita.data.tables.schema import Schema
from partita.errors import PartitaError, prefix_errors

# The coefficient of each product of columns. The constant term has the key ().
type _Polynomial = dict[tuple[int, ...], float]

_QUOTED_NAME_PATTERN = re.compile(r"`([^`]*)`")
_DURATION_PATTERN = re.compile(rf"(?<![\w.])([\d.]+)({'|'.join(SECONDS_PER_UNIT)})\b")
_OPERATORS: dict[type[ast.cmpop], Operator] = {
    ast.Eq: "=",
    ast.GtE: ">=",
    ast.Gt: ">",
    ast.LtE: "<=",
    ast.Lt: "<",
}
_SYNTAX_MESSAGE = (
    "Expected one comparison (=, >=, >, <= or <) of sums, such as `total >= fare + tip`; of a "
    "column with a product, such as `total = price * qty`; or a grid, such as `salary % 500 = 0`. "
    "Put a column name that is not an identifier in backticks."
)


def parse_numeric_constraint(
    text: str, schema: Schema, matrix: FloatArray
) -> Sum | Product | Grid | None:
    """Parse `text`, and check it against the schema's `matrix`, (N, D).

    Returns:
        The constraint, or None if `text` has the syntax of a combination.

    Raises:
        PartitaError: If `text` is invalid, or more rows violate it than typing errors explain.
    """
    unquoted = _QUOTED_NAME_PATTERN.sub("", text).strip()
    if "->" in unquoted or unquoted.startswith("onehot("):
        return None
    with prefix_errors(f"`constraint` {text!r}"):
        try:
            constraint = _Parser(schema, matrix).parse_comparison(text)
        except SyntaxError, RecursionError, OverflowError, ZeroDivisionError, MemoryError:
            raise PartitaError(_SYNTAX_MESSAGE) from None
        _validate_constraint(constraint, schema, matrix)
    return constraint


class _Parser:
    def __init__(self, schema: Schema, matrix: FloatArray) -> None:
        self._schema = schema
        self._matrix = matrix

    def parse_comparison(self, text: str) -> Sum | Product | Grid:
        # A quoted name becomes a string literal.
        pieces = _QUOTED_NAME_PATTERN.split(text.strip())
        pieces[1::2] = map(repr, pieces[1::2])
        pieces[::2] = [re.sub(r"(?<![<>=!])=(?!=)", "==", piece) for piece in pieces[::2]]
        if "%" in "".join(pieces[::2]):
            pieces[::2] = [_DURATION_PATTERN.sub(_expand_duration, piece) for piece in pieces[::2]]
        match ast.parse("".join(pieces).replace("≥", ">=").replace("≤", "<="), mode="eval").body:
            case ast.Compare(ast.BinOp(name, ast.Mod(), step), [ast.Eq()], [offset]):
                return self._create_grid(name, self._parse_number(step), self._parse_number(offset))
            case ast.Compare(left, [operator], [right]) if type(operator) in _OPERATORS:
                sides = self._parse_polynomial(left), self._parse_polynomial(right)
                return self._create_relation(*sides, _OPERATORS[type(operator)])
        raise SyntaxError

    def _create_grid(self, name: ast.expr, step: float, offset: float) -> Grid:
        column = self._parse_column(name)
        number = self._schema.numbers[column]
        if isinstance(number, Date):
            raise PartitaError(f"% requires a column of numbers; {number.name!r} has dates.")
        if not 0 <= offset < step:
            raise PartitaError(f"The remainder must be in [0, {step:g}); got {offset:g}.")
        if count_decimals(np.array([[step], [offset]]))[0] > number.decimals:
            raise PartitaError(
                f"The step and the remainder must have at most {number.decimals} decimal places, "
                f"as {number.name!r} has; got {step:g} and {offset:g}."
            )
        return Grid(column, step, offset, number.decimals)

    def _create_relation(
        self, left: _Polynomial, right: _Polynomial, operator: Operator
    ) -> Sum | Product:
        """The target is a column that is alone on its side: the greater one if both are."""
        terms = {key: weight for key, weight in _add_scaled(right, left, -1).items() if weight}
        constant = terms.pop((), 0.0)
        sides = [right, left] if operator.startswith("<") else [left, right]
        keys = [key for side in sorted(sides, key=len) for key in side]
        key = next((key for key in keys if len(key) == 1 and key in terms), None)
        if key is None or not all(map(math.isfinite, [constant, *terms.values()])):
            raise SyntaxError
        (target,) = key
        scale = -terms.pop(key)
        operator = operator if scale > 0 else MIRRORED_OPERATORS[operator]
        constant /= scale
        if any(len(key) > 1 for key in terms):
            factors = next(iter(terms))
            if constant or terms != {factors: scale} or len(factors) != 2 or target in factors:
                raise SyntaxError
            if factors[0] == factors[1] or get_date_units(self._schema, (target, *factors)):
                raise PartitaError("A product requires three different columns of numbers.")
            return create_product(self._schema, target, operator, list(factors))
        weights = {key[0]: weight / scale for key, weight in terms.items()}
        if len(get_date_units(self._schema, (target, *weights))) > 1:
            if constant or list(weights.values()) != [1] or not operator.startswith(">"):
                raise PartitaError("A date and a timestamp can only be ordered, as in `a >= b`.")
            return create_order(
                self._schema, target, next(iter(weights)), is_strict=operator == ">"
            )
        relation = create_sum(self._schema, target, operator, weights, constant)
        if is_satisfied(relation, self._matrix):
            return relation
        return create_sum(self._schema, target, operator, weights, constant, has_rounded_terms=True)

    def _parse_polynomial(self, node: ast.expr) -> _Polynomial:
        match node:
            case ast.Constant(int() | float() as value):
                return {(): float(value)}
            case ast.UnaryOp(ast.USub(), operand):
                return _add_scaled({}, self._parse_polynomial(operand), -1)
            case ast.BinOp(left, ast.Add() | ast.Sub() as operator, right):
                sign = 1 if isinstance(operator, ast.Add) else -1
                return _add_scaled(
                    self._parse_polynomial(left), self._parse_polynomial(right), sign
                )
            case ast.BinOp(left, ast.Div(), right):
                return _add_scaled({}, self._parse_polynomial(left), 1 / self._parse_number(right))
            case ast.BinOp(left, ast.Mult(), right):
                factors = self._parse_polynomial(left), self._parse_polynomial(right)
                single, other = sorted(factors, key=len)
                if len(single) > 1:
                    raise SyntaxError
                ((columns, scale),) = single.items()
                return {tuple(sorted(key + columns)): scale * other[key] for key in other}
        return {(self._parse_column(node),): 1.0}

    def _parse_number(self, node: ast.expr) -> float:
        polynomial = self._parse_polynomial(node)
        if list(polynomial) != [()] or not math.isfinite(polynomial[()]):
            raise SyntaxError
        return polynomial[()]

    def _parse_column(self, node: ast.expr) -> int:
        match node:
            case ast.Name(name) | ast.Constant(str() as name):
                column = self._schema.get_column_index(name)
                if column >= len(self._schema.numbers):
                    raise PartitaError(f"{name!r} is a category; expected a number or a date.")
                return column
        raise SyntaxError


def _expand_duration(match: re.Match[str]) -> str:
    return f"({match[1]} * {SECONDS_PER_UNIT[match[2]]})"


def _add_scaled(left: _Polynomial, right: _Polynomial, scale: float) -> _Polynomial:
    """Return `left + scale × right`."""
    return left | {key: left.get(key, 0) + scale * weight for key, weight in right.items()}


def _validate_constraint(
    constraint: Sum | Product | Grid, schema: Schema, matrix: FloatArray
) -> None:
    columns = list(constraint.column_indices)
    row_count = int((~np.isnan(matrix[:, columns])).all(1).sum())
    rows = np.flatnonzero(constraint.find_violations(matrix))
    if len(rows) > compute_max_error_count(row_count):
        raise PartitaError(
            f"{len(rows) / row_count:.1%} of the rows violate it ({len(rows):,} of {row_count:,}); "
            f"about 1% may. The first is row {rows[0] + 1}."
        )
    if schema.part_indices.issuperset(columns):
        raise PartitaError(
            "Every column in it is a part of a composition, which a constraint cannot move. "
            "Remove the constraint, or exclude a column from `parts`."
        )
