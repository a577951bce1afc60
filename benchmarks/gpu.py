"""A GPU's results beside the CPU's, and its speed beside diffusers. It needs no data.

python benchmarks/gpu.py             # neither side compiled
python benchmarks/gpu.py --compile   # training with torch.compile on both sides
python benchmarks/gpu.py --small     # a quick check of this script, on any device
"""

import argparse
import warnings
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
import torch
from diffusers import DPMSolverMultistepScheduler

import partita
from common import describe_hardware, format_quartiles, format_ratios, print_table, time_interleaved
from image_peer import PeerTrainer, build_equivalent_network, count_parameters, run_peer_chain
from partita.data.dataset import Dataset
from partita.data.reading import read_data
from partita.runtime.hardware import enable_tensor_cores, select_device
from partita.settings import make_settings
from partita.training.batches import Batch
from partita.training.losses import compute_denoising_loss
from partita.training.trainer import Trainer

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(0, 256, (2000, 32, 32, 3), np.uint8)
TABLE = RANDOM.dirichlet(np.ones(40), 2000).round(4)
LABELS = np.arange(2000) % 10
STEP_COUNT = 10
CONFIGURATIONS = {
    "default": (None, {}),
    "default, Dirichlet": (None, {"process": "dirichlet"}),
    "dc-dpm-cifar10": ("dc-dpm-cifar10", {}),
    "gdd-cifar10": ("gdd-cifar10", {}),
}


def create_trainer(data: np.ndarray, preset: str | None, **changes) -> tuple[Trainer, Dataset]:
    settings = make_settings(preset, updates=10**6, held_out=0, **changes)
    dataset = Dataset.from_raw(read_data(data, settings, LABELS), settings)
    return Trainer(dataset, settings), dataset


def run_updates(updates: Iterator[object], count: int) -> None:
    deque(islice(updates, count), maxlen=0)


def count_synchronizations(updates: Iterator[object]) -> int | str:
    """Count how often the host waits for the GPU in one update."""
    if select_device().type != "cuda":
        return "not CUDA"
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True, action="always") as caught:
        next(updates)
    torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing CUDA operation" in str(warning.message) for warning in caught)


def compare_with_cpu(data: np.ndarray, process: str) -> list[object]:
    """After some training, compare one batch's float32 loss and gradient on the two devices."""
    trainer, _ = create_trainer(data, None, process=process, precision="float32", compile=False)
    updates = trainer.run(seconds=0)
    run_updates(updates, 10)
    synchronization_count = count_synchronizations(updates)
    updates.close()
    batch = trainer.context.train.sample_batch(trainer.denoiser, "check", 0, 32)
    results = []
    for device in (select_device(), torch.device("cpu")):
        denoiser = trainer.denoiser.copy_to(device).requires_grad_(True)
        condition = batch.condition._make(c if c is None else c.to(device) for c in batch.condition)
        tensors = (tensor.to(device) for tensor in (batch.x, batch.cluster, batch.state, batch.t))
        loss = compute_denoising_loss(denoiser, Batch(*tensors, condition))
        (gradient,) = torch.autograd.grad(loss, denoiser.network.stem.weight)
        results.append((loss.detach().cpu(), gradient.cpu()))
    errors = [f"{(a - b).norm() / b.norm():.0e}" for a, b in zip(*results, strict=True)]
    return [trainer.denoiser.config.space.modality, process, *errors, synchronization_count]


def compare_with_peer(name: str, is_compiled: bool, is_small: bool) -> Iterator[list[object]]:
    preset, changes = CONFIGURATIONS[name]
    update_count, sample_count, round_count = (2, 32, 2) if is_small else (20, 1024, 5)
    if is_small:
        network = {"type": "unet", "widths": [32, 32, 32], "blocks": 1}
        changes = changes | {"batch_size": 4, "network": network}
    trainer, dataset = create_trainer(
        IMAGES, preset, precision="bfloat16", compile=is_compiled, **changes
    )
    model, device = partita.Model(trainer.denoiser), select_device()
    batch_size, updates = model.settings.batch_size, trainer.run(seconds=0)
    peer = build_equivalent_network(model.settings.network, 3)
    peer_trainer = PeerTrainer(peer, dataset, batch_size, True, True)
    noise = torch.randn(sample_count, 3, 32, 32, device=device)
    scheduler = DPMSolverMultistepScheduler()

    def train_peer() -> None:
        with enable_tensor_cores(device):
            peer_trainer.run_updates(update_count)

    def sample_peer() -> None:
        with enable_tensor_cores(device):
            run_peer_chain(peer.eval(), scheduler, noise, STEP_COUNT).cpu()

    def time_task(task: str, image_count: int, ours, theirs) -> list[object]:
        seconds = time_interleaved({"ours": ours, "peer": theirs}, round_count)
        rates = (
            format_quartiles((image_count / t for t in times), 0) for times in seconds.values()
        )
        networks = trainer.denoiser.network, peer
        sizes = "; ".join(f"{count_parameters(network) / 1e6:.1f}M" for network in networks)
        return [name, sizes, task, *rates, format_ratios(seconds["peer"], seconds["ours"])]

    if is_compiled:
        peer.compile()
    train = partial(run_updates, updates, update_count)
    yield time_task("training", update_count * batch_size, train, train_peer)
    updates.close()
    if not is_compiled:
        sample = partial(model.sample, sample_count, steps=STEP_COUNT)
        yield time_task(f"sampling, {STEP_COUNT} calls", sample_count, sample, sample_peer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--only", choices=CONFIGURATIONS, action="append")
    arguments = parser.parse_args()
    print(describe_hardware())
    if not arguments.only:
        processes = ("gaussian", "dirichlet")
        print_table(
            ["Data", "Process", "Error in the loss", "in the gradient", "Host waits in an update"],
            (compare_with_cpu(data, process) for data in (TABLE, IMAGES) for process in processes),
        )
    print_table(
        ["Settings", "Weights: ours; peer's", "Task", "Images a second", "Peer's", "Ratio"],
        (
            row
            for name in arguments.only or CONFIGURATIONS
            for row in compare_with_peer(name, arguments.compile, arguments.small)
        ),
    )


if __name__ == "__main__":
    main()
