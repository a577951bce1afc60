"""The point estimate of a table's missing cells."""

from collections.abc import Callable

import numpy as np

from partita.data.columns.base import FloatArray
from partita.data.tables import estimates
from partita.data.tables.mixed_codec import MixedTableCodec
from partita.runtime.torch_state import use_torch_defaults
from partita.sampling.sampler import Sampler

DEFAULT_DRAW_COUNT = 20


@use_torch_defaults()
def estimate_rows(
    sampler: Sampler,
    codec: MixedTableCodec,
    observed: FloatArray,
    fractional_columns: list[int],
    draw_rows: Callable[[FloatArray, int], FloatArray],
) -> FloatArray:
    """Fill in the means and modes: the regressor's if there is one, or else those of draws.

    Args:
        sampler: Its `averaged_draw_count`, if given, selects the draws.
        codec: The model's.
        observed: A labelled matrix, (N, D + 1).
        fractional_columns: See `find_fractional_columns`.
        draw_rows: Returns `M` completions of such a matrix, (M, N, D + 1), given it and `M`.
    """
    regressor, draw_count = sampler.denoiser.regressor, sampler.options.averaged_draw_count
    if regressor is not None and draw_count is None:
        means = regressor.estimate_rows(observed)
    else:
        draws = draw_rows(observed, draw_count or DEFAULT_DRAW_COUNT)
        means = estimates.average_draws(codec.schema, draws)
    rows = estimates.round_estimates(codec, observed, means, fractional_columns)

    class_names = sampler.denoiser.config.classes
    is_violating = estimates.find_violating_cells(codec, rows, class_names) & np.isnan(observed)
    if len(indices := np.flatnonzero(is_violating.any(1))):
        (draw,) = draw_rows(observed[indices], 1)
        rows[indices] = estimates.replace_violating_cells(codec, rows[indices], draw, class_names)
    return rows
