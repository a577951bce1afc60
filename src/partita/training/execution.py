"""The choices that change the speed of a run and not its result. Each machine makes its own."""

import math
from typing import NamedTuple

import torch

from partita.denoiser.config import ModelConfig
from partita.runtime.distributed import DistributedContext
from partita.runtime.hardware import get_memory_budget, has_compiler
from partita.settings import AdoptedShape, CustomShape, MLPShape, Settings, UNetShape
from partita.training.defaults import get_defaults

# Compiling takes a minute or two, which a shorter run does not recover.
_MIN_COMPILED_MINUTES = 10
_MIN_COMPILED_UPDATES = 20_000
# The number of tensors in the shape of a sample that the preconditioning and the loss keep.
_SAMPLE_COPY_COUNT = 40


class Execution(NamedTuple):
    """Each process takes its part of a batch in `pass_count` passes of `micro_batch_size`."""

    micro_batch_size: int
    pass_count: int
    is_compiled: bool


def plan_execution(
    config: ModelConfig, settings: Settings, device: torch.device, distributed: DistributedContext
) -> Execution:
    """`settings` are those of the current call, which may be resuming on another machine."""
    micro_batch_size = settings.micro_batch or _estimate_max_batch_size(config, device)
    local_batch_size = config.training.batch_size // distributed.world_size
    pass_count = int(distributed.all_reduce_max(math.ceil(local_batch_size / micro_batch_size)))
    should_compile = settings.compile
    if should_compile is None:
        minutes = settings.minutes or get_defaults(config.space).minutes
        is_long = minutes >= _MIN_COMPILED_MINUTES
        if settings.updates is not None:
            is_long = settings.updates >= _MIN_COMPILED_UPDATES
        should_compile = is_long and device.type == "cuda"  # a CPU gains little
        should_compile &= isinstance(config.architecture.network, MLPShape | UNetShape)
    return Execution(micro_batch_size, pass_count, should_compile and has_compiler(device))


def _estimate_max_batch_size(config: ModelConfig, device: torch.device) -> int:
    """Estimate how many samples' float32 activations fit in memory."""
    network, space = config.architecture.network, config.space
    if isinstance(network, CustomShape):  # its activations are unknown
        return config.training.batch_size
    if isinstance(network, AdoptedShape):  # its blocks are like those of ADM
        widths, blocks = network.config["block_out_channels"], network.config["layers_per_block"]
        network = UNetShape(tuple(widths), blocks, family="adm")
    if isinstance(network, UNetShape):
        position_count = math.prod(space.shape[1:]) / network.patch**2
        values_per_position = sum(width / 4**depth for depth, width in enumerate(network.widths))
        maps_per_block = 4 if network.family == "lean" else 10
        block_count = 2 * network.blocks + 1
        activation_count = position_count * values_per_position * block_count * maps_per_block
    else:
        assert isinstance(network, MLPShape)
        activation_count = 10 * network.width * (network.blocks + 1)
    sample_bytes = 4 * (activation_count + _SAMPLE_COPY_COUNT * space.value_count)
    return max(1, int(get_memory_budget(device) / sample_bytes))
