"""The subcommands that create and publish a model. Their docstrings are their help text.

`collect_settings` reads the parameters that are named after settings from the context.
"""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Context, Option

import partita
from partita.cli import options
from partita.cli.parsing import collect_settings

# A shell reports termination by signal N as this plus N.
_SIGNAL_EXIT_CODE_BASE = 128

_Updates = Annotated[int | None, Option(help="A number of updates, instead of a time.")]
_Resume = Annotated[bool, Option("--resume", help="Continue from the last checkpoint.")]


def start_demo(
    out: Annotated[Path | None, Option(help="A new directory for the results.")] = None,
    device: options.Device = None,
) -> None:
    """Train on a mixed table, images and compositions, and plot the results. Needs no download."""
    from partita.cli.demo import run_demo

    run_demo(out, device=device)


def inspect_data(
    context: Context,
    data: options.DataPaths,
    label: options.Label = None,
    metadata: options.Metadata = None,
    covariates: options.Covariates = None,
    subject: options.Subject = None,
    parts: options.Parts = None,
    samples: options.Orientation = None,
    ids: options.Ids = None,
    categories: options.Categories = None,
    numbers: options.Numbers = None,
    constraints: options.Constraints = None,
    ignored_constraints: options.IgnoredConstraints = None,
    overrides: options.Overrides = None,
    as_json: options.AsJson = False,
) -> None:
    """Show the shape, column types and classes that are inferred from the data."""
    summary = partita.inspect(data, **collect_settings(context))
    print(json.dumps(summary) if as_json else "\n".join(summary["description"]))


def train_model(
    context: Context,
    data: options.DataPaths,
    out: Annotated[Path, Option(help="A new directory for the model, its log and previews.")],
    pretrained: Annotated[
        str | None,
        Option(help="A model or diffusers pipeline to fine-tune: a directory or hub id."),
    ] = None,
    process: Annotated[str | None, Option(metavar="gaussian|dirichlet")] = None,
    clusters: options.Clusters = None,
    partition: Annotated[
        str | None, Option(help="kmeans, pca-kmeans, coarse-labels or split-labels.")
    ] = None,
    label: options.Label = None,
    metadata: options.Metadata = None,
    covariates: options.Covariates = None,
    subject: options.Subject = None,
    parts: options.Parts = None,
    samples: options.Orientation = None,
    ids: options.Ids = None,
    categories: options.Categories = None,
    numbers: options.Numbers = None,
    constraints: options.Constraints = None,
    ignored_constraints: options.IgnoredConstraints = None,
    groups: Annotated[
        str | None, Option(help="element, channel, pixel, patch, irregular, random, or a file.")
    ] = None,
    autoencoder: Annotated[
        str | None, Option(help="A hub id or directory, for latent space.")
    ] = None,
    minutes: Annotated[
        float | None, Option(help="By default 1 or 2 for tables, 10 for images.")
    ] = None,
    updates: _Updates = None,
    seed: int | None = None,
    preset: Annotated[str | None, Option(help="A paper's full-size settings.")] = None,
    config: Annotated[Path | None, Option(help="A TOML file of settings.")] = None,
    overrides: options.Overrides = None,
    resume: _Resume = False,
    device: options.Device = None,
    threads: options.Threads = None,
) -> None:
    """Train a model."""
    from partita.cli.previews import PreviewWriter
    from partita.runtime.distributed import join_process_group

    previews = PreviewWriter(out)
    settings = collect_settings(context)
    with join_process_group() as distributed:
        try:
            model = partita.fit(
                data,
                out=out,
                resume=resume,
                preset=preset,
                config=config,
                watch=previews.write_figures_if_due,
                **settings,
            )
        except partita.Interrupted as interruption:
            if distributed.is_main_rank:
                previews.delete_overfitted_previews()
                print(f"Stopped. {out} holds the model so far. Repeat this command with --resume.")
            raise typer.Exit(_SIGNAL_EXIT_CODE_BASE + interruption.signal_number) from None
    if distributed.is_main_rank:
        previews.delete_overfitted_previews()
        previews.write_figures(model, "final")
        print(f"Saved the model in {out}.")


def adopt_checkpoint(
    context: Context,
    checkpoint: Annotated[str, Argument(help="A diffusers pipeline's hub id or directory.")],
    data: Annotated[list[Path], Option(help="Images like those that it was trained on.")],
    out: Annotated[Path, Option(help="A new directory for the model.")],
    minutes: Annotated[float | None, Option(help="By default 5.")] = None,
    allow_mismatch: Annotated[
        bool, Option("--allow-mismatch", help="Accept data that is unlike its training data.")
    ] = False,
    clusters: options.Clusters = None,
    seed: int | None = None,
    overrides: options.Overrides = None,
    device: options.Device = None,
    threads: options.Threads = None,
) -> None:
    """Make a diffusers checkpoint sample in a few steps. Its weights are frozen."""
    from partita.runtime.files import lock_directory, require_unused_path

    with lock_directory(out):
        require_unused_path(out)
        settings, signal_number = collect_settings(context), 0
        try:
            model = partita.adopt(checkpoint, data, allow_mismatch=allow_mismatch, **settings)
        except partita.Interrupted as interruption:
            model, signal_number = interruption.model, interruption.signal_number
    model.save(out)
    if signal_number:
        print(f"Stopped. {out} holds the model so far, whose heads and solver are partly fitted.")
        raise typer.Exit(_SIGNAL_EXIT_CODE_BASE + signal_number)
    print(f"Saved the model in {out}.")


def distill_model(
    context: Context,
    source: options.ModelSource,
    out: Annotated[Path, Option(help="A new directory for the model and its log.")],
    minutes: Annotated[float | None, Option(help="By default 10.")] = None,
    updates: _Updates = None,
    seed: int | None = None,
    overrides: options.Overrides = None,
    resume: _Resume = False,
    device: options.Device = None,
    threads: options.Threads = None,
) -> None:
    """Make a model of images sample in 1 or 2 network calls. Needs no data."""
    from partita.runtime.distributed import join_process_group

    with join_process_group() as distributed:
        try:
            partita.distill(source, out=out, resume=resume, **collect_settings(context))
        except partita.Interrupted as interruption:
            if distributed.is_main_rank:
                print("Stopped. Repeat this command with --resume.")
            raise typer.Exit(_SIGNAL_EXIT_CODE_BASE + interruption.signal_number) from None
    if distributed.is_main_rank:
        print(f"Saved the model in {out}. Sample it with --steps 2.")


def push_model(
    source: options.ModelSource,
    hub_id: Annotated[str, Argument(help="owner/name on the Hugging Face Hub.")],
    public: Annotated[bool, Option("--public", help="Let anyone download it.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing model.")] = False,
    allow_disclosure: Annotated[
        bool,
        Option(
            "--allow-disclosure",
            help="Upload an earlier release's table model, which may contain training values.",
        ),
    ] = False,
) -> None:
    """Upload a model to the Hugging Face Hub, privately by default."""
    model = partita.load(source, "cpu")
    url = model.push(hub_id, public, overwrite, allow_disclosure=allow_disclosure)
    print(f"Saved the model at {url}.")
