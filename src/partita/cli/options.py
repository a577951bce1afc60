"""The arguments and options that several subcommands share."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def _limit_threads(thread_count: int | None) -> None:
    """The numerical libraries read these variables on import, which has not happened yet."""
    if thread_count is not None:
        for library in ("OMP", "MKL", "OPENBLAS"):
            os.environ[f"{library}_NUM_THREADS"] = str(thread_count)


DataPaths = Annotated[
    list[Path],
    Argument(help="A table, a directory of images, or .npz or .npy files.", metavar="DATA"),
]
ModelSource = Annotated[str, Argument(help="A model's directory or hub id.", metavar="MODEL")]
Threads = Annotated[
    int | None, Option(min=1, callback=_limit_threads, help="Use at most this many CPU threads.")
]
Device = Annotated[
    str | None, Option(metavar="cpu|cuda|mps", help="By default the best one available.")
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]

# Settings
Label = Annotated[str | None, Option(help="The column that holds each sample's class.")]
Metadata = Annotated[Path | None, Option(help="A table of labels or covariates, joined by ID.")]
Covariates = Annotated[
    list[str] | None,
    Option("--covariate", help="Model this column, of the data or --metadata, as no part."),
]
Subject = Annotated[
    str | None,
    Option(metavar="COLUMN|none", help="The column that says whom each row is about."),
]
Parts = Annotated[
    list[str] | None,
    Option(
        metavar="FIRST..LAST",
        help="A composition, instead of the inferred ones. Repeat it, or give `none`.",
    ),
]
Orientation = Annotated[str | None, Option(metavar="rows|columns", help="The axis of the samples.")]
Ids = Annotated[list[str] | None, Option("--id", help="A column of names or IDs, never copied.")]
Categories = Annotated[list[str] | None, Option("--category", help="A column of categories.")]
Numbers = Annotated[list[str] | None, Option("--number", help="A column of numbers.")]
Constraints = Annotated[
    list[str] | None,
    Option("--constraint", metavar="TEXT", help="A constraint, such as 'total = price * qty'."),
]
IgnoredConstraints = Annotated[
    list[str] | None,
    Option(
        "--ignore-constraint",
        metavar="TEXT",
        help="Drop a detected constraint, those of a column, or `all`.",
    ),
]
Clusters = Annotated[str | None, Option(metavar="N|labels")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting in docs/reference.md.")
]

# Sampling
Steps = Annotated[int | None, Option(help="The number of denoiser calls.")]
SamplerName = Annotated[
    str | None,
    Option(
        help="Gaussian: dpm-solver, ddim, pndm, ddpm, analytic, sn, gms, gms-joint. "
        "Dirichlet: ode, jump, jump-state, sde. Both: cluster-ode, distilled. Adopted: fitted."
    ),
]
Classes = Annotated[
    list[str] | None,
    Option("--class", help="Sample only this class. Repeat it for equal numbers of each."),
]
Seed = Annotated[int | None, Option(help="By default a random one, which is printed.")]
Plain = Annotated[
    bool,
    Option("--plain", help="Write plain numbers, commas or tabs, and not the input's own style."),
]
Guidance = Annotated[float, Option(help="The weight of classifier-free guidance. 1 is none.")]
FixedCells = Annotated[
    list[str] | None,
    Option(metavar="COLUMN=VALUE", help="Condition on a value, on LOW..HIGH, or on NA."),
]
Depth = Annotated[
    str | None,
    Option(metavar="N|FILE", help="The sum of each row of counts, or a file with one a line."),
]
Folds = Annotated[
    list[str] | None, Option(metavar="PART=FOLD", help="Multiply a part in half of the rows.")
]
