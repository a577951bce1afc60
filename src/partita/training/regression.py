"""The fit of a table's `CellRegressor`, by squared error on observed cells that are masked."""

from copy import deepcopy

import numpy as np
import torch
from torch import Tensor

from partita.data.dataset import Dataset
from partita.data.privacy import PrivacyPolicy
from partita.data.raw import UNLABELED
from partita.data.tables.mixed_codec import AnyTableCodec
from partita.data.tables.regression_features import RegressionFeatures
from partita.denoiser.regressor import CellRegressor
from partita.runtime import rng
from partita.runtime.distributed import SINGLE_PROCESS
from partita.settings import Settings
from partita.training.early_stopping import EarlyStopping
from partita.training.loop import build_optimizers, run_updates
from partita.training.stages.validated import update_ema
from partita.training.state import StageState

# Raw values have heavy tails, so a smaller table is left to the ranks of the denoiser.
_MIN_SUBJECT_COUNT = 500
# An update's cost grows with the square of the feature count.
_MAX_FEATURE_COUNT = 160
_MAX_ROW_COUNT = 100_000
_MAX_GAUSSIAN_ROW_COUNT = 10_000
_VALIDATION_ROW_COUNT = 2048
_VALIDATION_INTERVAL = 25
_MAX_UPDATE_COUNT = 300
# A short time budget gets fewer updates, which take about a tenth of it.
_UPDATES_PER_MINUTE = 400
_BATCH_SIZE = 512
_MASKED_FRACTION = 0.25
_LEARNING_RATE = 4e-3
_WEIGHT_DECAY = 0.1


def needs_regressor(dataset: Dataset) -> bool:
    """Whether `dataset` is a table with missing cells, of a size that suits a regressor."""
    if dataset.incomplete_matrix is None or dataset.subject_count < _MIN_SUBJECT_COUNT:
        return False
    assert isinstance(dataset.codec, AnyTableCodec)
    return len(RegressionFeatures(dataset.codec.schema, len(dataset.classes))) <= _MAX_FEATURE_COUNT


def fit_regressor(
    regressor: CellRegressor, dataset: Dataset, train_indices: Tensor, settings: Settings
) -> None:
    """Fit on the CPU, and keep the weights that do best on the held-out subjects."""
    features, seed = regressor.features, settings.seed
    generator, labeled = rng.create_generator(seed, "regressor"), _build_labeled_matrix(dataset)
    indices = torch.randperm(len(dataset), generator=generator)[:_MAX_ROW_COUNT]
    if len(indices) < len(dataset):  # a sparse column must keep a value
        indices = torch.cat([indices, torch.from_numpy(np.isnan(labeled).argmin(0))])
    values = torch.from_numpy(features.encode(labeled[indices.numpy()])).float()
    regressor.fit_scales(values)
    values, subjects = regressor.standardize(values), dataset.subjects[indices]
    is_train = torch.isin(indices, train_indices)
    train = values[is_train]
    holdout = values[~torch.isin(subjects, dataset.subjects[train_indices])]
    rows = slice(_MAX_GAUSSIAN_ROW_COUNT)
    regressor.fit_gaussian(train[rows], subjects[is_train][rows], generator)
    column_indices = torch.from_numpy(features.column_indices)

    def compute_loss(module: CellRegressor, rows: Tensor, count: int, stream: int | str) -> Tensor:
        generator = rng.create_generator(seed, "regressor", stream)
        batch = rows[torch.randint(len(rows), (count,), generator=generator)]
        uniform = torch.rand(batch.shape, generator=generator)[:, column_indices]
        is_masked = (uniform < _MASKED_FRACTION) & ~batch.isnan()
        errors = module(batch.masked_fill(is_masked, torch.nan)) - batch.nan_to_num()
        return (errors * is_masked).square().mean() / _MASKED_FRACTION

    def compute_gradients(update: int) -> Tensor:
        loss = compute_loss(online, train, _BATCH_SIZE, update)
        loss.backward()
        return loss.detach()

    def validate() -> None:
        if len(holdout):
            loss = compute_loss(regressor, holdout, _VALIDATION_ROW_COUNT, "holdout")
            early_stopping.record_loss(float(loss))

    online = deepcopy(regressor).requires_grad_(True)
    optimizers = build_optimizers(online, "muon", _LEARNING_RATE, _WEIGHT_DECAY)
    state = StageState("regressor", _choose_update_count(settings))
    early_stopping = EarlyStopping(regressor, state)
    validate()
    for _ in run_updates(optimizers, compute_gradients, state, True, SINGLE_PROCESS):
        update_ema(list(regressor.parameters()), list(online.parameters()), state.update, None)
        if state.update % _VALIDATION_INTERVAL == 0 or state.spent == 1:
            validate()
    early_stopping.restore_best()


def _build_labeled_matrix(dataset: Dataset) -> np.ndarray:
    """The regressor stores quantiles, so it sees only the values that the policy allows."""
    assert dataset.incomplete_matrix is not None
    assert isinstance(dataset.codec, AnyTableCodec)
    labels = dataset.labels.numpy().astype(float)
    if UNLABELED in dataset.classes:
        labels[labels == dataset.classes.index(UNLABELED)] = np.nan
    labeled = np.column_stack([dataset.incomplete_matrix, labels])
    policy = PrivacyPolicy(dataset.subjects.numpy())
    for index in range(len(dataset.codec.schema.numbers)):
        labeled[:, index] = policy.generalize_values(labeled[:, index])
    return labeled


def _choose_update_count(settings: Settings) -> int:
    count = settings.updates or _MAX_UPDATE_COUNT
    if settings.minutes:
        count = 1 + int(_UPDATES_PER_MINUTE * settings.minutes)
    return min(count, _MAX_UPDATE_COUNT)
