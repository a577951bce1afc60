"""A direct estimate of the mean of each missing cell of a table, given the observed ones.

A mean of draws is slow, and has their sampling error. The denoiser and the prior are also trained
on ranks and tokens, in which a large error in a tail counts little.
"""

import torch
from torch import Tensor, nn

from partita.clusters.full import FullGaussians
from partita.clusters.gaussians import GaussianBatch
from partita.data.columns.base import FloatArray
from partita.data.tables.regression_features import RegressionFeatures
from partita.nets.base import zero_initialize
from partita.nets.mlp import GatedBlock
from partita.settings import MLPShape

_SHAPE = MLPShape(width=128, blocks=2)
_QUANTILE_COUNT = 64
# An indicator keeps this scale, so that a rare category does not dominate the loss.
_INDICATOR_STD = 0.5
# A feature that varies less is constant, and is not scaled.
_MIN_STD = 1e-6
# In standard deviations: how far the network extrapolates, and how far the Gaussian does.
_INPUT_BOUND = 8
_OUTLIER_BOUND = 100
_EM_ITERATION_COUNT = 5
_CHUNK_SIZE = 1024


class CellRegressor(nn.Module):
    """The conditional mean under one Gaussian, plus a network's correction of it.

    The methods take the encoding of `features`, (B, F), with NaN where they are missing.

    Attributes:
        mean, std: Those of each feature, (F,). `std` is 0 for a feature that is never observed.
        quantiles: Evenly spaced ones of each standardised feature, (F, Q).
    """

    mean: Tensor
    std: Tensor
    quantiles: Tensor

    def __init__(self, features: RegressionFeatures) -> None:
        super().__init__()
        self.features = features
        feature_count = len(features)
        self.register_buffer("mean", torch.zeros(feature_count))
        self.register_buffer("std", torch.ones(feature_count))
        self.register_buffer("quantiles", torch.zeros(feature_count, _QUANTILE_COUNT))
        self.gaussian = FullGaussians(1, (feature_count,))
        self.stem = nn.Linear(3 * feature_count, _SHAPE.width)
        self.blocks = nn.ModuleList(GatedBlock(_SHAPE) for _ in range(_SHAPE.blocks))
        self.head = zero_initialize(nn.Linear(_SHAPE.width, feature_count))

    def fit_scales(self, features: Tensor) -> None:
        """Fit `mean`, `std` and `quantiles`."""
        is_indicator = torch.from_numpy(self.features.is_indicator)
        mean = features.nanmean(0)
        std = (features - mean).square().nanmean(0).sqrt()
        std[std < _MIN_STD] = 1
        self.mean = mean.nan_to_num()
        self.std = std.masked_fill(is_indicator & ~std.isnan(), _INDICATOR_STD).nan_to_num()
        levels = (torch.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT
        columns = self.standardize(features).T
        self.quantiles = torch.stack([c.nanquantile(levels) for c in columns]).nan_to_num()

    def fit_gaussian(self, values: Tensor, subjects: Tensor, generator: torch.Generator) -> None:
        """Fit to the standardised `values` of `subjects`, (N,), by stochastic EM."""
        for _ in range(_EM_ITERATION_COUNT):
            batch = self._select_gaussian(values)
            completed = self._condition(batch, batch.sample(torch.zeros(()), generator), values)
            self.gaussian.fit([completed], generator, [subjects])

    def standardize(self, features: Tensor) -> Tensor:
        values = ((features - self.mean) / self.std).clamp(-_OUTLIER_BOUND, _OUTLIER_BOUND)
        return values.masked_fill(self.std == 0, torch.nan)

    def estimate_rows(self, observed: FloatArray) -> FloatArray:
        """Return the mean or mode of each missing cell of a labelled matrix, (N, D + 1)."""
        features = torch.from_numpy(self.features.encode(observed)).float()
        chunks = self.standardize(features.to(self.mean.device)).split(_CHUNK_SIZE)
        means = torch.cat([self(values) for values in chunks]) * self.std + self.mean
        means = means.masked_fill(self.std == 0, torch.nan)
        return self.features.decode(means.cpu().double().numpy())

    def forward(self, values: Tensor) -> Tensor:
        """Return the mean of each of the standardised `values` that is missing."""
        batch, is_missing = self._select_gaussian(values), values.isnan()
        linear = self._condition(batch, batch.mean, values)
        columns = linear.T.contiguous()
        low, high = (torch.searchsorted(self.quantiles, columns, side=s) for s in ("left", "right"))
        scores = ((low + high).T / _QUANTILE_COUNT - 1) * 3**0.5
        inputs = [linear.clamp(-_INPUT_BOUND, _INPUT_BOUND), scores * ~is_missing, is_missing]
        features = embedding = self.stem(torch.cat(inputs, 1))
        for block in self.blocks:
            features = block(features, embedding)
        return linear + self.head(features)

    def _select_gaussian(self, values: Tensor) -> GaussianBatch:
        return self.gaussian.select(values.new_zeros(len(values), dtype=torch.long))

    def _condition(self, batch: GaussianBatch, signal: Tensor, values: Tensor) -> Tensor:
        """Move `signal`, which is a sample or the mean of `batch`, onto the observed `values`."""
        offsets = (values - signal).nan_to_num()
        return signal + self.gaussian.regress(batch, offsets, ~values.isnan())
