"""Assignment of a data set's samples to clusters, as the settings request."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from partita.clusters import partition
from partita.data.dataset import Dataset
from partita.data.formats.arrays import ARRAY_SUFFIXES, read_arrays
from partita.data.privacy import MIN_SUBJECT_COUNT
from partita.errors import PartitaError
from partita.runtime import rng
from partita.settings import Settings
from partita.training.defaults import get_defaults


@dataclass(frozen=True)
class EncodedSamples:
    """A view of `dataset` that encodes the samples as they are indexed."""

    dataset: Dataset
    generator: Generator

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, indices: Tensor) -> Tensor:
        return self.dataset.codec.encode(self.dataset.compact[indices], self.generator)


class _DenseSamples(EncodedSamples):
    """Positions within bins are close to noise, so they do not count toward a distance."""

    def __getitem__(self, indices: Tensor) -> Tensor:
        x, space = super().__getitem__(indices), self.dataset.codec.space
        return x[:, : space.dense_count] if space.vocabulary and space.dense_count else x


def assign_clusters(dataset: Dataset, settings: Settings) -> Tensor:
    """Return each sample's cluster index, (N,). No cluster is below `smallest_cluster`."""
    min_size = settings.smallest_cluster
    if dataset.subject_count < min_size:
        raise PartitaError(
            f"The data has {len(dataset)} samples of {dataset.subject_count} distinct subjects; "
            f"expected at least smallest_cluster={min_size} subjects, as a model of fewer would "
            f"disclose them. Add data or, if disclosure is acceptable, lower `smallest_cluster`."
        )
    samples = _DenseSamples(dataset, rng.create_generator(settings.seed, "partition"))
    if settings.assignment is None:
        clusters = _compute_partition(samples, settings)
    else:
        clusters = _read_assignment(settings.assignment, settings, len(dataset))
    return partition.merge_small_clusters(
        samples, clusters, min_size, dataset.labels, dataset.subjects
    )


def merge_rare_classes(dataset: Dataset, settings: Settings) -> Dataset:
    """Merge each class of fewer than `smallest_cluster` subjects into the nearest one.

    A merged class takes the name that most of its subjects have. If that is too few, it is merged
    again, and if no class has enough, the data becomes unlabelled.
    """
    min_size, subjects = settings.smallest_cluster, dataset.subjects
    sizes = partition.count_subjects(dataset.labels, subjects)
    if len(sizes) < 2 or sizes.min() >= min_size:
        return dataset
    min_name_size = min(MIN_SUBJECT_COUNT, min_size)
    if sizes.max() < min_name_size:
        note = f"ignored the labels, as no class has {min_name_size} subjects"
        labels = torch.zeros_like(dataset.labels)
        return replace(dataset, labels=labels, classes=[], notes=[*dataset.notes, note])

    samples = _DenseSamples(dataset, rng.create_generator(settings.seed, "classes"))
    labels = partition.merge_small_clusters(samples, dataset.labels, min_size, subjects=subjects)
    members = [dataset.labels[rows].unique() for rows in partition.group_indices(labels)]
    name_indices = torch.stack([indices[sizes[indices].argmax()] for indices in members])
    is_retained = sizes[name_indices] >= min_name_size
    if not is_retained.all():
        labels = partition.merge_into_nearest(samples, labels, is_retained)
    classes = [dataset.classes[index] for index in name_indices[is_retained].tolist()]
    merged_count = len(dataset.classes) - len(classes)
    note = f"merged {merged_count} classes of under {min_size} subjects into their nearest"
    return replace(dataset, labels=labels, classes=classes, notes=[*dataset.notes, note])


def read_indices(source: str | list[Any]) -> Tensor:
    """Convert arbitrary names, from a list, an array file or lines of text, to indices from 0."""
    if not isinstance(source, str):
        names = np.array(source)
    elif source.endswith(ARRAY_SUFFIXES):
        names = read_arrays(Path(source))[0]
    else:
        lines = Path(source).read_text("utf-8-sig", "replace").splitlines()
        names = np.array([line.strip() for line in lines if line.strip()])
    return torch.from_numpy(np.unique(names, return_inverse=True)[1].reshape(names.shape))


def _read_assignment(assignment: str | list[int], settings: Settings, sample_count: int) -> Tensor:
    if settings.partition is not None or settings.clusters is not None:
        raise PartitaError("`assignment` sets the clusters. Omit `clusters` and `partition`.")
    clusters = read_indices(assignment).flatten()
    if len(clusters) != sample_count:
        raise PartitaError(
            f"`assignment` must have {sample_count} entries, one for each sample; "
            f"got {len(clusters)}."
        )
    return clusters


def _compute_partition(samples: EncodedSamples, settings: Settings) -> Tensor:
    dataset, method, count = samples.dataset, settings.partition, settings.clusters
    defaults = get_defaults(dataset.codec.space)
    if not dataset.classes and (count == "labels" or method in ("coarse-labels", "split-labels")):
        option = "clusters=labels" if count == "labels" else f"partition={method}"
        raise PartitaError(
            f"{option} requires labels: a --label column, or a subdirectory for each class."
        )
    if (count == "labels" and method is not None) or (count is None and method == "coarse-labels"):
        raise PartitaError(f"partition={method} requires a number for `clusters`; got {count}.")
    if count == "labels":
        return dataset.labels
    if count is None:
        count = defaults.choose_cluster_count(dataset.subject_count)
        if method is None and dataset.classes:
            method = "split-labels"

    if method == "coarse-labels":
        return partition.merge_labels(samples, dataset.labels, count)
    if method == "split-labels":
        labels = dataset.labels
        return partition.split_labels(samples, labels, count, settings.seed, defaults.uses_pca)
    uses_pca = defaults.uses_pca if method is None else method == "pca-kmeans"
    return partition.partition_by_kmeans(samples, count, settings.seed, uses_pca)
