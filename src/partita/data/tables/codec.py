"""The codec of a table, which preserves sums, ranges, zeros and precision.

Encoding maps table → matrix (`schema.py`) → features (`features.py`) → intervals of scores
(`marginals.py`) → scores (`ties.py`). Decoding inverts it, and restores sums (`closure.py`).
"""

from functools import cached_property

import msgspec
import numpy as np
import pandas as pd
import torch
from scipy.special import ndtri
from torch import Generator, Tensor
from torch.nn.functional import pad

from partita.data.columns.base import FloatArray
from partita.data.privacy import PrivacyPolicy
from partita.data.space import Space
from partita.data.tables.closure import CompositionDecoder
from partita.data.tables.depths import impute_depths
from partita.data.tables.features import FeatureIntervals, Features
from partita.data.tables.imputation import impute_columns, list_imputable_columns
from partita.data.tables.marginals import Marginal, ScoreTransform, fit_marginals
from partita.data.tables.schema import Schema
from partita.data.tables.ties import FactorModel, sample_truncated_normal
from partita.runtime import rng
from partita.runtime.rng import GeneratorLike
from partita.settings import Record, Settings

RANK_BOUND = 4.5
_ENCODING_BOUNDS = {"rank": RANK_BOUND, "linear": 1.0}
_CELLS_PER_CHUNK = 2**23
_TAIL_ROW_COUNT = 2
# Decoding loops over columns, so a block needs many rows to be efficient.
BLOCK_SIZE = 1024
_WIDE_BLOCK_SIZE = 256
_MAX_NARROW_FEATURE_COUNT = 1024


