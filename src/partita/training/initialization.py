"""The model that training starts from: a mixture of Gaussians, and a new or pretrained network."""

import torch
from torch import Tensor

from partita.clusters.partition import group_indices
from partita.clusters.shrinkage import shrink_clusters
from partita.data.dataset import Dataset
from partita.denoiser.denoiser import Denoiser
from partita.nets.custom import CustomModule
from partita.runtime import rng
from partita.settings import Settings
from partita.training.checkpoint import Checkpoint
from partita.training.partitioning import EncodedSamples
from partita.training.regression import fit_regressor
from partita.training.resolver import resolve_config
from partita.training.sources import Source
from partita.training.splitting import select_distinct_indices
from partita.training.stages.solver import initialize_solver

# The Gaussians are fitted to at most about this many values and samples in all.
_MAX_FITTED_VALUES = 2**26
_MAX_FITTED_SAMPLES = 200_000
_MIN_SAMPLES_PER_CLUSTER = 64
_MAX_NULL_CLUSTER_SAMPLES = 2048


def create_initial_checkpoint(
    dataset: Dataset,
    settings: Settings,
    clusters: Tensor,
    train_indices: Tensor,
    device: torch.device,
    world_size: int = 1,
    source: Source | None = None,
    module: CustomModule | None = None,
) -> Checkpoint:
    """Resolve the configuration, and fit the prior and the Gaussians on the CPU.

    Only the samples at `train_indices` shape the Gaussians. See `resolve_config` for the rest.
    """
    cluster_count = int(clusters.max()) + 1
    max_total = min(_MAX_FITTED_VALUES // dataset.codec.space.value_count, _MAX_FITTED_SAMPLES)
    max_per_cluster = max(_MIN_SAMPLES_PER_CLUSTER, max_total // cluster_count)
    generator = rng.create_generator(settings.seed, "gaussians")
    encoded = EncodedSamples(dataset, generator)
    cluster_indices = [
        train_indices[members[:max_per_cluster]]
        for members in group_indices(clusters[train_indices])
    ]
    cluster_samples = [encoded[indices] for indices in cluster_indices]
    config = resolve_config(
        settings, dataset, clusters, cluster_samples, device, world_size, source
    )

    denoiser = Denoiser(config, torch.device("cpu"), module)
    distinct_indices = select_distinct_indices(dataset, clusters)
    denoiser.prior.fit(clusters[distinct_indices], dataset.labels[distinct_indices])
    signals = [denoiser.process.signal(samples) for samples in cluster_samples]
    if config.space.is_sparse:
        labels = [dataset.labels[indices] for indices in cluster_indices]
        signals = shrink_clusters(signals, labels, generator)
    subjects = [dataset.subjects[indices] for indices in cluster_indices]
    # These are encoded even if unused, as a seed's Gaussians depend on the generator's state.
    null_count = min(max_per_cluster * cluster_count, _MAX_NULL_CLUSTER_SAMPLES)
    order = torch.randperm(len(train_indices), generator=generator)
    null_indices = train_indices[order[:null_count]]
    null_signal = denoiser.process.signal(encoded[null_indices])
    if config.has_null_condition:
        # The null cluster repeats the others' samples, so the offset gives it a split of its own.
        null_subjects = dataset.subjects[null_indices] + dataset.subjects.max() + 1
        denoiser.gaussians.fit([*signals, null_signal], generator, [*subjects, null_subjects])
    else:
        denoiser.gaussians.fit(signals, generator, subjects)
    if denoiser.label_head is not None:
        denoiser.label_head.gaussians.fit(signals, generator, subjects)
    if denoiser.regressor is not None:
        fit_regressor(denoiser.regressor, dataset, train_indices, settings)
    if denoiser.fitted is not None:
        initialize_solver(denoiser)
    if source is not None:
        source.copy_weights(denoiser)
    return Checkpoint.capture(denoiser, None, clusters, {})
