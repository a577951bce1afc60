"""Removal from a schema and its constraints of whatever the privacy policy forbids."""

from collections.abc import Collection

import numpy as np
import pandas as pd
from msgspec.structs import replace

from partita.data.columns.base import ColumnName, FloatArray, NumericColumn, compute_range
from partita.data.columns.category import Category
from partita.data.columns.censored import CensoredNumber
from partita.data.privacy import MIN_SUBJECT_COUNT, PrivacyPolicy
from partita.data.tables.constraints.collection import Constraints
from partita.data.tables.constraints.combinations import Combination, factorize_tuples
from partita.data.tables.constraints.domains import Domain
from partita.data.tables.constraints.numeric import NumericConstraints
from partita.data.tables.constraints.relation_factories import compute_float_error
from partita.data.tables.constraints.relations import Relation
from partita.data.tables.schema import Schema


def restrict_categories(
    schema: Schema, matrix: FloatArray, policy: PrivacyPolicy, requested_names: Collection[str]
) -> dict[ColumnName, Category | None]:
    """Return the categories that lose values, or `None` for one that identifies subjects."""
    changes: dict[ColumnName, Category | None] = {}
    for category, codes in zip(schema.categories, matrix.T[len(schema.numbers) :], strict=True):
        shared = policy.find_shared_values(codes)
        shared = shared[shared >= 0]
        if len(shared) == len(category.choices):
            continue
        is_typical = 2 * np.isin(codes, shared).sum() > (~np.isnan(codes)).sum()
        is_kept = len(shared) and (is_typical or str(category.name) in requested_names)
        choices = [category.choices[int(index)] for index in shared]
        changes[category.name] = replace(category, choices=choices) if is_kept else None
    return changes


def restrict_limits(
    schema: Schema, table: pd.DataFrame, policy: PrivacyPolicy
) -> list[CensoredNumber]:
    """Return the censored columns, with the limits that enough subjects share."""
    return [
        column.fit_limits(table.iloc[:, position], policy)
        for position, column in enumerate(schema.columns)
        if isinstance(column, CensoredNumber)
    ]


def restrict_ranges(schema: Schema, matrix: FloatArray, policy: PrivacyPolicy) -> Schema:
    """Give each numeric column the range of its generalised values."""
    ranges: dict[int, tuple[float, float]] = {}
    for composition in schema.compositions:
        parts = matrix[:, composition.columns]
        generalized = policy.generalize_parts(parts, parts > 0)
        ranges |= dict(enumerate(map(compute_range, generalized.T), composition.start))
    numbers = []
    for index, number in enumerate(schema.numbers):
        limits = ranges.get(index) or compute_range(policy.generalize_values(matrix[:, index]))
        numbers.append(_set_range(number, *limits))
    return schema.replace_columns(numbers)


def restrict_numeric_constraints(
    numeric: NumericConstraints,
    raw_schema: Schema,
    schema: Schema,
    matrix: FloatArray,
    policy: PrivacyPolicy,
) -> NumericConstraints:
    """Replace each number of `numeric` that derives from an extreme of `matrix`, (N, D).

    Those are the domains, the ranges of residuals, and the tolerances, which are proportional to
    the columns' ranges. `numeric` was detected with `raw_schema`, and `schema` is its restriction.
    """
    constraints = []
    for constraint in numeric.constraints:
        if isinstance(constraint, Relation):
            if not constraint.is_repair:
                constraint = constraint.fit_residual_range(matrix, policy)
            margin = constraint.tolerance - compute_float_error(raw_schema, constraint)
            tolerance = margin + compute_float_error(schema, constraint)
            constraint = replace(constraint, tolerance=tolerance)
        constraints.append(constraint)
    domains = [Domain.create(schema, domain.grid.column, domain.grid) for domain in numeric.domains]
    return NumericConstraints(constraints, domains)


def restrict_combinations(
    constraints: Constraints, matrix: FloatArray, policy: PrivacyPolicy
) -> Constraints:
    """Drop the values and tuples that too few subjects have. `matrix` ends with any label."""
    combinations = tuple(
        _restrict_tuples(combination, matrix, policy)
        for combination in constraints.combinations
        if has_shared_values(combination, matrix, policy)
    )
    return replace(constraints, combinations=combinations)


def has_shared_values(combination: Combination, matrix: FloatArray, policy: PrivacyPolicy) -> bool:
    """Whether enough subjects have each value that `combination` lists."""
    return all(
        np.isin(values, policy.find_shared_values(matrix[:, index])).all()
        for index, values in zip(combination.columns, combination.values, strict=True)
    )


def mask_sparse_columns(matrix: FloatArray, policy: PrivacyPolicy) -> None:
    """Empty each column of `matrix`, (N, D), in which too few subjects have a value."""
    for index in np.flatnonzero(np.isnan(matrix).any(0)):
        is_present = ~np.isnan(matrix[:, index])
        if policy.count_subjects(is_present.astype(np.int64), 2)[1] < MIN_SUBJECT_COUNT:
            matrix[:, index] = np.nan


def _set_range[T: NumericColumn](number: T, low: float, high: float) -> T:
    """Round inward to the column's precision. The code of a censored cell is off that grid."""
    scale = 10.0**number.decimals
    if low not in (number.low, *number.codes):
        low = np.ceil(round(low * scale, 6)) / scale
    if high not in (number.high, *number.codes):
        high = np.floor(round(high * scale, 6)) / scale
    return replace(number, low=float(min(low, high)), high=float(high))


def _restrict_tuples(
    combination: Combination, matrix: FloatArray, policy: PrivacyPolicy
) -> Combination:
    """A condition or a one-hot set allows tuples by rule. The others list those of the data."""
    if combination.form in ("condition", "one-hot"):
        return combination
    allowed = combination.allowed_states
    groups = factorize_tuples(np.vstack([allowed, combination.compute_tuples(matrix)]))
    counts = policy.count_subjects(groups[len(allowed) :], len(allowed))[groups[: len(allowed)]]
    is_listed = (allowed < [len(values) for values in combination.values]).all(1)
    is_rare = is_listed & (counts > 0) & (counts < MIN_SUBJECT_COUNT)
    return replace(combination, allowed=allowed[~is_rare].tolist())
