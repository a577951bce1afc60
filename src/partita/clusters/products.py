"""Grouped matrix multiplication: each row of a batch times its cluster's matrix."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from partita.clusters.gaussians import LinearMap
from partita.clusters.partition import group_indices

# A function of the matrices and the rows, with the matrices in the layout that it takes.
type _Product = tuple[Callable[[Tensor, Tensor], Tensor], Tensor]

# Above this width, the tiles' padding costs a CPU more than one product for each cluster does.
_MAX_TILED_WIDTH = 160


def build_cluster_maps(cluster: Tensor, matrices: Tensor) -> tuple[LinearMap, LinearMap]:
    """Build the maps `x_b ↦ x_b M_k` and `x_b ↦ x_b M_kᵀ` on rows, (B, D), with `k = cluster[b]`.

    Args:
        cluster: Each row's cluster index, (B,).
        matrices: Each cluster's matrix `M_k`, (K, D, D).
    """
    if cluster.is_cpu and matrices.shape[1] > _MAX_TILED_WIDTH:
        multiply, matrices = _build_looped_product(cluster, matrices)
    else:
        multiply, matrices = _build_tiled_product(cluster, matrices)
    return partial(multiply, matrices), partial(multiply, matrices.mT)


def _build_tiled_product(cluster: Tensor, matrices: Tensor) -> _Product:
    """Gather the rows into padded tiles of one cluster each, for a single batched product."""
    device = cluster.device
    cluster_count = len(matrices)
    row_indices = torch.arange(len(cluster), device=device)
    tile_size = max(1, len(cluster) // cluster_count)
    sorted_cluster, order = cluster.sort(stable=True)
    row_starts = torch.searchsorted(sorted_cluster, torch.arange(cluster_count + 1, device=device))
    tiles_per_cluster = (row_starts.diff() + tile_size - 1) // tile_size
    tile_ends = tiles_per_cluster.cumsum(0)
    if cluster.is_cpu and not torch.compiler.is_compiling():
        tile_count = int(tile_ends[-1])
    else:  # an upper bound: reading the count would synchronise a GPU or break a compiled graph
        tile_count = len(cluster) // tile_size + cluster_count
    tile_indices = torch.arange(tile_count, device=device)
    tile_clusters = torch.searchsorted(tile_ends[:-1], tile_indices, right=True)
    offsets = (tile_ends - tiles_per_cluster) * tile_size - row_starts[:-1]
    row_to_slot = row_indices.index_copy(0, order, row_indices + offsets[sorted_cluster])
    slot_to_row = row_indices.new_zeros(tile_count * tile_size)
    slot_to_row = slot_to_row.index_copy(0, row_to_slot, row_indices)

    def multiply(matrices: Tensor, values: Tensor) -> Tensor:
        tiles = values.index_select(0, slot_to_row).unflatten(0, (tile_count, tile_size))
        return (tiles @ matrices).flatten(0, 1).index_select(0, row_to_slot)

    return multiply, matrices.index_select(0, tile_clusters)


def _build_looped_product(cluster: Tensor, matrices: Tensor) -> _Product:
    """Sort the rows by cluster, for one product for each cluster."""
    groups = group_indices(cluster)
    sizes = [len(indices) for indices in groups]
    order = torch.cat(groups)
    inverse_order = order.argsort()

    def multiply(matrices: Tensor, values: Tensor) -> Tensor:
        pairs = zip(values.index_select(0, order).split(sizes), matrices, strict=False)
        return torch.cat([rows @ matrix for rows, matrix in pairs]).index_select(0, inverse_order)

    return multiply, matrices
