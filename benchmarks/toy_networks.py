"""The networks of the 2D benchmark: a denoiser, and DC-DPM's separate label model."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn

import partita
from partita.nets.custom import CONDITION_WIDTH
from partita.runtime import rng

WIDTH = 64
FREQUENCY_COUNT = 16
FREQUENCY_STD = 2.0
BATCH_SIZE = 512
LEARNING_RATE = 0.01


class FourierMLP(nn.Module):
    """An MLP on random Fourier features, without which it is slow to learn sharp edges."""

    def __init__(self, shape: tuple[int, ...], output_count: int | None = None) -> None:
        super().__init__()
        (dimension,) = shape
        self.register_buffer("frequencies", FREQUENCY_STD * torch.randn(dimension, FREQUENCY_COUNT))
        self.layers = nn.Sequential(
            nn.Linear(dimension + 2 * FREQUENCY_COUNT + CONDITION_WIDTH, WIDTH),
            nn.SiLU(),
            nn.Linear(WIDTH, WIDTH),
            nn.SiLU(),
            nn.Linear(WIDTH, WIDTH),
            nn.SiLU(),
            nn.Linear(WIDTH, output_count or dimension),
        )

    def forward(self, x: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        angles = x @ self.frequencies
        return self.layers(torch.cat([x, angles.sin(), angles.cos(), condition], 1))


class LabelModel(nn.Module):
    """The logits of `p(k | x_t)`. The label head of a custom network is too small for that."""

    def __init__(self, shape: tuple[int, ...], cluster_count: int) -> None:
        super().__init__()
        self.time_embedding = nn.Linear(1, CONDITION_WIDTH)
        self.network = FourierMLP(shape, cluster_count)

    def forward(self, state: Tensor, t: Tensor) -> Tensor:
        return self.network(state, t, self.time_embedding(t.expand(len(state))[:, None]))


def train_label_model(
    process: partita.Process, points: np.ndarray, labels: np.ndarray, update_count: int
) -> LabelModel:
    """Minimise the cross-entropy of the noised `points` (Algorithm 2)."""
    x, clusters = torch.tensor(points).float(), torch.tensor(labels)
    with rng.fork_global_rng(0):
        model = LabelModel(x.shape[1:], labels.max() + 1)
        optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, update_count)
        for _ in range(update_count):
            indices, t = torch.randint(len(x), (BATCH_SIZE,)), torch.rand(BATCH_SIZE)
            logits = model(process.noise(x[indices], t), t)
            nn.functional.cross_entropy(logits, clusters[indices]).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return model.requires_grad_(False)


def sample_label_diffusion(
    model: partita.Model, label_model: LabelModel, count: int, *, steps: int, seed: int
) -> np.ndarray:
    """Sample by DDPM and label diffusion, with `label_model` replacing the label head."""
    chain = model.prepare_chain(count, steps=steps, sampler="ddpm", merge="label", seed=seed)

    def predict(state: Tensor, t: Tensor) -> SimpleNamespace:
        return SimpleNamespace(
            belief=chain.predictor(state, t).belief,
            cluster_weights=lambda: label_model(state, t).softmax(1),
        )

    for step in replace(chain, predictor=predict):
        x = step.x
    return chain.decode(x)
