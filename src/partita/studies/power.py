"""`partita.estimate_power`: simulated two-arm studies, to choose the size of a real one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from partita.data.classes import ClassName
from partita.data.columns.base import FloatArray
from partita.data.raw import PathLike, RawData
from partita.data.tables.depths import validate_depths
from partita.data.tables.fixed_cells import FixedValue
from partita.data.tables.mixed_codec import AnyTableCodec
from partita.data.tables.schema import Schema
from partita.errors import PartitaError
from partita.evaluation import figures
from partita.model import Model
from partita.runtime import rng
from partita.runtime.arguments import Seed, convert_seed
from partita.runtime.progress import track_batches
from partita.studies.hypothesis_tests import NAMED_TESTS, TestFunction, compute_p_values
from partita.studies.rates import plot_rates, summarize_studies

_ARM_COUNT = 2
# A test needs a variance within each arm.
_MIN_SAMPLE_SIZE = 2


def estimate_power(
    model: Model,
    folds: Mapping[str, float],
    sample_sizes: Sequence[int],
    *,
    replicates: int = 200,
    test: str | TestFunction = "mann-whitney",
    alpha: float = 0.05,
    depth: ArrayLike | None = None,
    label: ClassName | None = None,
    fix: Mapping[str, FixedValue] | None = None,
    steps: int | None = None,
    seed: Seed = 0,
    picture: PathLike | None = None,
    quiet: bool = False,
) -> pd.DataFrame:
    """Simulate studies of cases and controls, and test every part of every composition.

    Both arms come from one population, so they differ only by `folds`.

    Args:
        model: A model of a table with a composition.
        folds: The factor for some parts in the cases, by column name. It may be empty.
        sample_sizes: The numbers of samples in each arm.
        replicates: The number of studies of each size.
        test: `mann-whitney`, `welch-clr`, or a function of two DataFrames: one composition's parts
            in the cases and in the controls, (n, P) each. It returns P uncorrected p-values, with
            NaN for an untested part; or a Series of them by part; or a SciPy test's result.
        alpha: The significance level, after the Benjamini-Hochberg correction.
        depth: The sum of each row of counts; or several, from which each row's is drawn.
        label: The class that is the population. By default it is the whole training data.
        fix, steps, seed: As in `Model.sample`.
        picture: A new `.png`, `.pdf` or `.svg` path, for a plot of the result.
        quiet: Show no progress bar.

    Returns:
        A row for each `sample_size` and planted `part`, with its `fold` and `power`; the false
        discovery rate, `fdr`; and `fpr`, the rate of uncorrected rejections among the other parts.
        Each rate has a 95% confidence interval, as in `power_low` and `power_high`. With nothing
        planted, there is a row for each size, with the error rates alone.
    """
    seed = convert_seed(seed)
    _validate_options(sample_sizes, replicates, test, alpha, label)
    if picture is not None:
        figures.validate_figure_path(Path(picture), "picture")
    if not (isinstance(model.codec, AnyTableCodec) and model.codec.schema.compositions):
        raise PartitaError(
            "A power study requires a model of a table with a composition; got one with none. "
            "Name the parts in training, with --parts."
        )
    schema = model.codec.schema
    sizes = sorted({int(size) for size in sample_sizes})
    row_count = replicates * _ARM_COUNT * sizes[-1]
    if depth is not None:
        generator = np.random.default_rng(rng.derive_seed(seed, "depths"))
        depth = generator.choice(validate_depths(depth).ravel(), row_count)
    sampler = model.create_sampler(
        plant=folds, depth=depth, label=label, fix=fix, steps=steps, seed=seed
    )
    batches = sampler.generate_batches(row_count)
    if not quiet:
        batches = track_batches(batches, "Simulating", row_count)

    # A replicate's smaller studies are the first rows of its largest, so that they cost no
    # sampling. The replicates of one size are still independent.
    p_values = np.array(
        [
            [_test_compositions(test, arms[:, :size], schema) for size in sizes]
            for arms in _split_studies(batches, schema, sizes[-1])
        ]
    )
    names = [part.name for group in schema.compositions for part in schema.numbers[group.columns]]
    folds_by_text = {str(name): fold for name, fold in folds.items()}
    table = pd.DataFrame(
        {"sample_size": size} | row
        for index, size in enumerate(sizes)
        for row in summarize_studies(p_values[:, index], names, folds_by_text, alpha)
    )
    if picture is not None:
        figures.save_figure(plot_rates(table, alpha), Path(picture))
    return table


def _split_studies(batches: Iterable[RawData], schema: Schema, size: int) -> Iterator[FloatArray]:
    """Yield the matrices of each study's cases and controls, (2, `size`, D)."""
    pending = np.empty((0, len(schema.modeled_columns)))
    for batch in batches:
        pending = np.vstack([pending, schema.parse_table(pd.DataFrame(batch.content))])
        while len(pending) >= _ARM_COUNT * size:
            rows, pending = np.split(pending, [_ARM_COUNT * size])
            yield np.stack([rows[1::2], rows[::2]])  # the sampler plants in the odd rows


def _test_compositions(test: str | TestFunction, arms: FloatArray, schema: Schema) -> FloatArray:
    """Return the p-values of the parts of all compositions, in order."""
    p_values = []
    for composition in schema.compositions:
        names = [part.name for part in schema.numbers[composition.columns]]
        parts = arms[..., composition.columns]
        p_values.append(compute_p_values(test, parts, names, composition.total is None))
    return np.concatenate(p_values)


def _validate_options(
    sample_sizes: Sequence[int],
    replicates: int,
    test: str | TestFunction,
    alpha: float,
    label: ClassName | None,
) -> None:
    if np.ndim(sample_sizes) != 1 or not len(sample_sizes):
        raise PartitaError(f"`sample_sizes` must be a non-empty list; got {sample_sizes!r}.")
    for subject, value, minimum in (
        *(("Each of `sample_sizes`", size, _MIN_SAMPLE_SIZE) for size in sample_sizes),
        ("`replicates`", replicates, 1),
    ):
        if not isinstance(value, Integral) or value < minimum:
            raise PartitaError(f"{subject} must be an integer of at least {minimum}; got {value}.")
    if not callable(test) and test not in NAMED_TESTS:
        raise PartitaError(
            f"`test` must be one of {', '.join(NAMED_TESTS)}, or a Python function; got {test!r}."
        )
    if not 0 < alpha < 1:
        raise PartitaError(f"`alpha` must be in (0, 1); got {alpha}.")
    if label is not None and np.ndim(label):
        raise PartitaError(f"`label` must be one class, which both arms share; got {label}.")
