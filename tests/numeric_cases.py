"""Tables that have numeric constraints, and their detection, for several test modules."""

import msgspec
import numpy as np
import pandas as pd
from hypothesis import settings
from hypothesis import strategies as st

from partita.data.tables.constraints.numeric import NumericConstraints
from partita.data.tables.constraints.numeric_syntax import parse_numeric_constraint
from partita.data.tables.schema import Schema
from partita.settings import Settings

ROW_COUNT = 600
SEEDS = st.integers(0, 2**32 - 1)
property_test = settings(max_examples=15, deadline=None, derandomize=True, database=None)


class Fitted:
    """The constraints of `table`, after a round trip through JSON."""

    def __init__(self, table, declared=(), ignored=(), compositions=()):
        schema, self.matrix = Schema.infer(pd.DataFrame(table), Settings())
        self.schema = schema = Schema(schema.columns, list(compositions))
        parsed = [parse_numeric_constraint(text, schema, self.matrix) for text in declared]
        detected = NumericConstraints.detect(
            schema, self.matrix, parsed, lambda constraint: constraint.describe(schema) in ignored
        )
        self.numeric = msgspec.json.decode(msgspec.json.encode(detected), type=NumericConstraints)
        self.descriptions = [c.describe(schema) for c in self.numeric.constraints]
        self.transformed = self.numeric.forward(self.matrix)

    def sample(self, **fixed):
        """Decode independent draws from the transformed columns, as the worst model would give."""
        draws = np.random.default_rng(0).permuted(self.transformed, axis=0)
        observed = None
        if fixed:
            observed, known = self.numeric.forward_observed(self.observe(len(draws), **fixed))
            draws = np.where(np.isnan(known), draws, known)
        matrix = self.numeric.inverse(draws, observed)
        table = self.schema.format_table(matrix)
        assert self.count_violations(self.schema.parse_table(table)) == 0
        return table

    def observe(self, row_count=1, **cells):
        return self.schema.parse_table(pd.DataFrame(cells, index=range(row_count)))

    def count_violations(self, matrix):
        return sum(int(c.find_violations(matrix).sum()) for c in self.numeric.constraints)


def draw_money(rng, low, high):
    return rng.uniform(low, high, ROW_COUNT).round(2)


def draw_days(rng, day_count=1000):
    return pd.Timestamp("2021-01-04") + pd.to_timedelta(rng.integers(0, day_count, ROW_COUNT), "D")


def create_orders(seed=0):
    rng = np.random.default_rng(seed)
    price = draw_money(rng, 1, 80)
    qty = rng.integers(1, 10, ROW_COUNT)
    shipping = draw_money(rng, 0, 30)
    subtotal = (price * qty).round(2)
    total = (subtotal + shipping).round(2)
    return {"total": total, "qty": qty, "shipping": shipping, "subtotal": subtotal, "price": price}


def create_rides(seed=0):
    rng = np.random.default_rng(seed)
    fare = rng.integers(6, 100, ROW_COUNT) / 2
    tip = draw_money(rng, 0, 3) * (rng.random(ROW_COUNT) < 0.7)
    tolls = rng.choice([0, 1.76, 2.64], ROW_COUNT, p=[0.9, 0.05, 0.05])
    total = (fare + tip + tolls + rng.choice([0.3, 0.8, 3.3], ROW_COUNT)).round(2)
    return {"fare": fare, "tip": tip, "total": total, "tolls": tolls}


def create_stays(seed=0):
    rng = np.random.default_rng(seed)
    start = draw_days(rng)
    return {"end": start + pd.to_timedelta(rng.integers(1, 12, ROW_COUNT), "D"), "start": start}


def create_bookings(time_zone=None):
    rng = np.random.default_rng(0)
    days = pd.DatetimeIndex(rng.choice(pd.bdate_range("2022-01-03", "2023-12-29"), ROW_COUNT))
    times = pd.to_timedelta(9 * 60 + 15 * rng.integers(0, 32, ROW_COUNT), "min")
    return (days + times).tz_localize(time_zone)
