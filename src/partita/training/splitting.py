"""The split of a data set into training and held-out subjects."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from partita.data.dataset import Dataset
from partita.denoiser.config import Holdout
from partita.runtime import rng


def split_holdout(
    dataset: Dataset, clusters: Tensor, holdout: Holdout, seed: int
) -> tuple[Tensor, Tensor]:
    """Return the training indices and the held-out indices, stratified by `clusters`, (N,).

    No subject is in both, and neither has duplicates. Each lists one sample of every subject
    before the second of any, so that a prefix covers as many subjects as possible.
    """
    _, first_indices, subjects = map(
        torch.from_numpy, np.unique(dataset.subjects, return_index=True, return_inverse=True)
    )
    count, fraction = len(first_indices), holdout.fraction
    if holdout.max_count is not None:
        fraction = min(fraction, holdout.max_count / count)
    shuffled = torch.randperm(count, generator=rng.create_generator(seed, "held-out"))
    subject_order = shuffled[clusters[first_indices[shuffled]].argsort(stable=True)]
    ranks = subject_order.argsort()[subjects]
    is_held_out = (torch.arange(count + 1, dtype=torch.float64) * fraction).floor().diff() > 0
    # Every cluster keeps its first subject for training, however small it is.
    first_ranks = torch.full((int(clusters.max()) + 1,), count - 1)
    is_held_out[first_ranks.scatter_reduce(0, clusters, ranks, "amin")] = False

    indices = select_distinct_indices(dataset, clusters)
    occurrences = pd.Series(indices.numpy()).groupby(subjects[indices].numpy()).cumcount()
    order = indices[(count * torch.tensor(occurrences.to_numpy()) + ranks[indices]).argsort()]
    return order[~is_held_out[ranks[order]]], order[is_held_out[ranks[order]]]


def select_distinct_indices(dataset: Dataset, clusters: Tensor) -> Tensor:
    """Return the index of the first of each subject's duplicates, in each class and cluster."""
    keys = torch.stack([dataset.subjects, dataset.duplicates, dataset.labels, clusters], 1)
    return torch.from_numpy(np.flatnonzero(~pd.DataFrame(keys.numpy()).duplicated()))
