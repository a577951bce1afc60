import re

import msgspec
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from partita.data.columns.category import Category
from partita.data.columns.number import Number
from partita.data.tables.constraints.combination_detection import detect_combinations
from partita.data.tables.constraints.combination_parsing import parse_combination
from partita.data.tables.constraints.combinations import Combination
from partita.data.tables.schema import Schema
from partita.errors import PartitaError
from partita.settings import Settings

SEEDS = st.integers(0, 2**32 - 1)
ERROR_RATES = pytest.mark.parametrize("error_rate", [0, 0.01])


def infer_schema(columns):
    return Schema.infer(pd.DataFrame(columns), Settings())


def describe_detected(columns):
    schema, matrix = infer_schema(columns)
    return [rule.describe(schema) for rule in detect_combinations(schema, matrix, set())]


def detect_single(columns):
    schema, matrix = infer_schema(columns)
    (combination,) = detect_combinations(schema, matrix, set())
    return schema, matrix, combination


def find_violations(schema, combination, **columns):
    return combination.find_violations(schema.parse_table(pd.DataFrame(columns))).tolist()


def name_codes(prefix, codes):
    return np.array([f"{prefix}{code}" for code in codes], object)


def add_errors(cells, error_rate, random):
    """Give `error_rate` of the cells the value of another cell."""
    cells = cells.copy()
    rows = random.choice(len(cells), round(error_rate * len(cells)), replace=False)
    cells[rows] = random.choice(cells, len(rows))
    return cells


def make_towns(row_count=2000, error_rate=0, seed=0):
    random = np.random.default_rng(seed)
    towns = random.integers(0, 24, row_count)
    return {
        "region": add_errors(name_codes("r", towns % 4), error_rate, random),
        "size": random.normal(size=row_count),
        "town": name_codes("t", towns),
    }


def make_one_hot(shares, error_rate=0, seed=0, row_count=3000):
    """Return flags, (N, K), with one cell inverted in `error_rate` of the rows."""
    random = np.random.default_rng(seed)
    flags = random.multinomial(1, [*shares, max(1 - sum(shares), 0)], row_count)[:, :-1]
    rows = np.arange(round(error_rate * row_count))
    flags[rows, random.integers(0, len(shares), len(rows))] ^= 1
    return flags


def test_compute_states_separates_listed_other_and_missing():
    combination = Combination([0, 1], [[0.0, 2.5], []], [[0, 0]])
    values = np.array([2.5, -0.0, 7, -1, np.nan])
    assert combination.compute_states(0, values).tolist() == [1, 0, 2, 2, 3]
    assert combination.compute_states(1, values).tolist() == [0, 0, 0, 0, 1]


@given(SEEDS)
def test_violations_match_enumeration(seed):
    random = np.random.default_rng(seed)
    allowed = random.integers(0, 4, (random.integers(1, 20), 3)).tolist()
    combination = Combination([0, 1, 2], [[0.0, 1.0]] * 3, allowed)
    states = random.integers(0, 4, (50, 3))
    matrix = np.where(states == 3, np.nan, states)
    assert combination.find_violations(matrix).tolist() == [
        row not in allowed for row in states.tolist()
    ]


def test_combination_round_trips_through_json():
    _, matrix, combination = detect_single(make_towns())
    assert not combination.find_violations(matrix).any()
    assert msgspec.json.decode(msgspec.json.encode(combination), type=Combination) == combination


@ERROR_RATES
@given(seed=SEEDS)
def test_dependency_allows_only_the_correct_pairs(error_rate, seed):
    schema, _, combination = detect_single(make_towns(error_rate=error_rate, seed=seed))
    assert combination.describe(schema) == "town -> region"
    towns, regions = np.divmod(np.arange(96), 4)
    violations = find_violations(
        schema, combination, town=name_codes("t", towns), region=name_codes("r", regions)
    )
    assert violations == (towns % 4 != regions).tolist()


def test_dependency_accepts_unseen_key_and_rejects_unseen_dependent():
    schema, _, combination = detect_single(make_towns())
    violations = find_violations(schema, combination, town=["new", "t0"], region=["r1", "new"])
    assert violations == [False, True]


