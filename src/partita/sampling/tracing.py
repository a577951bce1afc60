"""Snapshots of a model's forward and reverse chains, for figures."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from partita.errors import PartitaError
from partita.sampling.sampler import Sampler


class ChainTrace(NamedTuple):
    """Each list holds encoded samples, (B, ...), at successive times of its chain.

    Attributes:
        forward: The states of a forward chain that starts from the reverse chain's samples.
        reverse: The states of the reverse chain.
        estimate: The denoiser's estimates along the reverse chain.
    """

    forward: list[Tensor]
    reverse: list[Tensor]
    estimate: list[Tensor]


def trace_chains(sampler: Sampler, min_sample_count: int, max_snapshot_count: int) -> ChainTrace:
    if not sampler.step_count:
        raise PartitaError("`steps` must be at least 1 to trace a chain; got 0.")
    process = sampler.denoiser.process
    generators = sampler.create_generators(range(math.ceil(min_sample_count / sampler.block_size)))
    positions = np.linspace(0, sampler.step_count - 1, max_snapshot_count)
    indices = np.unique(positions.round().astype(int)).tolist()
    assignment, all_steps = sampler.run_chain(generators)
    steps = [step for index, step in enumerate(all_steps) if index in indices]
    reverse_times, x = sampler.times[indices], steps[-1].x

    forward_times = reverse_times.flip(0)
    forward_states = [process.noise(x, forward_times[0], generators)]
    for s, t in pairwise(forward_times):
        forward_states.append(process.forward(forward_states[-1], x, s, t, generators))

    def convert_to_data(states: list[Tensor], times: Tensor) -> list[Tensor]:
        observations = (process.observe(*pair) for pair in zip(states, times, strict=True))
        return [assignment.append_tokens(process.data(values)) for values in observations]

    return ChainTrace(
        convert_to_data(forward_states, forward_times),
        convert_to_data([step.state for step in steps], reverse_times),
        [assignment.append_tokens(step.x) for step in steps],
    )
