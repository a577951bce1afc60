"""Count the operations of each `papers.py EXPERIMENT --full`, and convert them to GPU hours.

python benchmarks/full_size_cost.py

Only the U-Nets' convolutions and matrix products are counted: not the autoencoder, nor Inception.
"""

from collections.abc import Iterator
from functools import cache

import torch
from torch.utils.flop_counter import FlopCounterMode

from common import print_table
from experiments import EXPERIMENTS, Experiment
from papers import FULL_SCORING
from partita.nets.base import Condition, Signature
from partita.nets.unet import UNet
from partita.runtime.hardware import estimate_flops
from partita.settings import Settings, UNetShape, make_settings
from partita.training.defaults import ImageDefaults

# CIFAR-10's pixels, and CelebA-HQ's latents.
PIXEL_SHAPE = (3, 32, 32)
LATENT_SHAPE = (3, 64, 64)
# A backward pass costs two forward passes.
TRAINING_PASS_COUNT = 3


@cache
def count_call_flops(network_shape: UNetShape, is_latent: bool) -> tuple[int, int]:
    """Return the operations for one sample: of the whole network, and of its trunk."""
    shape = LATENT_SHAPE if is_latent else PIXEL_SHAPE
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        network = UNet(network_shape, Signature(shape))
        trunk = network.encode(torch.zeros(1, *shape), torch.zeros(1), Condition())
        trunk_flops = counter.get_total_flops()
        network.decode(trunk, torch.zeros(1, dtype=torch.long))
        return counter.get_total_flops(), trunk_flops


def count_flops(settings: Settings) -> tuple[int, int]:
    """Return the operations for one sample: of the denoiser, and of any separate label network."""
    denoiser, trunk = count_call_flops(settings.network, settings.autoencoder is not None)
    has_label_network = settings.heads.label_network == "separate" and settings.clusters != 1
    return denoiser, trunk if has_label_network else 0


def count_training_flops(settings: Settings) -> float:
    denoiser, label_network = count_flops(settings)
    frozen_denoiser = denoiser if settings.process == "gaussian" else 0
    heads = frozen_denoiser + TRAINING_PASS_COUNT * label_network
    heads_share = settings.heads.share or ImageDefaults.heads_share
    sample_count = settings.updates * settings.batch_size
    return sample_count * (TRAINING_PASS_COUNT * denoiser + heads_share * heads)


def count_sampling_flops(experiment: Experiment) -> Iterator[float]:
    for method in experiment.methods:
        denoiser, label_network = count_flops(make_settings(experiment.preset, **method.training))
        step = denoiser + (label_network if method.sampling.get("merge") == "label" else 0)
        step_counts = (count for count in experiment.step_counts if count <= method.max_step_count)
        yield FULL_SCORING.sample_count * sum(step_counts) * step


def generate_rows(flops_per_hour: float) -> Iterator[list[object]]:
    for name, experiment in EXPERIMENTS.items():
        models = {make_settings(experiment.preset, **m.training) for m in experiment.methods}
        training = sum(map(count_training_flops, models))
        sampling = sum(count_sampling_flops(experiment))
        call, _ = count_flops(make_settings(experiment.preset))
        hours = (f"{flops / flops_per_hour:,.0f}" for flops in (training, sampling))
        yield [f"`{name}`", f"{call / 1e9:.0f}", len(models), *hours]


def main() -> None:
    flops_per_second = estimate_flops(torch.device("cuda"))
    print(f"At a sustained {flops_per_second / 1e12:.0f} TFLOP/s")
    header = ["Experiment", "GFLOP a call", "Models", "Training, hours", "Sampling, hours"]
    print_table(header, generate_rows(3600 * flops_per_second))


if __name__ == "__main__":
    main()
