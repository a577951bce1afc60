"""`partita.evaluate`: scores of synthetic data against real data."""

import os
from collections.abc import Sequence, Set, Sized
from itertools import chain
from pathlib import Path
from typing import Unpack

import torch

from partita.applicability import Facts, Trait, check_options
from partita.data.raw import Data, PathLike, Samples, concatenate_batches
from partita.errors import PartitaError
from partita.evaluation import figures
from partita.evaluation.base import Evaluator, EvaluatorOptions, Scores
from partita.evaluation.inputs import get_labeled_content, inherit_reading_settings, read_inputs
from partita.evaluation.registry import create_evaluator
from partita.evaluation.report import validate_report_path, write_report
from partita.evaluation.summary import build_score_sections
from partita.keywords import ReadingKeywords
from partita.model import DataSampler, Model, is_model_directory, load
from partita.runtime.distributed import SINGLE_PROCESS, DistributedContext
from partita.runtime.files import expand_path
from partita.runtime.hardware import select_device
from partita.settings import make_request

_DEFAULT_STEP_COUNTS = (1, 2, 4, 10)
_DEFAULT_SAMPLE_COUNT = 1000


def evaluate(
    real: Data,
    synthetic: Data | Model,
    train: Data | None = None,
    *,
    report: PathLike | None = None,
    picture: PathLike | None = None,
    target: str | int | None = None,
    features: str | None = None,
    cache: PathLike | None = None,
    steps: Sequence[int] | None = None,
    n: int | None = None,
    device: str | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
    **reading: Unpack[ReadingKeywords],
) -> Scores:
    """Score synthetic data against real data that the model did not train on.

    Args:
        real: For images, this may also be an `.npz` file of statistics, with `mu` and `sigma`.
        synthetic: Samples; or a model or its directory, to sample at each of `steps`.
        train: The training data, to measure disclosure.
        report: A new `.html` path, for a page of scores and figures.
        picture: A new `.png`, `.pdf` or `.svg` path, for a figure that compares the two sets.
        target: For tables, a column to predict with a model that is trained on the synthetic rows
            and tested on the real ones. It is unrelated to the training setting `target`.
        features: For images, a `transformers` vision model's hub id or directory (DINOv2 by
            default), `inception`, or a file of Inception's weights.
        cache: An `.npz` file that stores the real images' features between calls.
        steps: For a model, the step counts to score: 1, 2, 4 and 10 by default.
        n: For a model, the number of samples at each step count: 1,000 by default.
        device: Where the model and the feature network run. By default a `Model` stays on its
            device, and anything else runs on the best one available.
        distributed: Processes that all make this call, and share its work.
        reading: The settings for reading the data, such as `label` and `parts`. With a model, they
            default to those of its training data, and a table is parsed with the model's schema
            unless they change the type of a column.

    Returns:
        The scores by name. For a model they are those of the last of `steps`, and `by_steps` has
        the scores of each step count.
    """
    if picture is not None and distributed.is_main_rank:
        figures.validate_figure_path(Path(picture), "picture")
    if report is not None and distributed.is_main_rank:
        validate_report_path(Path(report))
    request = make_request(device=device, **reading)
    settings = request.settings
    selected_device = select_device(settings.device)
    if isinstance(synthetic, str | os.PathLike) and is_model_directory(synthetic):
        synthetic = load(Path(synthetic), settings.device)
    if isinstance(synthetic, Model):
        settings = inherit_reading_settings(synthetic, reading)

    def check_traits(traits: Set[Trait]) -> None:
        arguments = {"target": target, "features": features, "cache": cache, "steps": steps, "n": n}
        check_options("evaluate", request.options | arguments, Facts(traits, request.values))

    inputs = read_inputs(real, synthetic, train, settings, check_traits)
    cache_path = None if cache is None else expand_path(cache)
    target_name = None if target is None else str(target)
    options = EvaluatorOptions(features, cache_path, distributed, selected_device, target_name)
    # A file of statistics has no sample count.
    scores: Scores = {"real": len(inputs.real)} if isinstance(inputs.real, Sized) else {}
    if isinstance(inputs.synthetic, Model):
        model_device = inputs.synthetic.device if device is None else selected_device
        step_counts = _DEFAULT_STEP_COUNTS if steps is None else steps
        # Invalid step counts are rejected before the real data's features are computed.
        samplers = _create_samplers(inputs.synthetic, step_counts, model_device, distributed)
        evaluator = create_evaluator(inputs, options)
        scores |= _score_samplers(evaluator, samplers, _DEFAULT_SAMPLE_COUNT if n is None else n)
    else:
        evaluator = create_evaluator(inputs, options)
        scores |= {"synthetic": len(inputs.synthetic), **evaluator.compute_scores(inputs.synthetic)}

    if picture is not None and distributed.is_main_rank:
        figures.save_figure(evaluator.plot_comparison(), Path(picture))
    if report is not None and distributed.is_main_rank:
        sections = build_score_sections(scores, evaluator.compute_baseline(), train is not None)
        write_report(chain(sections, evaluator.build_sections()), Path(report))
    return scores


def _create_samplers(
    model: Model, step_counts: Sequence[int], device: torch.device, distributed: DistributedContext
) -> list[tuple[int, DataSampler]]:
    if len(step_counts) == 0:
        raise PartitaError("`steps` must have at least 1 step count; got none.")
    if model.device != device:
        model = model.copy_to(device)
    return [
        (step_count, model.create_sampler(distributed, steps=step_count, seed=0))
        for step_count in step_counts
    ]


def _score_samplers(
    evaluator: Evaluator, samplers: Sequence[tuple[int, DataSampler]], sample_count: int
) -> Scores:
    by_steps = {
        step_count: evaluator.compute_scores(_generate_samples(sampler, sample_count))
        for step_count, sampler in samplers
    }
    last_step_count, _ = samplers[-1]
    return {
        "synthetic": sample_count,
        "steps": last_step_count,
        **by_steps[last_step_count],
        "by_steps": by_steps,
    }


def _generate_samples(sampler: DataSampler, count: int) -> Samples:
    return get_labeled_content(concatenate_batches(sampler.generate_batches(count)))
