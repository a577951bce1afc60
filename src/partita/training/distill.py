"""`partita.distill`: a trained model of images, with a student that samples in one or two calls."""

import os
import time
from typing import Unpack

import numpy as np
import torch
from msgspec import structs

from partita.applicability import Facts, Trait, check_options
from partita.data.raw import PathLike
from partita.denoiser.config import ModelConfig
from partita.errors import PartitaError
from partita.keywords import DistillKeywords
from partita.model import Model, load
from partita.nets.custom import CustomModule
from partita.recipes import get_recipe
from partita.runtime.arguments import require_type
from partita.runtime.distributed import join_process_group
from partita.runtime.hardware import select_device
from partita.runtime.progress import create_console
from partita.runtime.torch_state import use_torch_defaults
from partita.settings import Settings, make_request
from partita.training.checkpoint import Checkpoint
from partita.training.fit import broadcast_checkpoint, load_finished_model, run_trainer
from partita.training.loop import compute_remaining_seconds
from partita.training.resolver import resolve_distillation, validate_batch_size
from partita.training.run_directory import open_run_directory
from partita.training.stages.distillation import DistillationStage
from partita.training.trainer import Trainer

_DEFAULT_MINUTES = 10.0
# The fraction of the time that is left for sharpening and saving.
_CLOSING_FRACTION = 0.03


@use_torch_defaults()
def distill(
    model: Model | PathLike,
    *,
    out: PathLike | None = None,
    resume: bool = False,
    network: CustomModule | None = None,
    quiet: bool = False,
    **settings: Unpack[DistillKeywords],
) -> Model:
    """Return a copy of `model` with a student, which it uses at 1 and 2 steps. It needs no data.

    Args:
        model: A model of images, or its directory or hub id. It is not changed.
        out: A new directory for checkpoints, the log and, in the end, the model.
        resume: Continue from the last checkpoint in `out`, or start if there is none.
        network: As in `load`.
        quiet: Print nothing.
        settings: `minutes` (10 by default) or `updates`, `seed`, `device`, and the student's
            `batch_size` and `learning_rate`.

    Raises:
        Interrupted: On SIGINT or SIGTERM. Its model has no new student.
    """
    start_time = time.monotonic()
    require_type("model", model, Model | str | os.PathLike, "a Model, a path or a hub id")
    request = make_request(**settings)
    check_options("distill", request.options, Facts({Trait.IMAGES}, request.values))
    requested, device = request.settings, select_device(request.settings.device)
    teacher = (model if isinstance(model, Model) else load(model, "cpu", network=network)).denoiser
    module = teacher.custom_module
    _validate_teacher(teacher.config)

    with (
        join_process_group() as distributed,
        open_run_directory(out, requested, resume, distributed) as directory,
    ):
        console = create_console(quiet or not distributed.is_main_rank)
        if directory is not None:  # its data is the teacher's samples
            weights = torch.nn.utils.parameters_to_vector(
                parameter.contiguous() for parameter in teacher.network.parameters()
            )
            directory.register_data(weights.cpu().numpy(), np.zeros(0))
        checkpoint = broadcast_checkpoint(directory, distributed, module)
        if checkpoint is None:
            config = _add_stage(teacher.config, requested, device, distributed.world_size)
            checkpoint = Checkpoint(config, None, torch.zeros(0), teacher.state_dict(), {})
        elif checkpoint.stage is None:
            return load_finished_model(checkpoint, device, module, console)
        trainer = Trainer(None, requested, distributed, checkpoint, module)
        minutes = requested.minutes or _DEFAULT_MINUTES
        seconds = compute_remaining_seconds(start_time, minutes, _CLOSING_FRACTION * 60 * minutes)
        return run_trainer(trainer, seconds, console, directory)


def _validate_teacher(config: ModelConfig) -> None:
    if config.space.modality != "image":
        raise PartitaError(
            "`model` must be a model of images; got one of a table, which needs no distillation "
            "to sample in few steps."
        )
    if not get_recipe(config.recipe).starts_from_gaussians:
        raise PartitaError(
            f"`model` must sample from its clusters' Gaussians; got recipe={config.recipe}, which "
            f"starts from pure noise."
        )


def _add_stage(
    config: ModelConfig, settings: Settings, device: torch.device, world_size: int
) -> ModelConfig:
    defaults = resolve_distillation(config.recipe, config.training, 1.0, device, world_size)
    distillation = structs.replace(
        defaults,
        batch_size=settings.batch_size or defaults.batch_size,
        learning_rate=settings.learning_rate or defaults.learning_rate,
    )
    validate_batch_size(distillation.batch_size, world_size)
    training = structs.replace(
        config.training,
        stages=(DistillationStage.name,),
        seed=settings.seed,
        updates=settings.updates,
        distillation=distillation,
    )
    return structs.replace(config, training=training)
