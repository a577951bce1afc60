"""Partitioning of the data into clusters, once, before training.

Any partition is valid (DC-DPM, Corollary 3); a good one needs fewer sampling steps.
"""

from typing import Protocol

import torch
from torch import Tensor

from partita.runtime import rng

# k-means is fitted to a subset within these limits, and then assigns every sample.
_MAX_FIT_SAMPLE_COUNT = 50_000
_MAX_FIT_VALUE_COUNT = 2**24
# This overrides the limit on the number of values.
_MIN_FIT_SAMPLES_PER_CLUSTER = 4
_MAX_KMEANS_ITERATIONS = 50
_PCA_RANK = 32
_POWER_ITERATION_COUNT = 4
# The mean of a cluster or a class is estimated from at most this many samples.
_MAX_MEAN_SAMPLE_COUNT = 1024


class Samples(Protocol):
    """`N` samples that can be read in batches, such as a tensor, (N, ...)."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: Tensor, /) -> Tensor:
        """Read the samples at `indices`, (B,), as a batch, (B, ...)."""


def partition_by_kmeans(
    samples: Samples,
    cluster_count: int,
    seed: int,
    uses_pca: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """Cluster samples by k-means, and return the cluster index of each.

    Args:
        samples: The data.
        cluster_count: The number of clusters; it is limited to the number of distinct samples.
        seed: The seed of the subset, the principal axes and the initial centroids.
        uses_pca: Whether to cluster principal components instead of the values.
        indices: The indices of the samples to cluster; all by default.
    """
    from sklearn.cluster import KMeans

    if indices is None:
        indices = torch.arange(len(samples))
    if min(cluster_count, len(indices)) == 1:
        return torch.zeros_like(indices)
    generator = rng.create_generator(seed, "k-means")
    chunk_size = max(
        _MAX_FIT_VALUE_COUNT // samples[indices[:1]].numel(),
        _MIN_FIT_SAMPLES_PER_CLUSTER * cluster_count,
    )
    permutation = torch.randperm(len(indices), generator=generator)
    subset = samples[indices[permutation[: min(chunk_size, _MAX_FIT_SAMPLE_COUNT)]]].flatten(1)
    axes = compute_principal_axes(subset, _PCA_RANK, generator) if uses_pca else None

    def project_values(values: Tensor) -> Tensor:
        return values if axes is None else values @ axes

    subset = project_values(subset)
    # A random projection serves as a hash of each sample.
    distinct_count = len((subset @ torch.randn(subset.shape[1], generator=generator)).unique())
    kmeans = KMeans(
        min(cluster_count, distinct_count),
        max_iter=_MAX_KMEANS_ITERATIONS,
        random_state=seed % 2**32,
    ).fit(subset.numpy())
    chunks = (project_values(samples[chunk].flatten(1)) for chunk in indices.split(chunk_size))
    return torch.cat([torch.from_numpy(kmeans.predict(chunk.numpy())) for chunk in chunks]).long()


def merge_labels(samples: Samples, labels: Tensor, cluster_count: int) -> Tensor:
    """Merge the classes into `cluster_count` clusters, by agglomerative clustering of their means.

    `labels` has each sample's class index, (N,), and the result has its cluster index, (N,).
    """
    from sklearn.cluster import AgglomerativeClustering

    means = _estimate_means(samples, labels)
    if cluster_count >= len(means):
        return labels
    class_clusters = AgglomerativeClustering(cluster_count).fit_predict(means.numpy())
    return torch.from_numpy(class_clusters)[labels]


def split_labels(
    samples: Samples, labels: Tensor, cluster_count: int, seed: int, uses_pca: bool
) -> Tensor:
    """Split each class by k-means, in proportion to its size, into about `cluster_count` in total.

    `labels` has each sample's class index, (N,), and the result has its cluster index, (N,).
    """
    clusters = torch.empty_like(labels)
    offset = 0
    for indices in group_indices(labels):
        split_count = max(1, round(cluster_count * len(indices) / len(labels)))
        subclusters = partition_by_kmeans(samples, split_count, seed, uses_pca, indices)
        clusters[indices] = offset + subclusters
        offset += split_count
    return clusters


def merge_small_clusters(
    samples: Samples,
    clusters: Tensor,
    min_size: int,
    labels: Tensor | None = None,
    subjects: Tensor | None = None,
) -> Tensor:
    """Merge each cluster of fewer than `min_size` subjects into the one with the nearest mean.

    A saved model stores each cluster's mean, which would disclose the samples of a small cluster.

    Args:
        samples: The data.
        clusters: Each sample's cluster ID, (N,).
        min_size: The minimum number of subjects in a cluster.
        labels: Each sample's class index, (N,). A cluster of the same class is preferred, so that
            a partition that refines the classes still does.
        subjects: Each sample's subject index, (N,). By default each sample is a subject.

    Returns:
        Each sample's cluster index, consecutive from 0, (N,).
    """
    clusters = clusters.unique(return_inverse=True)[1]
    if subjects is None:
        subjects = torch.arange(len(clusters))
    sizes = count_subjects(clusters, subjects).float()
    if sizes.min() >= min_size:
        return clusters
    members = [set(subjects[indices].tolist()) for indices in group_indices(clusters)]
    means = _estimate_means(samples, clusters)
    destinations = torch.arange(len(sizes))
    cluster_labels = torch.zeros_like(destinations)
    if labels is not None:
        cluster_labels[clusters] = labels
    # An infinite size marks a cluster that has been merged into another.
    while sizes.isfinite().sum() > 1 and sizes.min() < min_size:
        source = int(sizes.argmin())
        source_size = float(sizes[source])
        sizes[source] = torch.inf
        is_candidate = sizes.isfinite()
        is_same_class = is_candidate & (cluster_labels == cluster_labels[source])
        if is_same_class.any():
            is_candidate = is_same_class
        distances = (means - means[source]).norm(dim=1).where(is_candidate, torch.inf)
        nearest = int(distances.argmin())
        members[nearest] |= members[source]
        sizes[nearest] = len(members[nearest])
        means[nearest].lerp_(means[source], source_size / float(sizes[nearest]))
        destinations[destinations == source] = nearest
    return destinations[clusters].unique(return_inverse=True)[1]


def merge_into_nearest(samples: Samples, clusters: Tensor, is_retained: Tensor) -> Tensor:
    """Merge each cluster that is not retained into the retained one with the nearest mean.

    `clusters` is (N,) and `is_retained` is (K,). The result, (N,), indexes the retained clusters.
    """
    means = _estimate_means(samples, clusters)
    nearest = torch.cdist(means, means[is_retained]).argmin(1)
    nearest[is_retained] = torch.arange(int(is_retained.sum()))
    return nearest[clusters]


def count_subjects(keys: Tensor, subjects: Tensor) -> Tensor:
    """Count the distinct `subjects`, (N,), of each integer up to the maximum of `keys`, (N,)."""
    stride = int(subjects.max()) + 1
    return ((keys * stride + subjects).unique() // stride).bincount()


def group_indices(keys: Tensor) -> tuple[Tensor, ...]:
    """Return, for each integer from 0 to the maximum of `keys`, (N,), the indices that have it."""
    return keys.argsort(stable=True).split(keys.bincount().tolist())


def compute_principal_axes(values: Tensor, rank: int, generator: torch.Generator) -> Tensor:
    """Approximate the principal subspace of `values`, (N, D), by subspace iteration.

    `torch.pca_lowrank` does the same, but takes no generator.

    Returns:
        Orthonormal columns, (D, min(`rank`, N, D)).
    """
    centered = values - values.mean(0)
    axes = torch.randn(values.shape[1], min(rank, *values.shape), generator=generator)
    for _ in range(_POWER_ITERATION_COUNT):
        axes = torch.linalg.qr(centered.T @ (centered @ axes)).Q
    return axes


def _estimate_means(samples: Samples, keys: Tensor) -> Tensor:
    """Estimate the mean of the flattened samples that have each key, (K, D)."""
    subsets = (indices[:_MAX_MEAN_SAMPLE_COUNT] for indices in group_indices(keys))
    return torch.stack([samples[indices].flatten(1).mean(0) for indices in subsets])
