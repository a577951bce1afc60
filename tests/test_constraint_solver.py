"""Completion of partial rows within their numeric constraints."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numeric_cases import SEEDS, Fitted, create_orders, create_rides, create_stays, property_test

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_forward_observed_fills_determined_cells():
    fitted = Fitted(create_orders())
    filled, known = fitted.numeric.forward_observed(fitted.observe(total=40, shipping=10.03, qty=3))
    assert filled.tolist() == [[40, 3, 10.03, 29.97, 9.99]]
    assert known.tolist() == [[0, 3, 10.03, 0, 9.99]]
    filled, known = fitted.numeric.forward_observed(fitted.observe(subtotal=40))
    assert np.isnan(filled).sum() == 4
    assert np.isnan(known).all()


def test_fixed_end_moves_the_start_by_the_sampled_gap():
    table = Fitted(create_stays()).sample(end=pd.Timestamp("2022-06-01"))
    assert (table.end == "2022-06-01").all()
    assert set((table.end - table.start).dt.days) == set(range(1, 12))


def test_fixed_total_rescales_the_parts_and_keeps_zeros():
    fitted = Fitted(create_rides())
    table = fitted.sample(total=20.0)
    assert (table.total == 20).all()
    assert (table.tolls == 0).sum() == (fitted.matrix[:, 3] == 0).sum()
    remainders = (table.total - table.fare - table.tip - table.tolls).round(2)
    assert set(remainders[table.tip > 0.5][table.tip < 2.9]) == {0.3, 0.8, 3.3}


@given(SEEDS, st.sampled_from([create_orders, create_rides, create_stays]))
@settings(property_test, max_examples=30)
def test_inverse_completes_any_partial_row_within_range(seed, create_table):
    fitted = Fitted(create_table(seed))
    rng = np.random.default_rng(seed)
    partial = np.where(rng.random(fitted.matrix.shape) < 0.5, fitted.matrix, np.nan)
    assert fitted.numeric.find_infeasible(partial) == []
    observed, known = fitted.numeric.forward_observed(partial)
    draws = np.where(np.isnan(known), rng.permuted(fitted.transformed, axis=0), known)
    matrix = fitted.numeric.inverse(draws, observed)
    np.testing.assert_array_equal(matrix[~np.isnan(partial)], partial[~np.isnan(partial)])
    assert not np.isnan(matrix).any()
    assert fitted.count_violations(matrix) == 0
    roots = sorted(set(range(matrix.shape[1])) - fitted.numeric.transformed_columns)
    low, high = fitted.schema.number_ranges[:, roots]
    assert ((matrix[:, roots] >= low) & (matrix[:, roots] <= high)).all()


def test_total_below_the_fare_is_infeasible():
    fitted = Fitted(create_rides())
    observed = np.vstack([fitted.observe(total=10, fare=fare) for fare in (20, 8)])
    ((relation, rows),) = fitted.numeric.find_infeasible(observed)
    assert relation.describe(fitted.schema) == "total >= fare + tip + tolls"
    assert rows.tolist() == [True, False]
    assert fitted.count_violations(observed) == 0
