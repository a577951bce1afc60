"""The subcommand that simulates studies. Its docstring is its help text."""

from pathlib import Path
from typing import Annotated

from typer import Option

import partita
from partita.cli import options
from partita.cli.parsing import parse_assignments, parse_depths, parse_folds, parse_integers
from partita.errors import PartitaError


def run_power_study(
    source: options.ModelSource,
    sample_sizes: Annotated[
        str, Option(metavar="N,N,...", help="The numbers of samples in each of the two arms.")
    ],
    out: Annotated[Path, Option(help="A new table. The plot is a .png file beside it.")],
    plant: options.Folds = None,
    replicates: Annotated[int, Option(help="The number of studies of each size.")] = 200,
    test: Annotated[str, Option(metavar="mann-whitney|welch-clr")] = "mann-whitney",
    alpha: Annotated[float, Option(help="The level, after Benjamini-Hochberg.")] = 0.05,
    depth: options.Depth = None,
    label: Annotated[str | None, Option("--class", help="Draw both arms from this class.")] = None,
    fix: options.FixedCells = None,
    steps: options.Steps = None,
    seed: int = 0,
    device: options.Device = None,
    threads: options.Threads = None,
) -> None:
    """Estimate the power and the false discovery rate of a case-control study, at several sizes."""
    from partita.data.formats.layout import FileLayout
    from partita.data.formats.table_files import (
        WRITABLE_TABLE_SUFFIXES,
        get_sidecar_path,
        get_table_suffix,
        write_table,
    )
    from partita.runtime.files import require_unused_path

    require_unused_path(out)
    if get_table_suffix(out) not in WRITABLE_TABLE_SUFFIXES:
        suffixes = ", ".join(WRITABLE_TABLE_SUFFIXES)
        raise PartitaError(f"--out must end with one of {suffixes}; got {out}.")
    picture = get_sidecar_path(out, "png")
    table = partita.estimate_power(
        partita.load(source, device),
        parse_folds(plant),
        parse_integers(sample_sizes.split(","), "Each of --sample-sizes"),
        replicates=replicates,
        test=test,
        alpha=alpha,
        depth=parse_depths(depth),
        label=label,
        fix=parse_assignments(fix, "--fix", "COLUMN=VALUE"),
        steps=steps,
        seed=seed,
        picture=picture,
    )
    print(table.to_string(index=False, float_format="{:.3g}".format))
    write_table([table], out, FileLayout(), [])
    print(f"Wrote {out} and {picture}: {test}, {replicates:,} replicates, seed {seed}.")
