"""Reproduce one of the papers' experiments, with the same network and budget for every model.

python benchmarks/papers.py EXPERIMENT TRAIN.npz... --keep DIRECTORY [--full]

Samples are scored against training images, as in the papers. `--full` uses the paper's preset, and
scores 50,000 samples by Inception FID. The directory caches models and scores, so an interrupted
run resumes, and experiments share their models.
"""

import argparse
import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import partita
from common import describe_hardware, format_estimate, print_table
from experiments import EXPERIMENTS, Experiment, Method
from image_scores import REFERENCE_IMAGE_COUNT, create_evaluator
from partita.data.reading import read_data
from partita.evaluation.distances import Measurement
from partita.evaluation.features import DEFAULT_FEATURES
from partita.evaluation.images import ImageEvaluator
from partita.settings import make_settings


class Scoring(NamedTuple):
    """`metric` is a key of the evaluator's scores, which is printed with `digits` decimals."""

    metric: str
    features: str
    sample_count: int
    digits: int


FULL_SCORING = Scoring("fid", "inception", sample_count=50_000, digits=3)
REDUCED_SCORING = Scoring("kid", DEFAULT_FEATURES, sample_count=500, digits=1)


class ExperimentRunner:
    """Trains and scores the methods of `experiment`, as the command-line `arguments` specify."""

    def __init__(self, experiment: Experiment, arguments: argparse.Namespace) -> None:
        self.is_full_size = arguments.full
        self.data_paths = arguments.data
        self.cache_directory = arguments.keep
        if self.is_full_size:
            scoring = FULL_SCORING
            self.image_size = None
            self.base_settings = {"preset": experiment.preset}
            self.budget = {}
        else:
            scoring = REDUCED_SCORING
            self.image_size = arguments.side or experiment.image_size
            self.base_settings = experiment.reduced_settings
            self.budget = experiment.budget
        if arguments.minutes:
            self.budget = {"minutes": arguments.minutes}
        self.scoring = scoring._replace(
            features=arguments.features or scoring.features,
            sample_count=arguments.n or scoring.sample_count,
        )
        # A preset's `size` applies here, so that the reference images have it too.
        raw = read_data(self.data_paths, make_settings(self.base_settings.get("preset")))
        self.images = resize_images(raw.content, self.image_size)
        self.labels = raw.labels

    def get_settings(self, method: Method) -> dict[str, Any]:
        """The papers' networks are conditioned on the cluster, and never on the class."""
        return self.base_settings | {"conditional": False} | self.budget | method.training

    def compute_score(self, method: Method, step_count: int) -> Measurement:
        """Return the cached score, after training and sampling if there is none."""
        metric, features, sample_count, _ = self.scoring
        settings = self.get_settings(method)
        run_key = compute_cache_key(self.data_paths, self.image_size, settings)
        score_key = compute_cache_key(method.sampling, step_count, sample_count, features)
        run_directory = self.cache_directory / run_key
        score_path = run_directory / f"{score_key}.json"
        if not score_path.exists():
            # Resuming a finished run only loads its model.
            model = partita.fit(
                self.images, self.labels, out=run_directory, resume=True, quiet=True, **settings
            )
            synthetic = model.sample(sample_count, steps=step_count, seed=0, **method.sampling)
            scores = self._evaluator.compute_scores(synthetic)
            score_path.write_text(json.dumps([scores[metric], scores[f"{metric}_error"]]))
        return Measurement(*json.loads(score_path.read_text()))

    def format_cell(self, method: Method, step_count: int) -> str:
        """Format our score and, in parentheses, the paper's FID. Either may be absent."""
        cell = ""
        if step_count <= method.max_step_count:
            cell += format_estimate(*self.compute_score(method, step_count), self.scoring.digits)
        if step_count in method.published_fid:
            cell += f" ({method.published_fid[step_count]:g})"
        return cell

    @cached_property
    def _evaluator(self) -> ImageEvaluator:
        features = self.scoring.features
        stride = 1 if self.is_full_size else max(1, len(self.images) // REFERENCE_IMAGE_COUNT)
        key = compute_cache_key(self.data_paths, self.image_size, features)
        cache_path = self.cache_directory / f"{key}.npz"
        return create_evaluator(self.images[::stride], features, cache_path)


def resize_images(images: np.ndarray, size: int | None) -> np.ndarray:
    if size in (None, images.shape[1]):
        return images
    return np.stack(
        [Image.fromarray(image).resize((size, size), Image.Resampling.BOX) for image in images]
    )


def compute_cache_key(*inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:12]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--keep", type=Path, required=True, help="the cache directory")
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--minutes", type=float, help="the time budget of each model")
    parser.add_argument("--side", type=int, help="the image size, in pixels")
    parser.add_argument("--steps", type=int, nargs="+")
    parser.add_argument("--features")
    parser.add_argument("-n", type=int)
    arguments = parser.parse_args()
    experiment = EXPERIMENTS[arguments.experiment]
    step_counts = arguments.steps or experiment.step_counts
    runner = ExperimentRunner(experiment, arguments)
    scoring = runner.scoring
    description = f"{scoring.metric.upper()} of {scoring.sample_count:,} samples"
    print(f"{describe_hardware()}: {description} (the paper's FID)")
    rows = (
        [method.name, *(runner.format_cell(method, count) for count in step_counts)]
        for method in experiment.methods
    )
    print_table(["Steps", *step_counts], rows)


if __name__ == "__main__":
    main()
