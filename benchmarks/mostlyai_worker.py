"""Fit mostlyai-engine and sample from it on request, in an interpreter that has no partita.

mixed_tables.py starts this script. It writes one JSON line with the duration of fitting. Then, for
each row count on stdin, it writes a sample to `sample_path` and a JSON line with the duration of
sampling. The durations exclude imports and the transfer of tables.
"""

import argparse
import json
import os
import sys
import time

import pandas as pd
import torch
from mostlyai import engine

# On a CPU, this samples 50,000 rows in about 20% less time than the default, a single batch.
SAMPLING_BATCH_SIZE = 8192


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_path", help="a Parquet file to read")
    parser.add_argument("sample_path", help="a Parquet file to write")
    parser.add_argument("--minutes", type=float, help="the maximum training time")
    arguments = parser.parse_args()
    # Whatever a library prints goes to stderr, so that stdout carries only the responses.
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    print(
        f"mostlyai-engine {engine.__version__}, {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}",
        file=sys.stderr,
    )

    table = pd.read_parquet(arguments.train_path)
    budget = {} if arguments.minutes is None else {"max_training_time": arguments.minutes}
    with engine.TabularARGN(random_state=0, **budget) as model:
        start_time = time.perf_counter()
        model.fit(table)
        print(json.dumps({"seconds": time.perf_counter() - start_time}), file=responses)
        for line in sys.stdin:
            start_time = time.perf_counter()
            synthetic = model.sample(int(line), batch_size=SAMPLING_BATCH_SIZE)
            seconds = time.perf_counter() - start_time
            synthetic.to_parquet(arguments.sample_path)
            print(json.dumps({"seconds": seconds}), file=responses)


if __name__ == "__main__":
    main()
