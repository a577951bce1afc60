"""Detection of sums, products, durations and inequalities."""

import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numeric_cases import (
    ROW_COUNT,
    SEEDS,
    Fitted,
    create_bookings,
    create_orders,
    create_rides,
    create_stays,
    draw_days,
    draw_money,
    property_test,
)
from partita.data.columns.number import Number
from partita.data.tables.compositions import Composition
from partita.data.tables.constraints.numeric import NumericConstraints
from partita.data.tables.schema import Schema

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@given(SEEDS)
@property_test
def test_chained_relations_are_detected_in_topological_order(seed):
    fitted = Fitted(create_orders(seed))
    assert fitted.descriptions == ["subtotal = qty * price", "total = shipping + subtotal"]
    assert fitted.numeric.transformed_columns == {0, 3}
    assert not fitted.transformed[:, [0, 3]].any()
    np.testing.assert_array_equal(fitted.numeric.inverse(fitted.transformed), fitted.matrix)
    table = fitted.sample()
    assert table.total.equals((table.price * table.qty + table.shipping).round(2))


@given(SEEDS)
@property_test
def test_sum_with_remainder_keeps_the_remainder_values(seed):
    fitted = Fitted(create_rides(seed))
    assert fitted.descriptions == ["fare % 0.5 = 0", "total >= fare + tip + tolls"]
    assert set(fitted.transformed[:, 2]) == {0.3, 0.8, 3.3}
    column = fitted.numeric.transform_schema(fitted.schema, fitted.transformed).numbers[2]
    assert column == Number("total", "float64", 2, 0.3, 3.3)
    fitted.sample()


def test_product_with_remainder_is_detected():
    orders = create_orders()
    fees = np.random.default_rng(1).choice([0, 4.95], ROW_COUNT)
    total = (orders["subtotal"] + fees).round(2)
    fitted = Fitted({"price": orders["price"], "qty": orders["qty"], "total": total})
    assert fitted.descriptions == ["total >= price * qty"]
    assert set(fitted.transformed[:, 2]) == {0, 4.95}


def test_shares_in_separate_columns_stay_nonnegative():
    shares = np.random.default_rng(0).multinomial(100, [0.48, 0.48, 0.04], ROW_COUNT)
    fitted = Fitted(dict(zip("abc", shares.T, strict=True)))
    table = fitted.sample()
    assert (table.sum(axis=1) == 100).all()
    assert (table >= 0).all(axis=None)


def test_signed_difference_is_the_target():
    rng = np.random.default_rng(0)
    revenue = draw_money(rng, 0, 100)
    cost = draw_money(rng, 0, 100)
    fitted = Fitted({"revenue": revenue, "profit": (revenue - cost).round(2), "cost": cost})
    assert fitted.descriptions == ["profit = revenue - cost"]


@pytest.mark.parametrize("convert", [np.float64, np.float32, lambda values: values.round(1)])
def test_sum_is_detected_at_any_precision(convert):
    parts = np.random.default_rng(0).gamma(2, [1, 30, 100], (ROW_COUNT, 3)).T
    table = dict(zip("abct", map(convert, [*parts, parts.sum(0)]), strict=True))
    fitted = Fitted(table)
    assert fitted.descriptions == ["t = a + b + c"]
    fitted.sample()


@given(
    SEEDS, st.sampled_from(["total", "price", "shipping", "subtotal"]), st.sampled_from([0.1, 1e3])
)
@property_test
def test_typing_errors_do_not_hide_a_relation(seed, name, factor):
    table = create_orders(seed)
    table[name][:6] = (table[name][:6] * factor).round(2)
    fitted = Fitted(table)
    assert fitted.descriptions == ["subtotal = qty * price", "total = shipping + subtotal"]
    assert not fitted.transformed[:, [0, 3]].any()


def test_swapped_dates_are_clamped():
    table = pd.DataFrame(create_stays())
    table.iloc[:6] = table.iloc[:6, ::-1].to_numpy()
    fitted = Fitted(table)
    assert fitted.descriptions == ["end >= start"]
    assert (fitted.transformed[:6, 0] == 1).all()


@pytest.mark.parametrize("create_table", [create_orders, create_rides, create_stays])
def test_missing_cells_survive_a_round_trip(create_table):
    table = pd.DataFrame(create_table())
    fitted = Fitted(table.mask(np.random.default_rng(1).random(table.shape) < 0.1))
    assert fitted.descriptions == Fitted(table).descriptions
    np.testing.assert_array_equal(np.isnan(fitted.transformed), np.isnan(fitted.matrix))
    np.testing.assert_array_equal(fitted.numeric.inverse(fitted.transformed), fitted.matrix)
    fitted.sample()


@given(SEEDS, st.sampled_from([3, 8, 20, 60, 400]))
@settings(property_test, max_examples=25)
def test_independent_columns_have_no_constraint(seed, row_count):
    rng = np.random.default_rng(seed)
    table = {}
    for index, scale in enumerate(10.0 ** rng.uniform(-1, 3, 4)):
        normal = rng.normal(rng.uniform(0, 6), 1, row_count)
        table[f"normal{index}"] = (scale * normal).round(2)
        table[f"sparse{index}"] = rng.gamma(1, scale, row_count) * (rng.random(row_count) < 0.05)
        table[f"count{index}"] = rng.poisson(rng.uniform(0.1, 8), row_count)
        table[f"time{index}"] = pd.to_datetime(
            rng.integers(0, 1e7 * (1 + scale / 10), row_count), unit="s"
        )
    assert Fitted(table).descriptions == []


