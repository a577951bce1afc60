"""Constructors of relations, which derive tolerances and unit conversions from the schema."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from partita.data.columns.base import SECONDS_PER_DAY
from partita.data.tables.constraints.arithmetic import Product, Sum, get_date_units
from partita.data.tables.constraints.grids import FLOAT_ERROR, create_precision_grid
from partita.data.tables.constraints.relations import Operator
from partita.data.tables.schema import Schema

MIRRORED_OPERATORS: dict[Operator, Operator] = {
    "=": "=",
    ">=": "<=",
    ">": "<",
    "<=": ">=",
    "<": ">",
}

# The relative error of a few float32 operations.
_FLOAT32_ERROR = 2e-7
# A strict inequality holds by at least this fraction of the finest step involved.
_STRICT_MARGIN = 0.25


def create_sum(
    schema: Schema,
    target: int,
    operator: Operator,
    terms: Mapping[int, float],
    constant: float = 0.0,
    has_rounded_terms: bool = False,
) -> Sum:
    """Return the repair `target <operator> Σ terms + constant`.

    Args:
        schema: The table's schema.
        target: The index of the column on the left.
        operator: The comparison.
        terms: The coefficient of each input column.
        constant: The constant term.
        has_rounded_terms: Whether an equation allows for fractional inputs that were rounded
            after the target was computed.
    """
    weights = {target: 1.0} | {column: abs(weight) for column, weight in terms.items()}
    steps = {column: weight * _get_step(schema, column) for column, weight in weights.items()}
    tolerance = 0.0
    if operator in ("<", ">"):
        tolerance = _STRICT_MARGIN * min(steps.values())
    elif operator == "=":
        tolerance = steps[target] / 2
        if has_rounded_terms:
            tolerance += sum(steps[c] / 2 for c in terms if schema.numbers[c].decimals)
    grid = create_precision_grid(target, schema.numbers[target].decimals)
    inputs = sorted(terms)
    relation = Sum(
        coefficients=[float(terms[column]) for column in inputs],
        constant=constant + 0.0,
        target=target,
        inputs=inputs,
        operator=operator,
        grid=grid,
        tolerance=tolerance,
    )
    return replace(relation, tolerance=tolerance + compute_float_error(schema, relation))


def create_product(schema: Schema, target: int, operator: Operator, inputs: list[int]) -> Product:
    """Return the repair `target <operator> inputs[0] × inputs[1]`, to the target's rounding."""
    step = _get_step(schema, target)
    if operator in ("<", ">"):
        product_step = _get_step(schema, inputs[0]) * _get_step(schema, inputs[1])
        tolerance = _STRICT_MARGIN * min(step, product_step)
    else:
        tolerance = step / 2
    grid = create_precision_grid(target, schema.numbers[target].decimals)
    relation = Product(
        target=target, inputs=sorted(inputs), operator=operator, grid=grid, tolerance=tolerance
    )
    return replace(relation, tolerance=tolerance + compute_float_error(schema, relation))


def create_order(schema: Schema, greater: int, lesser: int, is_strict: bool = False) -> Sum:
    """Return `greater >= lesser`. A date with no time is equal to every time on that day."""
    operator: Operator = ">" if is_strict else ">="
    if len(get_date_units(schema, (greater, lesser))) < 2:
        return create_sum(schema, greater, operator, {lesser: 1})
    if get_date_units(schema, (greater,)) == {"s"}:
        return create_sum(schema, greater, operator, {lesser: SECONDS_PER_DAY})
    constant = 0 if is_strict else 1 / SECONDS_PER_DAY - 1
    return create_sum(schema, greater, operator, {lesser: 1 / SECONDS_PER_DAY}, constant)


def get_terms(relation: Sum) -> dict[int, float]:
    """Return the coefficient of each column in `f − target`."""
    return dict(zip(relation.column_indices, [-1.0, *relation.coefficients], strict=True))


def solve_for_column(schema: Schema, relation: Sum, column: int) -> Sum:
    """Return the equivalent of `relation` whose target is `column`, whose coefficient is ±1."""
    if column == relation.target:
        return relation
    terms = get_terms(relation)
    sign = -terms.pop(column)
    operator = relation.operator if sign > 0 else MIRRORED_OPERATORS[relation.operator]
    terms = {other: sign * weight for other, weight in terms.items()}
    solved = create_sum(schema, column, operator, terms, sign * relation.constant)
    return replace(solved, tolerance=relation.tolerance)


def compute_float_error(schema: Schema, relation: Sum | Product) -> float:
    """Return the part of the `tolerance` of `relation` that grows with the ranges in `schema`."""
    numbers = [schema.numbers[column] for column in relation.column_indices]
    has_float32 = any(number.dtype.lower() == "float32" for number in numbers)
    relative_error = _FLOAT32_ERROR if has_float32 and relation.is_exact else FLOAT_ERROR
    terms = get_terms(relation) if isinstance(relation, Sum) else {relation.target: 1.0}
    magnitudes = (abs(weight) * _get_magnitude(schema, c) for c, weight in terms.items())
    return relative_error * math.fsum(magnitudes)


def _get_step(schema: Schema, column: int) -> float:
    return 10.0 ** -schema.numbers[column].decimals


def _get_magnitude(schema: Schema, column: int) -> float:
    return max(abs(schema.numbers[column].low), abs(schema.numbers[column].high))
