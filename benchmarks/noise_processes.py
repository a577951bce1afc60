"""Compare GDD, Beta Diffusion and Gaussian noise, with equal networks and updates.

python benchmarks/noise_processes.py SPECIES_DIRECTORY samson-12-bands.npz

Under the published recipe, each process gets the candidate with the least distance to the
validation data. The default recipe fits its own constants. Scores are against the test data.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import sem, wasserstein_distance

import partita
from bounded_data import Splits, load_bands, load_composition, load_probabilities
from common import describe_hardware, format_estimate, print_table
from partita.evaluation.table_features import TreeFeatures
from partita.evaluation.table_metrics import compute_detection_auc

type Candidates = dict[str, dict[str, Any]]

SEEDS = (1, 2, 3)
TUNING_SEED = 0
SAMPLE_COUNT = 1024
DIRECTION_COUNT = 128
PUBLISHED_STEP_COUNT = 50
ETAS = (10**2, 10**3, 10**4, 10**5)
GAUSSIAN_CANDIDATES = (
    ("linear", "noise"),
    ("linear", "velocity"),
    ("cosine", "velocity"),
    ("sigmoid", "velocity"),
)
# DDPM and the jump sampler use no heads.
PUBLISHED_SETTINGS = {
    "recipe": "published",
    "clusters": 1,
    "held_out": 0,
    "optimiser": "adam",
    "learning_rate": 0.005,
    "heads": {"share": 0.001},
}


def list_candidates(splits: Splits) -> dict[str, Candidates]:
    """Return the settings to choose from, by method and by their description."""
    is_table = splits.groups is None
    published = PUBLISHED_SETTINGS | ({"encoding": "linear", "batch_size": 128} if is_table else {})

    def list_etas(groups: str | None) -> Candidates:
        settings = published | {"process": "dirichlet", "groups": groups}
        return {
            f"η = {eta:,}": settings | {"dirichlet": {"eta": eta, "omega": 0.97}} for eta in ETAS
        }

    return {
        "Gaussian": {
            f"{schedule}, {target}": published | {"schedule": schedule, "target": target}
            for schedule, target in GAUSSIAN_CANDIDATES
        },
        "GDD": list_etas(splits.groups),
        "Beta Diffusion": list_etas("element"),
        "default, Gaussian": {"": {}},
        "default, Dirichlet": {"": {"process": "dirichlet"}},
    }


def generate_samples(splits: Splits, settings: dict[str, Any], seed: int, update_count: int) -> Any:
    model = partita.fit(
        splits.train, seed=seed, updates=update_count, quiet=True, **splits.settings | settings
    )
    if "recipe" not in settings:
        return model.sample(SAMPLE_COUNT, seed=seed)
    sampler = "jump" if "process" in settings else "ddpm"
    return model.sample(SAMPLE_COUNT, steps=PUBLISHED_STEP_COUNT, sampler=sampler, seed=seed)


def flatten_samples(samples: Any) -> np.ndarray:
    return np.asarray(samples, float).reshape(len(samples), -1)


def compute_distance(synthetic: Any, real: Any) -> float:
    """The sliced Wasserstein distance between square roots, in standard deviations of `real`."""
    x, y = (np.sqrt(flatten_samples(samples)) for samples in (synthetic, real))
    directions = np.random.default_rng(0).normal(size=(DIRECTION_COUNT, x.shape[1]))
    pairs = zip(directions @ x.T, directions @ y.T, strict=True)
    return float(np.mean([wasserstein_distance(a, b) / b.std() for a, b in pairs]))


def compute_auc(synthetic: Any, real: Any) -> float:
    matrices = [flatten_samples(real), flatten_samples(synthetic)]
    return compute_detection_auc(TreeFeatures(matrices, np.zeros(matrices[0].shape[1], bool))).value


def generate_rows(splits: Splits, update_count: int) -> Iterator[list[str]]:
    metrics = compute_distance, compute_auc
    yield ["training data", *(f"{f(splits.train, splits.test):.3f}" for f in metrics), ""]
    for method, candidates in list_candidates(splits).items():
        distances = {}
        for name, settings in candidates.items() if len(candidates) > 1 else ():
            samples = generate_samples(splits, settings, TUNING_SEED, update_count)
            distances[name] = compute_distance(samples, splits.validation)
        best = candidates[min(distances, key=distances.get, default="")]
        runs = [generate_samples(splits, best, seed, update_count) for seed in SEEDS]
        scores = [[metric(samples, splits.test) for samples in runs] for metric in metrics]
        tuning = "; ".join(f"{name}: {distance:.3f}" for name, distance in distances.items())
        yield [method, *(format_estimate(np.mean(s), sem(s), 3) for s in scores), tuning]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("composition", type=Path, help="a directory with train.csv and test.csv")
    parser.add_argument("tiles", type=Path, help="an .npz file with (N, H, W, C) `images`")
    parser.add_argument("--updates", type=int, default=800)
    arguments = parser.parse_args()
    print(describe_hardware())
    for name, splits in (
        ("Sparse composition", load_composition(arguments.composition)),
        ("Class probabilities", load_probabilities(arguments.tiles)),
        ("Bands", load_bands(arguments.tiles)),
    ):
        header = [name, "Distance", "AUC", "Validation distances"]
        print_table(header, generate_rows(splits, arguments.updates))


if __name__ == "__main__":
    main()
