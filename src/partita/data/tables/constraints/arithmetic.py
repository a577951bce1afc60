"""The relations whose right side is a sum or a product."""

import numpy as np

from partita.data.columns.base import FloatArray
from partita.data.columns.date import Date
from partita.data.tables.constraints.base import BoolArray
from partita.data.tables.constraints.domains import Domains
from partita.data.tables.constraints.grids import format_name, format_number
from partita.data.tables.constraints.relations import Interval, Relation
from partita.data.tables.schema import Schema

# A factor of a fixed product is searched for within this many grid points of its sampled value.
_FACTOR_SEARCH_RADIUS = 500
# A term that reaches the end of its range leaves a difference for the next pass over a sum.
_RESCALING_PASS_COUNT = 3


class Sum(Relation, frozen=True, kw_only=True, tag="sum"):
    """`f = Σ coefficients × inputs + constant`. With one input it orders two numbers or dates."""

    coefficients: list[float]
    constant: float

    def evaluate_inputs(self, inputs: FloatArray) -> FloatArray:
        return (inputs * self.coefficients).sum(1) + self.constant

    def bound_output(self, inputs: list[Interval]) -> Interval:
        terms = map(_scale_interval, inputs, self.coefficients, strict=True)
        return sum(terms, np.full((2, 1), self.constant))

    def bound_input(self, position: int, inputs: list[Interval], output: Interval) -> Interval:
        others = [*inputs[:position], np.zeros((2, 1)), *inputs[position + 1 :]]
        term = output - self.bound_output(others)[::-1]
        return _scale_interval(term, 1 / self.coefficients[position])

    def adjust_inputs(
        self, inputs: FloatArray, is_free: BoolArray, output: FloatArray, domains: Domains
    ) -> FloatArray:
        """Divide the difference among the free terms by their size, so that zeros stay zeros."""
        inputs = inputs.copy()
        positions = _sort_positions(self.inputs, domains)
        rounding_error = domains[self.inputs[positions[0]]].step
        for pass_index in range(_RESCALING_PASS_COUNT):
            is_pending = is_free.copy()
            for position in positions:
                differences = output - self.evaluate_inputs(inputs)
                sizes = np.abs(inputs * self.coefficients) * is_pending
                totals = sizes.sum(1)
                # A zero moves only in the last pass, and not to absorb a rounding error.
                shares = np.zeros(len(inputs))
                if pass_index == _RESCALING_PASS_COUNT - 1:
                    shares[np.abs(differences) > rounding_error] = 1
                np.divide(sizes[:, position], totals, shares, where=totals > 0)
                values = inputs[:, position] + shares * differences / self.coefficients[position]
                values = domains[self.inputs[position]].snap_values(values)
                np.copyto(inputs[:, position], values, where=is_pending[:, position])
                is_pending[:, position] = False
        return inputs

    def _format_expression(self, schema: Schema) -> str:
        names = [format_name(schema, column) for column in self.inputs]
        if len(get_date_units(schema, self.column_indices)) > 1:
            return names[0]  # the coefficient and the constant only convert the unit
        terms = [
            (weight, name if abs(weight) == 1 else f"{format_number(abs(weight))} * {name}")
            for weight, name in zip(self.coefficients, names, strict=True)
        ]
        if self.constant or not terms:
            terms.append((self.constant, format_number(abs(self.constant))))
        terms.sort(key=lambda term: term[0] < 0)
        text = " ".join(f"{'-' if weight < 0 else '+'} {term}" for weight, term in terms)
        return text.removeprefix("+ ")


class Product(Relation, frozen=True, tag="product"):
    """`f` is the product of two inputs."""

    def evaluate_inputs(self, inputs: FloatArray) -> FloatArray:
        return inputs[:, 0] * inputs[:, 1]

    def bound_output(self, inputs: list[Interval]) -> Interval:
        return _multiply_intervals(*inputs)

    def bound_input(self, position: int, inputs: list[Interval], output: Interval) -> Interval:
        divisor = inputs[1 - position]
        excludes_zero = (divisor[0] > 0) | (divisor[1] < 0)
        return np.where(excludes_zero, _multiply_intervals(output, 1 / divisor), np.nan)

    def adjust_inputs(
        self, inputs: FloatArray, is_free: BoolArray, output: FloatArray, domains: Domains
    ) -> FloatArray:
        """Choose the nearest coarse factor for which the fine factor's domain has a solution."""
        coarse, fine = _sort_positions(self.inputs, domains)
        coarse_domain = domains[self.inputs[coarse]]
        fine_domain = domains[self.inputs[fine]]
        output = output[:, None]
        start = inputs[:, [coarse]]
        is_fine_free = is_free[:, [fine]]
        with np.errstate(invalid="ignore", divide="ignore"):
            quotients = output / inputs[:, [fine]]
            start = np.where(is_fine_free | ~np.isfinite(quotients), start, quotients)
            width = (coarse_domain.high - coarse_domain.low) / coarse_domain.step
            radius = int(min(_FACTOR_SEARCH_RADIUS, width))
            offsets = np.array(sorted(range(-radius, radius + 1), key=abs)) * coarse_domain.step
            factors = coarse_domain.snap_values(start + offsets)
            factors = np.where(is_free[:, [coarse]], factors, inputs[:, [coarse]])
            cofactors = fine_domain.snap_values(output / factors)
            cofactors = np.where(is_fine_free & (factors != 0), cofactors, inputs[:, [fine]])
        errors = np.maximum(np.abs(factors * cofactors - output), self.tolerance)
        best = np.arange(len(inputs)), errors.argmin(1)
        adjusted = np.empty_like(inputs)
        adjusted[:, coarse] = factors[best]
        adjusted[:, fine] = cofactors[best]
        return adjusted

    def _format_expression(self, schema: Schema) -> str:
        return " * ".join(format_name(schema, column) for column in self.inputs)


def get_date_units(schema: Schema, columns: tuple[int, ...]) -> set[str]:
    """Return the units of the dates among `columns`."""
    numbers = (schema.numbers[column] for column in columns)
    return {number.unit for number in numbers if isinstance(number, Date)}


def _sort_positions(inputs: list[int], domains: Domains) -> list[int]:
    return sorted(range(len(inputs)), key=lambda index: domains[inputs[index]].assignment_key)


def _scale_interval(interval: Interval, factor: float) -> Interval:
    return factor * (interval if factor > 0 else interval[::-1])


def _multiply_intervals(left: Interval, right: Interval) -> Interval:
    corners = (left[:, None] * right).reshape(4, -1)
    return np.stack([np.fmin.reduce(corners), np.fmax.reduce(corners)])