def test_tail_that_crosses_another_column_is_no_inequality():
    rng = np.random.default_rng(0)
    lesser = rng.normal(0, 5, 2000)
    assert Fitted({"a": lesser + rng.normal(2.5, 1, 2000), "b": lesser}).descriptions == []


def test_date_gap_keeps_its_range():
    table = Fitted(create_stays()).sample()
    assert set((table.end - table.start).dt.days) == set(range(1, 12))


def test_dates_with_different_units_are_ordered():
    rng = np.random.default_rng(0)
    day = draw_days(rng)
    ordered = day + pd.to_timedelta(rng.integers(0, 3 * 86_400, ROW_COUNT), "s")
    shipped = ordered.normalize() + pd.to_timedelta(rng.integers(0, 4, ROW_COUNT), "D")
    fitted = Fitted({"day": day, "ordered": ordered, "shipped": shipped})
    assert sorted(fitted.descriptions) == ["ordered >= day", "shipped >= ordered"]
    assert set(fitted.transformed[:, 2]) == {0, 1, 2, 3}
    np.testing.assert_array_equal(fitted.numeric.inverse(fitted.transformed), fitted.matrix)
    fitted.sample(shipped=pd.Timestamp("2022-01-01"))


def test_duration_column_is_a_relation():
    table = create_stays()
    fitted = Fitted(table | {"nights": (table["end"] - table["start"]).days})
    assert fitted.descriptions == ["end = start + nights"]


def test_duration_between_slots_keeps_the_calendars():
    start = create_bookings()
    minutes = 15 * np.random.default_rng(1).integers(1, 5, ROW_COUNT)
    fitted = Fitted({"start": start, "end": start + pd.to_timedelta(minutes, "min"), "m": minutes})
    table = fitted.sample()
    assert ((table.end - table.start).dt.total_seconds() == 60 * table.m).all()
    assert table.m.between(15, 60).all()
    fitted.sample(m=30)


def test_inequality_with_ties_is_a_repair():
    rng = np.random.default_rng(0)
    rooms = rng.integers(1, 7, ROW_COUNT) * 1.0
    used = np.where(rng.random(ROW_COUNT) < 0.5, 0, rng.uniform(0, rooms)).round(3)
    fitted = Fitted({"rooms": rooms, "used": used})
    assert fitted.descriptions == ["rooms >= used"]
    assert fitted.numeric.transformed_columns == set()
    assert (fitted.sample(used=4.5).rooms >= 5).all()


def test_inequalities_omit_those_that_others_imply():
    rng = np.random.default_rng(0)
    low = draw_money(rng, 10, 100)
    first, last = (low + draw_money(rng, 0, 5) for _ in range(2))
    high = np.maximum(first, last) + draw_money(rng, 0, 5)
    fitted = Fitted(pd.DataFrame({"open": first, "high": high, "low": low, "close": last}).round(2))
    expected = {"high >= open", "high >= close", "open >= low", "close >= low"}
    assert {" >= ".join(text.split(" <= ")[::-1]) for text in fitted.descriptions} == expected
    fitted.sample()
    fitted.sample(high=50.0)


def test_sentinel_date_is_not_turned_into_a_gap():
    table = pd.DataFrame(create_stays()).astype("datetime64[s]")
    table.loc[:99, "end"] = pd.Timestamp("2999-12-31")
    fitted = Fitted(table)
    assert fitted.descriptions == ["end >= start"]
    assert fitted.numeric.transformed_columns == set()


def test_composition_parts_are_never_targets():
    parts = np.random.default_rng(0).multinomial(100, [0.2, 0.3, 0.5], ROW_COUNT)
    table = dict(zip("abc", parts.T, strict=True)) | {"ab": parts[:, :2].sum(1)}
    fitted = Fitted(table, compositions=[Composition(0, 3, 100.0)])
    assert fitted.descriptions == ["ab = 100 - c"]
    np.testing.assert_array_equal(fitted.numeric.inverse(fitted.transformed), fitted.matrix)


def test_ignored_relation_is_not_replaced_by_a_weaker_one():
    fitted = Fitted(create_rides(), ignored=["total >= fare + tip + tolls"])
    assert fitted.descriptions == ["fare % 0.5 = 0"]


@pytest.mark.parametrize(
    ("shape", "compositions", "max_seconds"),
    [((100_000, 100), [], 5), ((200, 10_000), [Composition(0, 10_000, None)], 0.5)],
)
def test_detection_is_fast_on_large_tables(shape, compositions, max_seconds):
    matrix = np.asfortranarray(np.random.default_rng(0).integers(0, 1000, shape), float)
    matrix[:, 7] = matrix[:, 3] + matrix[:, 90]
    columns = [Number(f"x{index}", "int64", 0, 0, 2000) for index in range(shape[1])]
    schema = Schema(columns, compositions)
    start = time.process_time()
    numeric = NumericConstraints.detect(schema, matrix, [], lambda _: False)
    assert time.process_time() - start < max_seconds
    expected = [] if compositions else ["x7 = x3 + x90"]
    assert [constraint.describe(schema) for constraint in numeric.constraints] == expected
