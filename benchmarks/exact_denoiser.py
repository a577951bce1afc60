"""Check DC-DPM's Corollary 3: with the exact denoiser, any partition converges as steps increase.

python benchmarks/exact_denoiser.py
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from common import print_table
from partita import (
    DDPM,
    DirichletProcess,
    ExactPredictor,
    GaussianProcess,
    Jump,
    Kernel,
    Process,
    reverse_chain,
)
from partita.processes.grids import build_geometric_grid, build_uniform_grid
from partita.runtime import rng
from partita.sampling.registry import MERGES

SAMPLE_COUNT = 20_000
STEP_COUNTS = (2, 4, 10, 30, 100, 300)
# A sample further than this from every point counts as an error.
MAX_MATCH_DISTANCE = 0.05

# The target distribution: twelve points in four compact groups, with unequal probabilities.
CORNERS = torch.tensor([[0.1, 0.1], [0.1, 0.7], [0.7, 0.1], [0.7, 0.7]])
POINTS = (CORNERS[:, None] + torch.tensor([[0, 0], [0.2, 0], [0, 0.2]])).flatten(0, 1)
PROBABILITIES = torch.arange(1, 13) / 78
PARTITIONS = {
    "none": torch.zeros(12, dtype=torch.long),
    "good": torch.arange(12) // 3,
    "arbitrary": torch.arange(12) % 4,
}


class SamplerSetup(NamedTuple):
    process: Process
    kernel: Kernel
    times: Tensor


def build_ddpm(step_count: int) -> SamplerSetup:
    process = GaussianProcess()
    return SamplerSetup(process, DDPM(process), build_uniform_grid(step_count))


def build_jump(step_count: int) -> SamplerSetup:
    process = DirichletProcess(torch.zeros(2, dtype=torch.long))
    return SamplerSetup(process, Jump(process), build_geometric_grid(process, step_count))


SAMPLER_BUILDERS = {"ddpm": build_ddpm, "jump": build_jump}


def sample_point_indices(generator: Generator) -> Tensor:
    return rng.sample_categorical(PROBABILITIES.expand(SAMPLE_COUNT, -1), generator)


def run_chain(sampler: str, partition: str, merge: str, step_count: int) -> Tensor:
    process, kernel, times = SAMPLER_BUILDERS[sampler](step_count)
    generator = rng.create_generator(0, step_count)
    point_clusters = PARTITIONS[partition]
    cluster = point_clusters[sample_point_indices(generator)]
    state = process.prior((PROBABILITIES @ POINTS).expand(SAMPLE_COUNT, -1), times[0], generator)
    predictor = ExactPredictor(process, POINTS, PROBABILITIES, point_clusters)
    *_, last = reverse_chain(predictor, kernel, state, cluster, times, MERGES[merge], generator)
    return last.x


def format_total_variation(samples: Tensor) -> str:
    """Format `(Σ_i |f_i − p_i| + 1 − Σ_i f_i) / 2`, for the frequency `f_i` of each point."""
    distances, nearest_indices = torch.cdist(samples, POINTS).min(1)
    counts = nearest_indices[distances < MAX_MATCH_DISTANCE].bincount(minlength=len(POINTS))
    frequencies = counts / len(samples)
    return f"{((frequencies - PROBABILITIES).abs().sum() + 1 - frequencies.sum()) / 2:.3f}"


def generate_rows() -> Iterator[list[str]]:
    for sampler in SAMPLER_BUILDERS:
        for partition in PARTITIONS:
            merges = ["fixed"] if partition == "none" else list(MERGES)
            for merge in merges:
                results = (run_chain(sampler, partition, merge, count) for count in STEP_COUNTS)
                yield [sampler, partition, merge, *map(format_total_variation, results)]


def main() -> None:
    exact_samples = (POINTS[sample_point_indices(rng.create_generator(seed))] for seed in range(5))
    print("Exact samples:", *map(format_total_variation, exact_samples))
    print_table(["Sampler", "Partition", "Merge", *STEP_COUNTS], generate_rows())


if __name__ == "__main__":
    main()