def test_dependency_includes_jointly_missing_cells():
    towns = make_towns()
    towns["town"][:40] = towns["region"][:40] = None
    schema, _, combination = detect_single(towns)
    assert combination.describe(schema) == "town -> region"
    violations = find_violations(
        schema, combination, town=[None, None, "t0"], region=[None, "r0", None]
    )
    assert violations == [False, True, True]


def test_dependency_accepts_randomly_missing_cells():
    towns = make_towns()
    towns["town"][:200] = towns["region"][180:380] = None
    schema, matrix, combination = detect_single(towns)
    assert combination.describe(schema) == "town -> region"
    assert not combination.find_violations(matrix).any()


@given(SEEDS)
def test_rare_categories_leave_every_value_a_sampled_partner(seed):
    towns = np.random.default_rng(seed).integers(1, 30, 600)
    # The towns of region r5 are rare, and town t0 has only rare regions.
    towns[:8] = np.arange(100, 108)
    regions = np.where(towns >= 100, 5, towns % 5)
    towns[8:13], regions[8:13] = 0, np.arange(10, 15)
    _, _, combination = detect_single(
        {"town": name_codes("t", towns), "region": name_codes("r", regions)}
    )
    value_counts = [len(values) for values in combination.values]
    sampled = combination.allowed_states[(combination.allowed_states != value_counts).all(1)]
    for states, value_count in zip(sampled.T, value_counts, strict=True):
        assert set(states) >= set(range(value_count))


def test_dependency_with_thousands_of_codes_is_found_among_many_columns():
    random = np.random.default_rng(0)
    codes = random.integers(0, 3000, 30_000)
    columns = {f"x{index}": random.integers(-3, 4, len(codes)) for index in range(30)}
    columns |= {"zip": 10_000 + 7 * codes, "state": name_codes("s", codes % 50)}
    assert describe_detected(columns) == ["zip -> state"]


