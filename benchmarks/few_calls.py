"""Score a model of images at several numbers of calls, with its student and without.

python benchmarks/few_calls.py MODEL TEST.npz 1 2 2/cluster-ode 10 --keep DIRECTORY

A method is a number of calls, with a sampler's name if it is not the default.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import partita
from common import describe_hardware, print_table
from image_scores import REFERENCE_IMAGE_COUNT, KIDScorer
from partita.evaluation.features import DEFAULT_FEATURES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "test"):
        parser.add_argument(name)
    parser.add_argument("methods", nargs="+")
    parser.add_argument("--keep", type=Path, required=True, help="a directory for the samples")
    parser.add_argument("-n", type=int, default=1000)
    parser.add_argument("--features", default=DEFAULT_FEATURES)
    parser.add_argument("--reference-count", type=int, default=REFERENCE_IMAGE_COUNT)
    arguments = parser.parse_args()
    model = partita.load(arguments.model)
    real = np.load(arguments.test)["images"][: arguments.reference_count]
    scorer = KIDScorer(real, arguments.keep, [arguments.features])

    def generate_rows() -> Iterator[list[object]]:
        for method in arguments.methods:
            path = arguments.keep / f"{method.replace('/', '-')}.npz"
            if not path.exists():
                steps, _, sampler = method.partition("/")
                images = model.sample(
                    arguments.n, steps=int(steps), sampler=sampler or None, seed=0
                )
                np.savez(path, images=images)
            yield [method, *scorer.compute_cells(np.load(path)["images"][: arguments.n])]

    print(f"{describe_hardware()}, {arguments.n:,} samples")
    print_table(["Calls", *scorer.header], generate_rows())


if __name__ == "__main__":
    main()
