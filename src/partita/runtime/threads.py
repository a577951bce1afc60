"""Parallel work that releases the GIL, on as many threads as PyTorch uses."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_CHUNKS_PER_THREAD = 64


def map_in_threads[Result](function: Callable[[int], Result], count: int) -> list[Result]:
    """Map over `range(count)` in chunks: a task costs more than decoding a small image does."""
    import torch

    thread_count = torch.get_num_threads()
    chunks = np.array_split(np.arange(count), min(count, _CHUNKS_PER_THREAD * thread_count))
    with ThreadPoolExecutor(thread_count) as pool:
        chunk_results = pool.map(lambda chunk: list(map(function, chunk)), chunks)
        return [result for results in chunk_results for result in results]
