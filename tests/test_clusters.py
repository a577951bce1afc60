"""Partitioning, the clusters' Gaussians and the grouped matrix product."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dctn
from torch.distributions import MultivariateNormal

from partita.clusters import partition
from partita.clusters.full import FullGaussians
from partita.clusters.products import build_cluster_maps
from partita.clusters.spectral import SpectralGaussians
from partita.runtime import rng


def make_blobs(count=400, width=2):
    """Return points in four narrow blobs, which form two close pairs, and their blob indices."""
    labels = torch.arange(count) % 4
    centers = torch.tensor([0.0, 2, 20, 22])[labels, None]
    return centers + 0.1 * torch.randn(count, width, generator=rng.create_generator(0)), labels


def assert_same_partition(actual, expected):
    assert torch.equal(actual[:, None] == actual, expected[:, None] == expected)


@pytest.mark.parametrize("uses_pca", [False, True])
def test_kmeans_recovers_blobs(uses_pca):
    points, labels = make_blobs(width=50)
    assert_same_partition(partition.partition_by_kmeans(points, 4, 0, uses_pca), labels)


def test_merge_labels_merges_nearest_classes():
    points, labels = make_blobs()
    assert_same_partition(partition.merge_labels(points, labels, 2), labels // 2)


def test_split_labels_recovers_blobs_within_classes():
    points, labels = make_blobs()
    assert_same_partition(partition.split_labels(points, labels % 2, 4, 0, uses_pca=False), labels)


def test_small_cluster_merges_into_nearest():
    points, labels = make_blobs()
    clusters = labels.where(torch.arange(400) != 2, 9)
    assert_same_partition(partition.merge_small_clusters(points, clusters, 10), labels)


@given(st.lists(st.integers(0, 30), min_size=12, max_size=120), st.integers(1, 12))
def test_merge_small_clusters_enforces_min_size_without_splitting(cluster_ids, min_size):
    clusters = torch.tensor(cluster_ids)
    merged = partition.merge_small_clusters(make_blobs(len(clusters))[0], clusters, min_size)
    assert merged.bincount().min() >= min_size
    assert all(len(merged[clusters == k].unique()) == 1 for k in clusters.unique())


@pytest.mark.parametrize(("width", "rank"), [(3, 384), (40, 384), (12, 5)])
def test_full_gaussians_samples_match_fitted_moments(width, rank):
    generator = rng.create_generator(0)
    factors = torch.randn(2, 2, width, generator=generator)
    clusters = []
    for k in range(2):
        signal = k + torch.randn(20_000, 2, generator=generator) @ factors[k]
        clusters.append(signal + (0.3 + 0.2 * k) * torch.randn(20_000, width, generator=generator))
    gaussians = FullGaussians(2, (width,), rank)
    gaussians.fit(clusters, generator)
    cluster = torch.arange(60_000) % 2
    samples = gaussians.select(cluster).sample(torch.tensor(0.5), generator)
    for k, rows in enumerate(clusters):
        expected = rows.T.cov() + 0.25 * torch.eye(width)
        torch.testing.assert_close(samples[cluster == k].mean(0), rows.mean(0), atol=0.08, rtol=0)
        assert (samples[cluster == k].T.cov() - expected).norm() < 0.04 * expected.norm()


@pytest.mark.parametrize(
    ("gaussians_type", "shape"),
    [(FullGaussians, (3,)), (FullGaussians, (400,)), (SpectralGaussians, (2, 3, 4))],
)
def test_select_returns_new_parameters_after_refit(gaussians_type, shape):
    old_data, noise = torch.randn(2, 2, 20, *shape, generator=rng.create_generator(0))
    new_data = 5 + 3 * noise
    cluster = torch.tensor([1, 0, 1])
    refitted = gaussians_type(2, shape)
    refitted.fit(list(old_data), rng.create_generator(1))
    refitted.select(cluster)
    refitted.create_cached_selector()(cluster)
    reference = gaussians_type(2, shape)
    for gaussians in (refitted, reference):
        gaussians.fit(list(new_data), rng.create_generator(1))

    expected = reference.select(cluster)
    for select in (refitted.select, refitted.create_cached_selector()):
        actual = select(cluster)
        torch.testing.assert_close(actual.mean, new_data.mean(1)[cluster])
        torch.testing.assert_close(actual.eigenvalues, expected.eigenvalues)
        torch.testing.assert_close(actual.to_basis(actual.mean), expected.to_basis(actual.mean))


@pytest.mark.parametrize("sigma", [torch.tensor(2.0), torch.full((400,), 2.0)])
def test_log_density_matches_multivariate_normal(sigma):
    points, labels = make_blobs(width=6)
    points = points.cumsum(1) / 4
    clusters = [points[indices] * (1 + indices[0]) for indices in partition.group_indices(labels)]
    gaussians = FullGaussians(4, (6,))
    gaussians.fit(clusters, rng.create_generator(0))
    covariances = gaussians.axes * (gaussians.eigenvalues[:, None, :6] + 4) @ gaussians.axes.mT
    expected = MultivariateNormal(gaussians.mean, covariances).log_prob(points[:, None])
    actual = gaussians.compute_log_density(points, sigma)
    torch.testing.assert_close(actual.log_softmax(1), expected.log_softmax(1), atol=1e-3, rtol=1e-4)


def test_shrinkage_gives_full_rank_with_fewer_rows_than_columns():
    rows = torch.randn(20, 60, generator=rng.create_generator(0))
    gaussians = FullGaussians(1, (60,))
    gaussians.fit([rows], rng.create_generator(1))
    assert gaussians.eigenvalues[0, :60].min() > 0.08


def test_spectral_basis_matches_scipy_dct():
    images = torch.randn(30, 1, 5, 8, generator=rng.create_generator(0))
    gaussians = SpectralGaussians(1, (1, 5, 8))
    gaussians.fit([images], rng.create_generator(1))
    batch = gaussians.select(torch.zeros(30, dtype=int))
    expected = torch.from_numpy(dctn(images.numpy(), axes=(2, 3), norm="ortho"))
    torch.testing.assert_close(batch.to_basis(images), expected * gaussians.colours)
    torch.testing.assert_close(batch.from_basis(batch.to_basis(images)), images)
    torch.testing.assert_close(gaussians.eigenvalues[0], expected.var(0, correction=0))


@given(st.lists(st.integers(0, 6), min_size=1, max_size=60), st.sampled_from([3, 161]))
def test_cluster_maps_multiply_each_row_by_its_matrix(cluster_indices, width):
    cluster = torch.tensor(cluster_indices)
    generator = rng.create_generator(0)
    matrices = torch.randn(7, width, width, generator=generator).double()
    rows = torch.randn(len(cluster), width, generator=generator).double()
    multiply, multiply_transposed = build_cluster_maps(cluster, matrices)
    row_matrices = matrices[cluster]
    torch.testing.assert_close(multiply(rows), torch.einsum("bi,bij->bj", rows, row_matrices))
    torch.testing.assert_close(
        multiply_transposed(rows), torch.einsum("bi,bji->bj", rows, row_matrices)
    )


def test_cluster_maps_compile_to_one_graph():
    cluster = torch.arange(20) ** 2 % 7
    rows = torch.randn(20, 3, generator=rng.create_generator(0))
    matrices = torch.arange(7.0)[:, None, None] * torch.eye(3)
    compiled = torch.compile(
        lambda: build_cluster_maps(cluster, matrices)[0](rows), backend="eager", fullgraph=True
    )
    torch.testing.assert_close(compiled(), cluster[:, None] * rows)