class TableCodec(Record, frozen=True, dict=True, tag="table"):
    """The map between rows and the scores of their `F` features.

    The compact form of `N` rows is (N, F, 3): the two ends of each cell's interval of scores, and
    the cell's mean under the factor model.

    Attributes:
        marginals: The marginal distribution of each feature.
        is_rank_encoded: Whether the scores are normal scores. Otherwise they are linear.
        bound: Every score lies within ±`bound`.
        loadings: Those of the `FactorModel` from which tied cells are sampled, (K, F).
        imputed_columns: Those whose missing cells were imputed for training. Their values are then
            independent of their indicators, given the rest of the row.
    """

    features: Features
    marginals: list[Marginal]
    is_rank_encoded: bool = msgspec.field(name="ranked")
    bound: float
    loadings: list[list[float]]
    imputed_columns: tuple[int, ...] = ()

    @classmethod
    def fit(
        cls, schema: Schema, matrix: FloatArray, settings: Settings, policy: PrivacyPolicy
    ) -> tuple[TableCodec, Tensor]:
        """Return the codec of the schema's `matrix`, (N, D), and its compact rows."""
        is_rank_encoded = settings.encoding == "rank"
        features = Features.fit(schema, matrix, is_rank_encoded)
        imputed_columns = list_imputable_columns(schema, matrix, policy) if is_rank_encoded else []
        imputed = impute_columns(schema, matrix, imputed_columns, policy, settings.seed)
        marginals = fit_marginals(features, imputed, settings, policy, np.isnan(matrix))
        bound = _ENCODING_BOUNDS.get(settings.encoding)
        if bound is None:
            bound = max(abs(value) for marginal in marginals for value in marginal.values) or 1.0
            part_indices = {i for c in schema.compositions for i in features.get_part_indices(c)}
            identity = Marginal.create_uniform(-bound, bound)
            marginals = [m if i in part_indices else identity for i, m in enumerate(marginals)]
        codec = cls(features, marginals, is_rank_encoded, bound, [], tuple(imputed_columns))
        return codec._fit_loadings(imputed, np.isnan(matrix), settings.seed)

    def encode_rows(
        self, matrix: FloatArray, seed: int, policy: PrivacyPolicy
    ) -> tuple[TableCodec, Tensor]:
        """Repeat the result of `fit` for its `matrix`, with these marginals."""
        imputed = impute_columns(self.schema, matrix, self.imputed_columns, policy, seed)
        return self._fit_loadings(imputed, np.isnan(matrix), seed)

    def _fit_loadings(
        self, imputed: FloatArray, is_missing: np.ndarray, seed: int
    ) -> tuple[TableCodec, Tensor]:
        """Return a copy with the `loadings` of the `imputed` matrix, and its compact rows."""
        features, marginals = self.features, self.marginals
        intervals = features.compute_intervals(imputed, is_missing=is_missing)
        compact = torch.zeros(*intervals.values.shape, 3)
        chunk_size = max(_CELLS_PER_CHUNK // len(marginals), 1)
        for start in range(0, len(compact), chunk_size):
            rows = slice(start, start + chunk_size)
            chunk = FeatureIntervals(intervals.values[rows], intervals.half_widths[rows])
            compact[rows, :, :2] = self._compute_score_intervals(chunk)
            if self.is_rank_encoded:
                self._widen_tail_intervals(compact[rows], chunk, len(compact))
        del intervals  # lowers the peak memory

        low, high, means = compact.unbind(2)
        generator = rng.create_generator(seed, "ties")
        # Missingness is assumed to be independent of the values, so its indicators load on nothing.
        fitted_count = features.missing_indicators.start
        factor_model = FactorModel.fit(low[:, :fitted_count], high[:, :fitted_count], generator)
        loadings = pad(factor_model.loadings, (0, len(marginals) - fitted_count))
        codec = msgspec.structs.replace(self, loadings=loadings.double().round(decimals=4).tolist())
        means[:] = codec._factor_model.sample_means(low, high, generator)
        return codec, compact

    @property
    def schema(self) -> Schema:
        return self.features.schema

    @cached_property
    def space(self) -> Space:
        feature_count = len(self.marginals)
        is_wide = feature_count > _MAX_NARROW_FEATURE_COUNT
        compositions = tuple(
            range(composition.start, composition.stop)
            for composition in self.schema.compositions
            if not composition.remainder
        )
        # A missing part is sampled without a constraint, so its row's shares do not sum to 1.
        has_missing_cells = max(self.features.missing_indicator_indices) >= 0
        return Space(
            "table",
            (feature_count,),
            self.bound,
            _WIDE_BLOCK_SIZE if is_wide else BLOCK_SIZE,
            compositions,
            closed=not self.is_rank_encoded and not has_missing_cells,
            is_rank_encoded=self.is_rank_encoded,
            is_sparse=2 * sum(c.part_count for c in self.features.richness_indices) > feature_count,
        )

    def describe(self) -> list[str]:
        return self.schema.describe()

    def encode(self, compact: Tensor, generator: GeneratorLike = None) -> Tensor:
        """Sample scores, (B, F). Each call resamples ties, so a network cannot memorise them."""
        low, high, means = compact.permute(2, 0, 1).contiguous()
        if low.device not in self._noise_stds:
            self._noise_stds[low.device] = self._factor_model.noise_std.to(low.device)
        return sample_truncated_normal(low, high, means, self._noise_stds[low.device], generator)

    def encode_partial(
        self, observed: FloatArray, donors: FloatArray, generator: Generator, is_missing: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Encode partially observed rows.

        Args:
            observed: The rows' matrix, (B, D), with NaN where a cell is not observed.
            donors: Complete rows, (M, D), from which the depth of incomplete counts is imputed.
            generator: A CPU generator.
            is_missing: The columns whose cells are known to be missing, (D,). No others are.

        Returns:
            The scores, (B, F), and the mask of those that are observed, (B, F).
        """
        uniform = torch.rand(len(observed), generator=generator).numpy()
        depths = {
            composition: impute_depths(
                observed[:, composition.columns], donors[:, composition.columns], uniform
            )
            for composition in self.schema.compositions
            if composition.total is None
        }
        intervals = self.features.compute_intervals(observed, depths)
        indicators = intervals.values[:, self.features.missing_indicators]
        indicator_indices = np.array(self.features.missing_indicator_indices)
        indicators[:] = 0
        indicators[:, indicator_indices[list(self.imputed_columns)]] = np.nan
        indicators[:, indicator_indices[is_missing]] = 1
        edges = self._compute_score_intervals(intervals)
        means = self._factor_model.sample_means(edges[..., 0], edges[..., 1], generator)
        scores = self.encode(torch.cat([edges, means[..., None]], 2), generator)
        return scores, torch.from_numpy(~np.isnan(intervals.values))

    def decode(self, x: Tensor, class_names: np.ndarray | None = None) -> pd.DataFrame:
        return self.schema.format_table(self.decode_matrix(x))

    def decode_matrix(self, x: Tensor, observed: FloatArray | None = None) -> FloatArray:
        """Decode scores `x`, (B, F), to the schema's matrix, (B, D).

        If `observed`, (B, D), is given, the result keeps its non-NaN cells. It has no missing cell,
        except in a column of which the model has no value.
        """
        features = self.features
        scores = np.asfortranarray(x.cpu().numpy(), float)
        matrix = np.empty((len(x), len(self.schema.modeled_columns)), order="F")
        self._decode_numbers(matrix, scores, observed)

        number_count = len(self.schema.numbers)
        for column_index, indicators in enumerate(features.category_indicators, number_count):
            margins = scores[:, indicators] - self._thresholds[indicators]
            is_one_hot = margins.shape[1] > 1
            matrix[:, column_index] = margins.argmax(1) if is_one_hot else margins[:, 0] > 0

        indicator_indices = np.array(features.missing_indicator_indices)
        is_nullable = indicator_indices >= 0
        feature_indices = features.missing_indicators.start + indicator_indices[is_nullable]
        thresholds = self._thresholds[feature_indices]
        is_missing = scores[:, feature_indices] > thresholds
        if observed is not None:
            is_missing &= thresholds < -self.bound
        matrix[:, is_nullable] = np.where(is_missing, np.nan, matrix[:, is_nullable])
        return matrix if observed is None else np.where(np.isnan(observed), matrix, observed)

    def _decode_numbers(
        self, matrix: FloatArray, scores: FloatArray, observed: FloatArray | None
    ) -> None:
        """Write the numeric columns of `matrix`."""
        ranges = self.schema.number_ranges.copy()
        if observed is None:
            observed = np.full_like(matrix, np.nan)
        else:  # a cell that would have been missing can be beyond the observed ones
            ranges[:, list(self.imputed_columns)] = [[-np.inf], [np.inf]]
        for composition in self.schema.compositions:
            matrix[:, composition.columns] = self._composition_decoder.decode_parts(
                composition, scores, observed[:, composition.columns]
            )
        indices = np.array(self.schema.standalone_indices)
        if len(indices):
            scales = self.features.decimal_scales[indices]
            values = self._transform.compute_values(scores[:, indices], indices)
            rounded = (values * scales).round() / scales
            for position, index in enumerate(indices):
                if codes := self.schema.numbers[index].codes:
                    is_code = np.isin(values[:, position], codes)
                    rounded[is_code, position] = values[is_code, position]
            matrix[:, indices] = rounded.clip(*ranges[:, indices])

    def _compute_score_intervals(self, intervals: FeatureIntervals) -> Tensor:
        """Return each cell's lowest and highest score, (N, F, 2): ±`bound` if it is unobserved."""
        half_widths = intervals.half_widths if self.is_rank_encoded else 0
        edges = []
        for sign in (-1, 1):
            scores = self._transform.compute_scores(intervals.values + sign * half_widths)
            edges.append(np.nan_to_num(scores, copy=False, nan=sign * self.bound))
        return torch.from_numpy(np.stack(edges, -1)).float()

    def _widen_tail_intervals(
        self, compact: Tensor, intervals: FeatureIntervals, row_count: int
    ) -> None:
        """A value beyond its generalised marginal is anywhere in the tail, and not at `bound`."""
        first, last = np.array([(m.values[0], m.values[-1]) for m in self.marginals]).T
        tail_score = float(ndtri(1 - min(_TAIL_ROW_COUNT / row_count, 0.5)))
        values, half_widths = intervals
        compact[..., 0][torch.from_numpy(values - half_widths > last)] = tail_score
        compact[..., 1][torch.from_numpy(values + half_widths < first)] = -tail_score

    @cached_property
    def _transform(self) -> ScoreTransform:
        return ScoreTransform(self.marginals, self.is_rank_encoded, self.bound)

    @cached_property
    def _factor_model(self) -> FactorModel:
        return FactorModel(torch.tensor(self.loadings).reshape(-1, len(self.marginals)))

    @cached_property
    def _composition_decoder(self) -> CompositionDecoder:
        loadings = self._factor_model.loadings.numpy()
        return CompositionDecoder(self.features, self._transform, loadings)

    @cached_property
    def _noise_stds(self) -> dict[torch.device, Tensor]:
        """A cache of the factor model's `noise_std` on each device."""
        return {}

    @cached_property
    def _thresholds(self) -> FloatArray:
        """The score above which each indicator is 1. No score crosses that of a constant one."""
        (scores,) = self._transform.compute_scores(np.full((1, len(self.marginals)), 0.5))
        return np.where(np.abs(scores) < self.bound, scores, 1e9 * scores)
