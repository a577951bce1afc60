"""The subcommands that sample from a model. Their docstrings are their help text.

Every rank samples, and only the main rank writes and prints.
"""

from pathlib import Path
from typing import Annotated

from typer import Option

import partita
from partita.cli import options
from partita.cli.parsing import parse_assignments, parse_depths, parse_folds
from partita.errors import PartitaError


def generate_samples(
    source: options.ModelSource,
    out: Annotated[
        Path,
        Option(help="A new table, .npz or .npy file, directory of images, or .png contact sheet."),
    ],
    count: Annotated[int | None, Option("-n", help="The number of samples.")] = None,
    top_up_to: Annotated[
        int | None, Option(help="Instead of -n: bring each class of the data up to this count.")
    ] = None,
    steps: options.Steps = None,
    sampler: options.SamplerName = None,
    merge: Annotated[str, Option(metavar="fixed|label")] = "fixed",
    label: options.Classes = None,
    seed: options.Seed = None,
    guidance: options.Guidance = 1.0,
    fix: options.FixedCells = None,
    depth: options.Depth = None,
    plant: options.Folds = None,
    plant_in: Annotated[str | None, Option(help="Plant the effect in this class instead.")] = None,
    plain: options.Plain = False,
    device: options.Device = None,
    threads: options.Threads = None,
) -> None:
    """Generate samples from a model."""
    from partita.cli.outputs import SampleWriter
    from partita.runtime.distributed import join_process_group

    fixed_cells = parse_assignments(fix, "--fix", "COLUMN=VALUE")
    folds = parse_folds(plant)
    if folds and top_up_to is not None and plant_in is None:
        raise PartitaError("--plant with --top-up-to requires --plant-in CLASS; got none.")
    with join_process_group() as distributed:
        writer = SampleWriter(out, distributed, has_planted_effect=bool(folds), is_plain=plain)
        model = partita.load(source, device)
        writer.validate_format(model)
        count, labels = model.resolve_sample_count(count, top_up_to, label)
        data_sampler = model.create_sampler(
            distributed,
            steps=steps,
            sampler=sampler,
            merge=merge,
            label=labels,
            seed=seed,
            guidance=guidance,
            fix=fixed_cells,
            depth=parse_depths(depth),
            plant=folds,
            plant_in=plant_in,
        )
        writer.write_batches(data_sampler.generate_batches(count), count, model, data_sampler)


def complete_data(
    source: options.ModelSource,
    data: options.DataPaths,
    out: Annotated[Path, Option(help="A new file or directory, as for `sample`.")],
    mask: Annotated[
        Path | None, Option(help="For images: an image or array, white where pixels are replaced.")
    ] = None,
    columns: Annotated[
        list[str] | None, Option("--column", help="Fill in only this column. Repeat it.")
    ] = None,
    draws: Annotated[
        int | None, Option(help="Write this many completions, with -1, -2, … after the name.")
    ] = None,
    estimate: Annotated[
        bool, Option("--estimate", help="Write each missing cell's mean or mode, not a draw.")
    ] = False,
    metadata: options.Metadata = None,
    steps: options.Steps = None,
    sampler: options.SamplerName = None,
    label: options.Classes = None,
    seed: options.Seed = None,
    guidance: options.Guidance = 1.0,
    plain: options.Plain = False,
    device: options.Device = None,
    threads: options.Threads = None,
) -> None:
    """Impute a table's missing cells and columns, or inpaint images."""
    from partita.cli.outputs import SampleWriter
    from partita.data.formats.masks import read_mask
    from partita.runtime.distributed import join_process_group

    with join_process_group() as distributed:
        paths = [out]
        if draws is not None and not estimate:
            stem, dot, suffix = out.name.partition(".")
            paths = [out.with_name(f"{stem}-{index + 1}{dot}{suffix}") for index in range(draws)]
        writers = [SampleWriter(path, distributed, is_plain=plain) for path in paths]
        model = partita.load(source, device)
        data_samplers = model.create_completers(
            draws,
            columns or None,
            estimate,
            distributed=distributed,
            metadata=metadata,
            steps=steps,
            sampler=sampler,
            label=label,
            seed=seed,
            guidance=guidance,
        )
        for writer, data_sampler in zip(writers, data_samplers, strict=True):
            writer.validate_format(model)
            completed = data_sampler.complete(data, None if mask is None else read_mask(mask))
            if distributed.is_main_rank and writer is writers[0]:
                for note in completed.notes:
                    print(note)
            writer.write_batches([completed], len(completed), model, data_sampler)
