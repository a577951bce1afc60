"""`partita.fit`: from data to a model."""

import os
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from typing import Any, Unpack

import torch
from msgspec import structs
from numpy.typing import ArrayLike
from rich.console import Console

from partita.applicability import Facts, check_options
from partita.data.codec import FitContext
from partita.data.dataset import Dataset
from partita.data.raw import Data, PathLike
from partita.data.reading import read_data
from partita.data.traits import predict_traits, read_checked_data
from partita.errors import PartitaError, prefix_errors
from partita.keywords import FitKeywords
from partita.model import Model
from partita.nets.custom import CustomModule
from partita.recipes import get_recipe
from partita.runtime.arguments import require_type
from partita.runtime.distributed import DistributedContext, join_process_group
from partita.runtime.hardware import select_device
from partita.runtime.progress import create_console
from partita.runtime.torch_state import use_torch_defaults
from partita.settings import CustomShape, Request, make_request
from partita.training.checkpoint import Checkpoint
from partita.training.defaults import get_defaults
from partita.training.loop import DivergenceError, compute_remaining_seconds
from partita.training.partitioning import merge_rare_classes
from partita.training.run_directory import CHECKPOINT_FILE, RunDirectory, open_run_directory
from partita.training.signals import Interrupted, defer_signals
from partita.training.sources import adapt_dataset, read_source
from partita.training.stages import STAGES
from partita.training.state import Status
from partita.training.token_trial import prefers_tokens
from partita.training.trainer import Trainer

type Watcher = Callable[[Model, Status], None]

# A resumed run takes these from the current call, as its model lacks them or they may change.
_CALL_SETTINGS = ("pretrained", "assignment", "metadata", "device", "micro_batch", "compile")


@use_torch_defaults()
def fit(
    data: Data,
    labels: ArrayLike | None = None,
    *,
    out: PathLike | None = None,
    resume: bool = False,
    preset: str | None = None,
    config: PathLike | None = None,
    quiet: bool = False,
    watch: Watcher | None = None,
    **settings: Unpack[FitKeywords],
) -> Model:
    """Train a model. Under `torchrun` or `accelerate launch`, every process must call this.

    Args:
        data: A path or several, a pandas, polars or Arrow table, a dense or sparse array, a tensor,
            a list of PIL images, or a torch `Dataset`.
        labels: A class for each sample, (N,), if the data does not contain them.
        out: A new directory for checkpoints, the log and, in the end, the model.
        resume: Continue from the last checkpoint in `out`, or start if there is none.
        preset: The name of a paper's full-size settings.
        config: A TOML file of settings, applied after the preset.
        quiet: Print nothing.
        watch: Called after every update of the denoiser and its heads, with the model so far.
        settings: Any of those in docs/reference.md, such as `minutes=2` or `process="dirichlet"`.
            `network` may be an `nn.Module` with `forward(x, t, condition)`, which is copied, or a
            function that builds one from the shape of `x`. `pretrained` is a `Model`, a diffusers
            pipeline, or the directory or hub id of either, whose weights are fine-tuned in a copy.

    Raises:
        Interrupted: On SIGINT or SIGTERM, with the model so far.
    """
    start_time = time.monotonic()
    require_type("config", config, str | os.PathLike | None, "a path")
    if watch is not None and not callable(watch):
        raise PartitaError(f"`watch` must be a function; got {watch!r}.")
    module = None
    if callable(network := settings.get("network")):
        module = network
        settings["network"] = CustomShape(getattr(module, "__name__", type(module).__name__))
    pretrained = settings.get("pretrained")
    if not isinstance(pretrained, str | os.PathLike | None):
        settings["pretrained"] = type(pretrained).__name__
    request = make_request(preset, config, **settings)
    requested = request.settings
    if "denoiser" not in get_recipe(requested.recipe).stage_names:
        raise PartitaError(f"recipe={requested.recipe} trains no network. Use `partita adopt`.")
    if requested.pretrained is not None:  # before the source replaces any setting
        check_options("train", request.options, Facts(predict_traits(data), request.values))
    elif requested.recipe == "fine-tuned":
        raise PartitaError("recipe=fine-tuned requires a checkpoint. Give --pretrained instead.")

    with (
        join_process_group() as distributed,
        open_run_directory(out, requested, resume, distributed) as directory,
    ):
        device = select_device(requested.device)
        console = create_console(quiet or not distributed.is_main_rank)

        checkpoint = broadcast_checkpoint(directory, distributed, module)
        source = None
        if requested.pretrained is not None and checkpoint is None:
            source = read_source(requested.pretrained if pretrained is None else pretrained, module)
            request = source.complete_request(request, has_labels=labels is not None)
        elif requested.pretrained is not None and checkpoint is not None:
            request = _restore_request(request, checkpoint)
        requested = request.settings

        # A resumed run must repeat its original settings, so none of them can be rejected.
        if distributed.all_reduce_max(directory is not None and directory.is_resumed):
            raw = read_data(data, requested, labels)
        else:
            raw = read_checked_data("train", data, request, labels)
        if directory is not None:
            directory.register_data(raw.content, raw.labels)
        if source is not None:
            source.check_data(raw)

        if checkpoint is not None and checkpoint.stage is None:
            return load_finished_model(checkpoint, device, module, console)
        saved_codec = None if checkpoint is None else checkpoint.config.codec
        revision = None if source is None else source.revision
        context = FitContext(saved_codec, partial(_run_token_trial, distributed), revision)
        dataset = adapt_dataset(Dataset.from_raw(raw, requested, context), requested, source)
        dataset = merge_rare_classes(dataset, requested)
        console.print(*dataset.notes, sep="\n")
        trainer = Trainer(dataset, requested, distributed, checkpoint, module, source)
        del raw, checkpoint, source

        defaults = get_defaults(dataset.codec.space)
        minutes = requested.minutes or defaults.choose_minutes(len(dataset))
        seconds = compute_remaining_seconds(
            start_time, minutes, defaults.estimate_closing_seconds()
        )
        try:
            return run_trainer(trainer, seconds, console, directory, watch)
        except DivergenceError as error:
            rate = trainer.denoiser.config.training.learning_rate
            # A run resumes only with its own settings, so the directory cannot be used again.
            out_advice = "" if out is None else " and another --out"
            raise PartitaError(
                f"{error} Start again with a `learning_rate` below {rate:g}{out_advice}."
            ) from None


