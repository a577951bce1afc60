"""The subcommands that score and plot. Their docstrings are their help text.

`collect_settings` reads the parameters that are named after settings from the context.
"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import partita
from partita.cli import options
from partita.cli.parsing import collect_settings
from partita.errors import PartitaError


def evaluate_samples(
    context: Context,
    real: Annotated[Path, Argument(help="Real data that the model did not train on.")],
    synthetic: Annotated[Path, Argument(help="Samples, or a model to score at several steps.")],
    train: Annotated[
        list[Path] | None, Option(help="The training data, to measure disclosure.")
    ] = None,
    report: Annotated[Path | None, Option(help="Write a new HTML page of the results.")] = None,
    picture: Annotated[Path | None, Option(help="Plot the two side by side, in a new PNG.")] = None,
    # Under the name `target`, `collect_settings` would take it for the training setting.
    target_column: Annotated[
        str | None,
        Option(
            "--target",
            metavar="COLUMN",
            help="Predict this column of the real rows with a model of the synthetic ones.",
        ),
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
    features: Annotated[
        str | None, Option(help="For images: a vision model's hub id or directory, or `inception`.")
    ] = None,
    cache: Annotated[Path | None, Option(help="An .npz for the real images' features.")] = None,
    steps: Annotated[list[int] | None, Option(help="For a model: a step count. Repeat it.")] = None,
    count: Annotated[
        int | None, Option("-n", help="For a model: samples at each of --steps. By default 1,000.")
    ] = None,
    overrides: options.Overrides = None,
    as_json: options.AsJson = False,
    device: options.Device = None,
    threads: options.Threads = None,
) -> None:
    """Score synthetic data against real data."""
    from partita.evaluation.summary import format_summary
    from partita.runtime.distributed import join_process_group

    settings = collect_settings(context)
    if "target" in settings:
        raise PartitaError(
            f"--set target={settings['target']} applies only to `train`; got the command "
            f"`evaluate`. Give the column to predict as --target COLUMN."
        )
    with join_process_group() as distributed:
        scores = partita.evaluate(
            real,
            synthetic,
            train or None,
            report=report,
            picture=picture,
            target=target_column,
            features=features,
            cache=cache,
            steps=steps or None,
            n=count,
            distributed=distributed,
            **settings,
        )
    if distributed.is_main_rank:
        print(json.dumps(scores) if as_json else format_summary(scores))


def save_chain_figure(
    source: options.ModelSource,
    out: Annotated[Path, Option(help="A new PNG file.")],
    steps: options.Steps = None,
    sampler: options.SamplerName = None,
    seed: int = 0,
    device: options.Device = None,
) -> None:
    """Plot a model's forward and reverse chains."""
    from partita.evaluation import figures
    from partita.evaluation.plotters import plot_chains

    figures.validate_figure_path(out, "--out")
    figures.save_figure(plot_chains(partita.load(source, device), steps, sampler, seed), out)
    print(f"Wrote {out}.")
