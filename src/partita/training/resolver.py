"""From the request, the data and the hardware to a `ModelConfig` with nothing left undecided."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from msgspec.structs import replace
from torch import Tensor

from partita.data.dataset import Dataset
from partita.data.space import Space
from partita.denoiser.config import (
    FORMAT_VERSION,
    Architecture,
    DistillationConfig,
    Holdout,
    ModelConfig,
    TrainingConfig,
)
from partita.errors import PartitaError
from partita.priors.categorical import CategoricalPrior
from partita.recipes import get_recipe
from partita.runtime.hardware import estimate_flops, has_bfloat16, is_bfloat16_faster
from partita.settings import AdoptedShape, CustomShape, MLPShape, NetworkShape, Settings, UNetShape
from partita.training.defaults import get_defaults
from partita.training.noise import measure_sigma_range, resolve_process
from partita.training.regression import needs_regressor
from partita.training.sources import Source
from partita.training.stages import STAGES
from partita.training.stages.distillation import DistillationStage

_HOLDOUT_FRACTION = 0.1
_LEARNING_RATES = {"muon": 3e-3, "adam": 1e-3}
_LABEL_NETWORK_HEADS_SHARE = 0.5
_STUDENT_RATE_FRACTION = 0.5
_ACCELERATOR_STUDENT_BATCH_FACTOR = 8


def resolve_holdout(settings: Settings, space: Space) -> Holdout:
    if settings.held_out is not None:
        return Holdout(settings.held_out, max_count=None)
    return Holdout(_HOLDOUT_FRACTION, get_defaults(space).max_holdout_count)


def resolve_config(
    settings: Settings,
    dataset: Dataset,
    clusters: Tensor,
    cluster_samples: Sequence[Tensor],
    device: torch.device,
    world_size: int,
    source: Source | None = None,
) -> ModelConfig:
    """Make every choice that `settings` leave open.

    Args:
        settings: The request.
        dataset: The training data.
        clusters: Each sample's cluster index, (N,).
        cluster_samples: Encoded training samples of each cluster.
        device: The device of each process.
        world_size: The number of processes.
        source: The pretrained network, if there is one.
    """
    space, recipe = dataset.codec.space, get_recipe(settings.recipe)
    defaults = get_defaults(space)
    cluster_count = len(cluster_samples)
    training = _resolve_training(settings, dataset, device, world_size)
    is_conditional = _resolve_conditional(settings, dataset, clusters, cluster_count)

    # A budget of updates is treated as the default time.
    seconds = 60 * (settings.minutes or defaults.minutes)
    flop_count = world_size * estimate_flops(device) * seconds
    network = settings.network or defaults.choose_network(len(dataset), flop_count)
    architecture = Architecture(
        network=network,
        preconditioning=recipe.get_preconditioning(space, isinstance(network, CustomShape)),
        covariance=defaults.covariance,
        time_span=recipe.get_time_span(settings.process),
        precision=settings.precision or _choose_precision(network, space, training, device),
        is_conditional=is_conditional,
        variance_head=settings.heads.variance,
        has_label_network=cluster_count > 1 and settings.heads.label_network == "separate",
        corrections=tuple(name for name in training.stages if STAGES[name].is_correction),
        fitted_solver="correction" if "solver" in training.stages else None,
        has_regressor=needs_regressor(dataset),
    )

    # A cluster's Gaussian ignores the class and the tokens, so the chain must start before their
    # effect is visible.
    has_dense_tokens = space.vocabulary is not None and space.dense_count > 0
    must_hide_class = (is_conditional or has_dense_tokens) and recipe.fits_schedule
    sigma_range = measure_sigma_range(cluster_samples, space, must_hide_class, settings.seed)
    schedule = None if source is None else source.schedule
    process = resolve_process(settings, space, sigma_range, recipe.fits_schedule, schedule)
    return ModelConfig(
        format_version=FORMAT_VERSION,
        # These describe the training samples or this machine, and not the model.
        request=replace(settings, assignment=None, metadata=None, device=None, pretrained=None),
        recipe=settings.recipe,
        process=process,
        sigma_range=sigma_range,
        architecture=architecture,
        training=training,
        cluster_count=cluster_count,
        classes=dataset.classes,
        input_format=dataset.input_format,
        codec=dataset.codec,
        predates_privacy_policy=source is not None and source.predates_privacy_policy,
        completes_in_default_steps=space.modality == "table",
        step_count=recipe.step_count,
    )


def _resolve_training(
    settings: Settings, dataset: Dataset, device: torch.device, world_size: int
) -> TrainingConfig:
    space, recipe = dataset.codec.space, get_recipe(settings.recipe)
    defaults = get_defaults(space)

    default_size = defaults.cpu_batch_size
    if device.type != "cpu":
        default_size = defaults.accelerator_batch_size * world_size
    batch_size = settings.batch_size or default_size // recipe.batch_divisor
    validate_batch_size(batch_size, world_size)

    unconditional = settings.unconditional
    if unconditional is None:
        unconditional = recipe.get_default_unconditional(space, bool(dataset.classes))
    heads_share = defaults.heads_share
    if settings.heads.label_network == "separate":
        heads_share = _LABEL_NETWORK_HEADS_SHARE
    # Without bfloat16, Muon's orthogonalisation costs more than it gains.
    # It also requires to know the hidden layers, which only the built-in networks mark.
    is_built_in = not isinstance(settings.network, CustomShape | AdoptedShape)
    uses_muon = has_bfloat16(device) and is_built_in
    optimizer = settings.optimiser or ("muon" if uses_muon else "adam")
    training = TrainingConfig(
        stages=tuple(n for n in recipe.stage_names if STAGES[n].applies_to(space, settings)),
        seed=settings.seed,
        updates=settings.updates,
        batch_size=batch_size,
        optimizer=optimizer,
        learning_rate=settings.learning_rate or recipe.learning_rate or _LEARNING_RATES[optimizer],
        decay=settings.decay,
        ema=settings.ema,
        augment=settings.augment,
        unconditional=unconditional,
        holdout=resolve_holdout(settings, space),
        heads_share=settings.heads.share or heads_share,
        label_loss=settings.heads.label_loss,
        prior_share=defaults.prior_share,
        solver_share=recipe.solver_share,
        is_pretrained=settings.pretrained is not None,
    )
    if DistillationStage.name not in training.stages:
        return training
    share = recipe.get_distillation_share(space, settings)
    distillation = resolve_distillation(settings.recipe, training, share, device, world_size)
    return replace(training, distillation=distillation)


def validate_batch_size(batch_size: int, world_size: int) -> None:
    if batch_size < world_size:
        raise PartitaError(
            f"`batch_size` must be at least the number of processes, {world_size}; "
            f"got {batch_size}."
        )


def resolve_distillation(
    recipe_name: str, training: TrainingConfig, share: float, device: torch.device, world_size: int
) -> DistillationConfig:
    """The student has the optimiser of its teacher, whose configuration is `training`."""
    recipe = get_recipe(recipe_name)
    batch_size = max(recipe.student_batch_size, world_size)
    if device.type != "cpu":
        batch_size = _ACCELERATOR_STUDENT_BATCH_FACTOR * recipe.student_batch_size * world_size
    rate = recipe.student_learning_rate or _STUDENT_RATE_FRACTION * training.learning_rate
    return DistillationConfig(share, batch_size, training.optimizer, rate)


def _resolve_conditional(
    settings: Settings, dataset: Dataset, clusters: Tensor, cluster_count: int
) -> bool:
    if settings.conditional and not dataset.classes:
        raise PartitaError(
            "conditional=true requires labels: a --label column, or a subdirectory for each class."
        )
    if settings.conditional is not None:
        return settings.conditional
    if isinstance(settings.network, AdoptedShape):  # it does not receive the cluster
        return len(dataset.classes) > 1
    prior = CategoricalPrior(len(dataset.classes), cluster_count)
    prior.fit(clusters, dataset.labels)
    return not prior.cluster_determines_class


def _choose_precision(
    network: NetworkShape, space: Space, training: TrainingConfig, device: torch.device
) -> Literal["float32", "bfloat16"]:
    """Choose by the number of multiplications in a typical layer."""
    if isinstance(network, UNetShape):
        position_count = training.batch_size * math.prod(space.shape[1:]) // network.patch**2
        multiplication_count = position_count * (3 * network.widths[0]) ** 2
    elif isinstance(network, MLPShape):
        multiplication_count = training.batch_size * network.width**2
    elif isinstance(network, CustomShape):  # the user's layers may not tolerate bfloat16
        return "float32"
    else:  # a pretrained network is large
        return "bfloat16" if has_bfloat16(device) else "float32"
    return "bfloat16" if is_bfloat16_faster(device, multiplication_count) else "float32"
