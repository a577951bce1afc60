"""A short trial on validation subjects, which decides whether to tokenise a table's columns.

Two models of the same tokens compete by held-out likelihood: a briefly trained `TokenNetwork`, and
a mixture of Gaussians on normal scores, which is what the denoiser would start from without tokens.
Each is scored by its gain over independent columns.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Generator, Tensor

from partita.clusters.full import FullGaussians
from partita.clusters.partition import group_indices, merge_small_clusters, partition_by_kmeans
from partita.data.columns.base import IntArray
from partita.data.tables.codec import RANK_BOUND
from partita.data.vocabulary import TokenColumn
from partita.nets.tokens import TokenNetwork
from partita.runtime import rng
from partita.training.state import StageState
from partita.training.token_training import (
    build_token_optimizers,
    compute_token_loss,
    train_token_network,
)

# With fewer rows, the network overfits before it has learnt what a Gaussian gives directly.
_MIN_ROW_COUNT = 500
_MAX_ROW_COUNT = 6000
_VALIDATION_DIVISOR = 6
_UPDATE_COUNT = 60
_BATCH_SIZE = 128
_ROWS_PER_CLUSTER = 300
_MIN_CLUSTER_SIZE = 10
# In nats. The denoiser improves on the Gaussians, and they condition exactly, so they win a tie.
_MIN_GAIN_PER_COLUMN = 0.02


def prefers_tokens(
    columns: Sequence[TokenColumn], tokens: Tensor, subjects: IntArray, seed: int
) -> bool:
    """Whether the network is the better model of the rows `tokens`, (N, C), of `subjects`, (N,)."""
    if len(tokens) < _MIN_ROW_COUNT:
        return False
    # A Gaussian has no place for "missing", which the model without tokens handles separately.
    missing_tokens = torch.tensor([column.missing_token for column in columns])
    if (is_complete := (tokens != missing_tokens).all(1)).sum() >= _MIN_ROW_COUNT:
        tokens, subjects = tokens[is_complete], subjects[is_complete.numpy()]
        columns = [
            column._replace(counts=cells.bincount(minlength=column.size).numpy())
            for column, cells in zip(columns, tokens.T, strict=True)
        ]
    generator = rng.create_generator(seed, "token trial")
    indices, validation_count = split_subjects(subjects, generator)
    if not validation_count:
        return False
    rows = tokens[indices]
    network_gain = _measure_network_gain(columns, rows, validation_count, seed)
    mixture_gain = _measure_mixture_gain(columns, rows, validation_count, generator)
    return network_gain > mixture_gain + _MIN_GAIN_PER_COLUMN * len(columns)


def split_subjects(subjects: IntArray, generator: Generator) -> tuple[Tensor, int]:
    """Return shuffled row indices, and the number of the first ones that are for validation.

    A subject in both parts would reward the model that memorises it.
    """
    indices = torch.randperm(len(subjects), generator=generator)[:_MAX_ROW_COUNT]
    ranks, distinct = pd.factorize(subjects[indices.numpy()])
    is_validation = torch.from_numpy(ranks < len(distinct) // _VALIDATION_DIVISOR)
    return torch.cat([indices[is_validation], indices[~is_validation]]), int(is_validation.sum())


def _measure_network_gain(
    columns: Sequence[TokenColumn], rows: Tensor, validation_count: int, seed: int
) -> float:
    validation, train = rows[:validation_count], rows[validation_count:]
    with rng.fork_global_rng(seed, "token trial"):
        network = TokenNetwork(columns)
    # Its output layers start at zero, which makes the columns independent.
    initial_loss = compute_token_loss(network, validation)

    def get_batch(update: int) -> Tensor:
        return train[torch.arange(update * _BATCH_SIZE, (update + 1) * _BATCH_SIZE) % len(train)]

    optimizers, state = build_token_optimizers(network), StageState("trial", _UPDATE_COUNT)
    deque(train_token_network(network, optimizers, get_batch, state, seed), maxlen=0)
    return float(initial_loss - compute_token_loss(network, validation))


def _measure_mixture_gain(
    columns: Sequence[TokenColumn], rows: Tensor, validation_count: int, generator: Generator
) -> float:
    intervals = np.stack(
        [c.compute_quantile_intervals()[tokens] for c, tokens in zip(columns, rows.T, strict=True)],
        1,
    )
    low, high = torch.from_numpy(intervals).float().unbind(2)
    quantiles = low.lerp(high, rng.sample_uniform(low, generator))
    scores = torch.special.ndtri(quantiles).clamp(-RANK_BOUND, RANK_BOUND)
    validation, train = scores[:validation_count], scores[validation_count:]

    independent = validation.square().sum(1) / -2  # which omits the same constant
    return max(
        float((_compute_log_density(train, validation, count, generator) - independent).mean())
        for count in (1, max(2, len(train) // _ROWS_PER_CLUSTER))
    )


def _compute_log_density(
    train: Tensor, validation: Tensor, cluster_count: int, generator: Generator
) -> Tensor:
    clusters = partition_by_kmeans(train, cluster_count, generator.initial_seed())
    clusters = merge_small_clusters(train, clusters, _MIN_CLUSTER_SIZE)
    members = [train[indices] for indices in group_indices(clusters)]
    gaussians = FullGaussians(len(members), train.shape[1:])
    gaussians.fit(members, generator)
    log_weights = (clusters.bincount() / len(train)).log()
    return (gaussians.compute_log_density(validation, torch.zeros(())) + log_weights).logsumexp(1)