def test_implied_dependencies_are_dropped():
    towns = np.random.default_rng(0).integers(0, 60, 3000)
    columns = {
        "state": name_codes("s", towns // 20),
        "town": name_codes("t", towns),
        "county": name_codes("c", towns // 5),
        "code": 100 + towns // 20,
    }
    assert describe_detected(columns) == ["code <-> state", "county -> code", "town -> county"]


@ERROR_RATES
@pytest.mark.parametrize("seed", range(5))
def test_many_to_many_relation_allows_only_its_pairs(error_rate, seed):
    random = np.random.default_rng(seed)
    brands = random.integers(0, 12, 3000)
    sizes = add_errors((brands + random.integers(0, 3, 3000)) % 10, error_rate, random)
    schema, _, combination = detect_single(
        {"brand": name_codes("b", brands), "size": name_codes("s", sizes)}
    )
    assert combination.describe(schema) == "brand and size exclude 84 pairs of values"
    brands, sizes = np.divmod(np.arange(120), 10)
    violations = find_violations(
        schema, combination, brand=name_codes("b", brands), size=name_codes("s", sizes)
    )
    assert violations == ((sizes - brands) % 10 > 2).tolist()


@ERROR_RATES
def test_conditionally_missing_cells_are_detected(error_rate):
    random = np.random.default_rng(0)
    is_returned = random.random(1000) < 0.2
    reasons = np.where(is_returned, random.choice(["late", "broken", "wrong"], 1000), None)
    columns = {
        "reason": add_errors(reasons, error_rate, random),
        "returned": np.where(is_returned, "yes", "no"),
    }
    assert describe_detected(columns) == [
        "reason is missing where returned = no; reason is present where returned = yes"
    ]


@ERROR_RATES
def test_constant_in_class_is_detected(error_rate):
    random = np.random.default_rng(0)
    groups = random.choice(["case", "control", "unknown"], 2000)
    doses = np.where(groups == "case", 5, random.integers(0, 10, 2000))
    columns = {"dose": add_errors(doses, error_rate, random), "group": groups}
    assert describe_detected(columns) == ["dose = 5 where group = case"]


@ERROR_RATES
def test_zero_count_implies_zero_duration(error_rate):
    random = np.random.default_rng(0)
    counts = random.poisson(1, 3000)
    durations = random.gamma(counts) * (random.random(3000) < 0.9)
    columns = {"count": counts, "duration": add_errors(durations.round(4), error_rate, random)}
    assert describe_detected(columns) == ["duration = 0.0 where count = 0"]


def test_exclusive_nonzero_columns_list_only_zero():
    random = np.random.default_rng(0)
    amounts = make_one_hot([0.08, 0.05], row_count=20_000) * random.integers(1, 80, (20_000, 2))
    schema, _, combination = detect_single({"gain": amounts[:, 0], "loss": -amounts[:, 1]})
    assert combination.values == [[0], [0]]
    violations = find_violations(schema, combination, gain=[0, 9, 0, 9], loss=[0, 0, -9, -9])
    assert violations == [False, False, False, True]


def test_presence_only_column_has_no_values():
    towns = make_towns()
    towns["town"][towns["region"] == "r0"] = None
    schema, matrix = infer_schema(towns)
    (combination,) = detect_combinations(schema, matrix, {schema.get_column_index("town")})
    assert combination.values[1] == []
    assert combination.describe(schema) == (
        "town is missing where region = r0; town is present where region in (r1, r2, r3)"
    )


@ERROR_RATES
@pytest.mark.parametrize("levels", [(0, 1), (False, True), ("no", "yes"), ("inactive", "active")])
@pytest.mark.parametrize("has_dropped_level", [False, True])
def test_interleaved_one_hot_sets_are_detected(error_rate, levels, has_dropped_level):
    first = make_one_hot([0.6, 0.2, 0.1, 0.07, 0.03], error_rate)[:, has_dropped_level:]
    second = make_one_hot([0.3, 0.3, 0.3, 0.1], error_rate, seed=1)[:, has_dropped_level:]
    columns = {}
    for index in range(5):
        for prefix, flags in (("a", first), ("b", second)):
            if index < flags.shape[1]:
                columns[f"{prefix}{index}"] = np.array(levels)[flags[:, index]]
        columns[f"x{index}"] = np.random.default_rng(index + 2).normal(size=len(first))
    schema, matrix = infer_schema(columns)
    combinations = sorted(detect_combinations(schema, matrix, set()), key=lambda rule: rule.columns)
    assert len(combinations) == 2
    for combination, prefix, flags in zip(combinations, "ab", (first, second), strict=True):
        names = ", ".join(f"{prefix}{index}" for index in range(flags.shape[1]))
        assert combination.describe(schema) == f"onehot({names})"
        is_valid = np.isin(flags.sum(1), [0, 1] if has_dropped_level else [1])
        assert combination.find_violations(matrix).tolist() == (~is_valid).tolist()


def test_one_hot_composition_with_rare_level_is_detected():
    flags = make_one_hot([0.5, 0.3, 0.199, 0.001])
    assert describe_detected(dict(zip("abcd", flags.T, strict=True))) == ["onehot(a, b, c, d)"]


def test_one_hot_set_accepts_missing_cells():
    flags = make_one_hot([0.5, 0.3, 0.2]).astype(float)
    flags[:100] = flags[100:200, 0] = np.nan
    schema, matrix, combination = detect_single(dict(zip("abc", flags.T, strict=True)))
    assert combination.describe(schema) == "onehot(a, b, c)"
    assert not combination.find_violations(matrix).any()


@given(SEEDS, st.sampled_from([12, 40, 150, 600, 3000]))
def test_independent_columns_yield_no_combination(seed, row_count):
    random = np.random.default_rng(seed)
    columns = {}
    for index in range(4):
        shares = random.dirichlet(np.full(random.choice([2, 3, 10, 150]), 0.5))
        codes = random.choice(len(shares), row_count, p=shares)
        is_present = random.random((2, row_count)) < random.choice([1, 0.95, 0.5, 0.1])
        columns[f"category{index}"] = np.where(is_present[0], name_codes("c", codes), None)
        columns[f"count{index}"] = np.where(is_present[1], random.poisson(2, row_count), np.nan)
        columns[f"flag{index}"] = random.random(row_count) < random.choice([0.01, 0.1, 0.5])
        columns[f"amount{index}"] = random.normal(-1, 1, row_count).clip(0).round(1)
    assert describe_detected(columns) == []


@pytest.mark.parametrize("correlation", [0.8, 0.95])
@pytest.mark.parametrize("row_count", [500, 5000])
def test_strong_associations_reject_few_new_rows(correlation, row_count):
    random = np.random.default_rng(0)
    latent = correlation**0.5 * random.normal(size=(20_000, 1))
    latent = latent + (1 - correlation) ** 0.5 * random.normal(size=(20_000, 20))
    ratings = (1.5 * latent).round().clip(-3, 3)
    schema, matrix = infer_schema({f"q{index}": ratings[:, index] for index in range(20)})
    combinations = detect_combinations(schema, matrix[:row_count], set())
    violations = [combination.find_violations(matrix[row_count:]) for combination in combinations]
    assert np.any(violations, axis=0).mean() < 0.005


def test_wide_table_examines_only_categories():
    numbers = [Number(f"otu{index}", "int64", 0, 0, 2) for index in range(2000)]
    categories = [Category(name, "str", ["x", "y", "z"]) for name in ("site", "host")]
    schema = Schema([*numbers, *categories], [])
    matrix = np.tile(np.arange(90.0)[:, None] % 3, 2002)
    combinations = detect_combinations(schema, matrix, set())
    assert [combination.describe(schema) for combination in combinations] == ["site <-> host"]


@pytest.fixture(scope="module")
def declared_table():
    rows = np.arange(600)
    return infer_schema(
        {
            "home-town": name_codes("t", rows % 6),
            "sales, region": name_codes("r", rows % 2),
            "shift": rows % 3,
            "size": np.sqrt(rows),
            "odd": rows % 2 == 1,
            "even": rows % 2 == 0,
            "late": rows % 3 == 2,
        }
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("home-town->shift", "`home-town` -> shift"),
        (" `sales, region` , shift -> home-town ", "`sales, region`, shift -> `home-town`"),
        ("odd <-> `sales, region`", "odd <-> `sales, region`"),
        ("onehot( odd,even )", "onehot(odd, even)"),
    ],
)
def test_parse_combination_round_trips_through_describe(declared_table, text, expected):
    schema, matrix = declared_table
    combination = parse_combination(text, schema, matrix)
    assert combination.describe(schema) == expected
    assert parse_combination(expected, schema, matrix) == combination
    assert not combination.find_violations(matrix).any()
    changed = matrix.copy()
    changed[:, combination.columns[-1]] = np.roll(matrix[:, combination.columns[-1]], 1)
    assert combination.find_violations(changed).all()


def test_parse_combination_excludes_typing_errors():
    schema, matrix = infer_schema(make_towns(error_rate=0.01))
    is_error = make_towns(error_rate=0.01)["region"] != make_towns()["region"]
    violations = parse_combination("town -> region", schema, matrix).find_violations(matrix)
    assert violations.tolist() == is_error.tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("shift ->", "Expected `a -> b`"),
        ("shift -> odd -> even", "Expected `a -> b`"),
        ("shift -> odd, even", "Expected `a -> b`"),
        ("shfit -> odd", "no column 'shfit'"),
        ("shift -> shift", "2 or more distinct columns"),
        ("onehot(odd)", "2 or more distinct columns"),
        ("onehot(odd, shift)", "Column 'shift' must have the values 0 and 1"),
        ("size -> odd", "column 'size' must have a value that occurs in at least 5 rows"),
        ("shift -> odd", "contradicts it in 50.0% of rows, first in row 4."),
        ("onehot(odd, late)", "contradicts it in 16.7% of rows, first in row 6."),
    ],
)
def test_parse_combination_rejects_invalid_text(declared_table, text, message):
    with pytest.raises(PartitaError, match=re.escape(message)) as error:
        parse_combination(text, *declared_table)
    assert repr(text) in str(error.value)
