"""The `partita` command: its subcommands and its entry point.

Nothing that this module imports may import torch, so that `--help` is fast and `--threads` takes
effect. The attributes of `partita` are lazy, and other imports are inside the subcommands.
"""

import atexit
import gc
import sys
from importlib import metadata
from typing import Annotated

import typer
from typer import Option

from partita.cli import evaluation, sampling, studies, training
from partita.cli.command import Command
from partita.errors import PartitaError

# At the default threshold, the collector traverses PyTorch's objects many times during its import.
_GC_THRESHOLD = 50_000

app = typer.Typer(
    help="Few-step diffusion models for images and tables, with exact bounds and sums.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("demo", cls=Command)(training.start_demo)
app.command("inspect", cls=Command)(training.inspect_data)
app.command("train", cls=Command)(training.train_model)
app.command("adopt", cls=Command)(training.adopt_checkpoint)
app.command("distill", cls=Command)(training.distill_model)
app.command("sample", cls=Command)(sampling.generate_samples)
app.command("complete", cls=Command)(sampling.complete_data)
app.command("evaluate", cls=Command)(evaluation.evaluate_samples)
app.command("power", cls=Command)(studies.run_power_study)
app.command("chains", cls=Command)(evaluation.save_chain_figure)
app.command("push", cls=Command)(training.push_model)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"partita {metadata.version('partita')}")
        raise typer.Exit


@app.callback()
def declare_global_options(
    version: Annotated[
        bool,
        Option("--version", callback=_print_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    pass


def _skip_final_collection() -> None:
    """The interpreter's exit would traverse every imported object again."""
    if "triton" not in sys.modules:  # its bindings print each object that is not collected
        gc.freeze()


def main() -> None:
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(_skip_final_collection)
    try:
        app()
    except (PartitaError, OSError) as error:
        sys.exit(f"Error: {error}")
