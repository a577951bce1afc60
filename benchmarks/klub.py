"""Compare the KLUB loss with float64 `torch.distributions`, and time its share of an update.

python benchmarks/klub.py IMAGES.npz
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.distributions import Dirichlet, kl_divergence

from common import (
    UNLIMITED_UPDATES,
    describe_hardware,
    format_milliseconds,
    format_ratios,
    iterate_updates,
    load_dataset,
    print_table,
    time_interleaved,
)
from partita import DirichletProcess
from partita.data.dataset import Dataset
from partita.processes.dirichlet.groupings import build_named_grouping
from partita.runtime import rng
from partita.settings import make_settings
from partita.training.trainer import Trainer

type Loss = Callable[[Tensor, Tensor, Tensor], Tensor]

IMAGE_SHAPE = (3, 32, 32)
BATCH_SIZE = 64
REFERENCE_NAME = "float64 torch"

# The published settings, which are the defaults of `DirichletProcess`.
ETA = 1e4
SCALE = 0.39
SHIFT = 0.6
OMEGA = 0.99
PI = 0.95


def compute_reference_loss(estimate: Tensor, x: Tensor, t: Tensor) -> Tensor:
    """Compute `ω KL(reverse steps) + (1 − ω) KL(marginals)` per value, with a group per channel.

    Args:
        estimate: The estimate of `x`, (B, C, H, W).
        x: The clean images, in [0, 1].
        t: The times, (B,). The reverse step ends at `s = π t`.
    """
    group_size = IMAGE_SHAPE[1] * IMAGE_SHAPE[2]
    alpha_t, alpha_s = (
        (10 - 23 * time).sigmoid()[:, None, None] for time in (t.double(), PI * t.double())
    )
    shares = [(SCALE * image.double().flatten(2) + SHIFT) / group_size for image in (estimate, x)]

    def compute_divergence(increment: Tensor, alpha: Tensor) -> Tensor:
        means = (torch.cat([increment * p, 1 - alpha * p.sum(2, keepdim=True)], 2) for p in shares)
        distributions = (Dirichlet(ETA * group_size * mean, validate_args=False) for mean in means)
        return kl_divergence(*distributions).sum(1)

    step_term = compute_divergence(alpha_s - alpha_t, alpha_s)
    marginal_term = compute_divergence(alpha_t, alpha_t)
    return (OMEGA * step_term + (1 - OMEGA) * marginal_term) / x[0].numel()


def compute_loss_and_gradient(
    loss: Loss, estimate: Tensor, x: Tensor, t: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the loss, (B,), and its gradient with respect to `estimate`, (B, C H W)."""
    estimate = estimate.detach().requires_grad_()
    value = loss(estimate, x, t)
    (gradient,) = torch.autograd.grad(value.sum(), estimate)
    return value.detach(), gradient.flatten(1)


def compare_losses() -> Iterator[list[object]]:
    """Yield each implementation's duration, speed-up and largest relative errors."""
    generator = rng.create_generator(0)
    x = torch.rand(BATCH_SIZE, *IMAGE_SHAPE, generator=generator)
    estimate = (x + 0.05 * torch.randn(x.shape, generator=generator)).clamp(0, 1)
    t = torch.linspace(0.001, 1, len(x))
    process = DirichletProcess(build_named_grouping("channel", IMAGE_SHAPE, 1, 0))
    losses = {
        REFERENCE_NAME: compute_reference_loss,
        "ours": process.loss,
        "ours, compiled": torch.compile(process.loss),
    }
    jobs = {
        name: partial(compute_loss_and_gradient, loss, estimate, x, t)
        for name, loss in losses.items()
    }
    seconds = time_interleaved(jobs, round_count=30)
    expected_value, expected_gradient = jobs[REFERENCE_NAME]()
    for name, job in jobs.items():
        value, gradient = job()
        value_error = (value / expected_value - 1).abs()
        gradient_error = (gradient - expected_gradient).norm(dim=1) / expected_gradient.norm(dim=1)
        yield [
            name,
            format_milliseconds(seconds[name], digits=1),
            format_ratios(seconds[REFERENCE_NAME], seconds[name], digits=1),
            f"{value_error.max():.0e}",
            f"{gradient_error.max():.0e}",
        ]


def measure_process_share(
    dataset: Dataset, preset: str | None, batch_size: int | None, round_count: int
) -> list[object]:
    """Time an update, and the percentage of it that noising and the loss take."""
    settings = make_settings(
        preset, process="dirichlet", batch_size=batch_size, updates=UNLIMITED_UPDATES
    )
    trainer = Trainer(dataset, settings)
    process, config = trainer.denoiser.process, trainer.denoiser.config
    x = dataset.codec.encode(trainer.context.train.compact[: config.training.batch_size])
    t = torch.linspace(0, 1, len(x), device=x.device)

    def run_process() -> None:
        process.noise(x, t)
        compute_loss_and_gradient(process.loss, 0.95 * x, x, t)

    jobs = {"update": partial(next, iterate_updates(trainer)), "process": run_process}
    seconds = time_interleaved(jobs, round_count)
    scaled_seconds = [100 * duration for duration in seconds["process"]]
    percentage = format_ratios(scaled_seconds, seconds["update"], digits=1)
    return [preset or "default", len(x), format_milliseconds(seconds["update"]), percentage]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    dataset = load_dataset(parser.parse_args().data)
    print(describe_hardware())
    print_table(["KLUB", "ms", "× as fast", "Worst error", "Of the gradient"], compare_losses())
    rows = [
        measure_process_share(dataset, preset=None, batch_size=None, round_count=15),
        measure_process_share(dataset, preset="gdd-cifar10", batch_size=8, round_count=4),
    ]
    print_table(["Network", "Batch", "Step, ms", "Noise and loss, %"], rows)


if __name__ == "__main__":
    main()
