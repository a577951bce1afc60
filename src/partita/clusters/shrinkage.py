"""Shrinkage of the means and variances of small clusters of wide rows.

Most of such a cluster's mean is the noise of its own rows, which its samples would then resemble.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from partita.clusters.partition import compute_principal_axes

# Clusters differ freely along this many principal axes.
_AXIS_COUNT = 12
# Any further difference in a column is kept if it is this many standard errors from 0.
_MEAN_THRESHOLD = 2
# The weight of the pooled variances, as a number of rows.
_VARIANCE_PSEUDOCOUNT = 30


def shrink_clusters(
    clusters: Sequence[Tensor], labels: Sequence[Tensor], generator: torch.Generator
) -> list[Tensor]:
    """Shift and scale each cluster's rows, (N_k, D), to have shrunk means and variances.

    `labels` are the rows' class indices, (N_k,). Differences between classes are not shrunk.
    """
    rows, classes = torch.cat(list(clusters)), torch.cat(list(labels))
    class_sums = rows.new_zeros(int(classes.max()) + 1, rows.shape[1]).index_add_(0, classes, rows)
    class_means = class_sums / classes.bincount().clamp_min(1)[:, None]
    axes = compute_principal_axes(rows, _AXIS_COUNT, generator)
    deviations = [members - members.mean(0) for members in clusters]
    pooled_variances = torch.cat(deviations).square().mean(0).clamp_min(1e-12)

    shrunk = []
    for members, member_labels, centered in zip(clusters, labels, deviations, strict=True):
        offset = members.mean(0) - class_means[member_labels].mean(0)
        remainder = offset - axes @ (offset @ axes)
        squared_scores = len(members) * remainder.square() / pooled_variances
        noise = remainder * (_MEAN_THRESHOLD**2 / squared_scores).square().clamp_max(1)
        variances = centered.square().mean(0).clamp_min(1e-12)
        weight = _VARIANCE_PSEUDOCOUNT / (len(members) + _VARIANCE_PSEUDOCOUNT)
        scales = (variances.lerp(pooled_variances, weight) / variances).sqrt()
        shrunk.append(members.mean(0) - noise + centered * scales)
    return shrunk
