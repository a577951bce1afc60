"""Detection of images that are exact, re-encoded or resized copies of each other.

Each image is compared with only its nearest neighbours in a k-d tree, so the cost is O(N log N).
"""

import hashlib

import numpy as np
import pandas as pd
import scipy  # it imports each subpackage on first use, so sampling does not wait for these
import torch

from partita.data.images.allocation import split_chunks

# Compression and resampling barely change a thumbnail. Smaller images must be exactly equal.
_THUMBNAIL_SIDE = 8
_MAX_THUMBNAIL_CHANNELS = 3
# The tree indexes this many of the lowest frequencies along each axis.
_INDEXED_FREQUENCY_COUNT = 3
_NEIGHBOR_COUNT = 24
# The limit on the distance between copies, as a fraction of the thumbnail's contrast.
_MAX_RELATIVE_DISTANCE = 0.35
# The same limit as a fraction of the distance to the farthest of the neighbours, so that densely
# sampled simple shapes are not chained into one group.
_MAX_NEIGHBOR_DISTANCE_RATIO = 0.2
# Images that share a layout but not their detail agree in about half of their coefficients' signs.
_MIN_SIGN_AGREEMENT = 0.75


def hash_images(images: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash, (N,), of the bytes of each of `images`, (N, H, W, C)."""
    digests = b"".join(hashlib.sha256(image.tobytes()).digest()[:8] for image in images)
    return np.frombuffer(digests, np.int64)


def group_duplicates(images: np.ndarray) -> np.ndarray:
    """Return the group index, (N,), of each of `images`, (N, H, W, C), in order of appearance."""
    groups, _ = pd.factorize(hash_images(images))
    _, distinct_indices = np.unique(groups, return_index=True)
    if min(images.shape[1:3]) < _THUMBNAIL_SIDE or len(distinct_indices) < 2:
        return groups
    pairs = _find_near_pairs(_compute_spectra(images, distinct_indices))
    graph = scipy.sparse.coo_array(
        (np.ones(len(pairs)), pairs.T), shape=(len(distinct_indices),) * 2
    )
    _, components = scipy.sparse.csgraph.connected_components(graph, directed=False)
    return pd.factorize(components[groups])[0]


def _compute_spectra(images: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the orthonormal DCT of the thumbnails at `indices`, (B, side, side, channels).

    The channel axis is transformed too, so its index 0 is the brightness.
    """
    shape = (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE, min(images.shape[3], _MAX_THUMBNAIL_CHANNELS))
    spectra = np.empty((len(indices), *shape), np.float32)
    for chunk in split_chunks(len(indices), images[0].size):
        pixels = torch.from_numpy(images[indices[chunk]].astype(np.float32))
        thumbnails = torch.nn.functional.adaptive_avg_pool3d(pixels, shape)
        spectra[chunk] = scipy.fft.dctn(thumbnails.numpy(), axes=(1, 2, 3), norm="ortho")
    return spectra


def _find_near_pairs(spectra: np.ndarray) -> np.ndarray:
    """Return the indices of pairs of near duplicates, (P, 2)."""
    count = len(spectra)
    keys = spectra[:, :_INDEXED_FREQUENCY_COUNT, :_INDEXED_FREQUENCY_COUNT, 0].reshape(count, -1)
    # An approximate search still finds a copy, which is far nearer than the other neighbours.
    _, neighbors = scipy.spatial.KDTree(keys).query(keys, min(_NEIGHBOR_COUNT, count), eps=2)
    spectra = spectra.reshape(count, _THUMBNAIL_SIDE**2, -1)
    pairs = []
    for chunk in split_chunks(count, _NEIGHBOR_COUNT * spectra[0].size):
        queries, candidates = spectra[chunk, None], spectra[neighbors[chunk]]
        distances = np.linalg.norm(candidates - queries, axis=(2, 3))
        contrasts = np.linalg.norm(queries[:, :, 1:], axis=(2, 3))
        sign_agreement = ((candidates[..., 0] > 0) == (queries[..., 0] > 0)).mean(2)
        rows, columns = np.nonzero(
            (distances < _MAX_RELATIVE_DISTANCE * contrasts)
            & (distances < _MAX_NEIGHBOR_DISTANCE_RATIO * distances.max(1, keepdims=True))
            & (sign_agreement >= _MIN_SIGN_AGREEMENT)
        )
        pairs.append(np.column_stack([chunk.start + rows, neighbors[chunk][rows, columns]]))
    return np.concatenate(pairs)