def _restore_request(request: Request, checkpoint: Checkpoint) -> Request:
    """The checkpoint has the settings that came from `pretrained`, which is not read again."""
    saved = structs.asdict(checkpoint.config.request)
    return request.replace_settings(**{n: v for n, v in saved.items() if n not in _CALL_SETTINGS})


def broadcast_checkpoint(
    directory: RunDirectory | None, distributed: DistributedContext, module: CustomModule | None
) -> Checkpoint | None:
    """Only rank 0 needs access to the directory. A finished run's checkpoint has no stage."""
    content = distributed.broadcast_bytes(
        b"" if directory is None else directory.read_checkpoint(module)
    )
    with prefix_errors(None if directory is None else directory.path / CHECKPOINT_FILE):
        return Checkpoint.decode(content) if content else None


def load_finished_model(
    checkpoint: Checkpoint, device: torch.device, module: CustomModule | None, console: Console
) -> Model:
    console.print("This run has already finished.")
    return Model(checkpoint.create_denoiser(device, module))


def _run_token_trial(distributed: DistributedContext, *arguments: Any) -> bool:
    """Every rank must get the same codec."""
    is_preferred = distributed.is_main_rank and prefers_tokens(*arguments)
    return bool(distributed.all_reduce_max(is_preferred))


def run_trainer(
    trainer: Trainer,
    seconds: float,
    console: Console,
    directory: RunDirectory | None = None,
    watch: Watcher | None = None,
) -> Model:
    """Run the remaining stages. SIGINT and SIGTERM raise `Interrupted`, with the model so far."""
    model, distributed = Model(trainer.denoiser), trainer.context.distributed
    console.print(model.describe())
    signal_number = 0
    with defer_signals() as signals, directory.attach(trainer) if directory else nullcontext():
        with closing(trainer.run_with_progress(seconds, console)) as statuses:
            for status in statuses:
                if directory is not None:
                    directory.record(status)
                if watch and distributed.is_main_rank and STAGES[status.stage].is_watched:
                    watch(model, status)
                if signal_number := int(distributed.all_reduce_max(max(signals, default=0))):
                    break
        if directory is not None:
            directory.save_result(is_finished=not signal_number)
    if signal_number:
        raise Interrupted(model, signal_number)
    if trainer.state is not None and (best_update := trainer.state.best_update):
        console.print(f"Kept the weights of update {best_update:,}, the best on held-out data.")
    return model
