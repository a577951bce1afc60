"""Time label diffusion (LD) against fixed class (FC), and the clustering of a million rows.

python benchmarks/clusters.py DATA...
"""

import argparse
from functools import partial

import torch

import partita
from common import describe_hardware, format_quartiles, format_ratios, print_table, time_interleaved
from partita.clusters.partition import merge_small_clusters, partition_by_kmeans
from partita.runtime import rng

SAMPLE_COUNTS = {"table": 8192, "image": 64}
CLUSTER_COUNT = 64
MIN_CLUSTER_SIZE = 10


def compare_merges(path: str) -> list[object]:
    model = partita.fit(path, updates=2, quiet=True)
    sample_count = SAMPLE_COUNTS[model.codec.space.modality]
    jobs = {merge: partial(model.sample, sample_count, merge=merge) for merge in ("fixed", "label")}
    seconds = time_interleaved(jobs, round_count=15)
    cluster_count = model.denoiser.config.cluster_count
    return [path, cluster_count, format_ratios(seconds["label"], seconds["fixed"])]


def time_clustering() -> list[float]:
    samples = torch.randn(1_000_000, 20, generator=rng.create_generator(0))

    def assign_clusters() -> torch.Tensor:
        clusters = partition_by_kmeans(samples, CLUSTER_COUNT, seed=0)
        return merge_small_clusters(samples, clusters, MIN_CLUSTER_SIZE)

    return time_interleaved({"clustering": assign_clusters}, round_count=3)["clustering"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    arguments = parser.parse_args()
    print(describe_hardware())
    print_table(["Data", "Clusters", "LD ÷ FC time"], map(compare_merges, arguments.data))
    duration = format_quartiles(time_clustering())
    print(f"\nA million rows of 20 columns into {CLUSTER_COUNT} clusters: {duration} s")


if __name__ == "__main__":
    main()
