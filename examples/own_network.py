"""Train a plain PyTorch module with partita, restore it, and drive its reverse chain."""

import torch
from torch import nn

import partita


class Network(nn.Module):
    def __init__(self, column_count, width=64):
        super().__init__()
        self.stem = nn.Linear(column_count, width)
        self.scale = nn.Linear(64, width)  # `condition` has 64 values, and includes the time
        self.layers = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.GLU(),
            nn.Linear(width, 2 * width),
            nn.GLU(),
            nn.Linear(width, column_count),
        )

    def forward(self, x, t, condition):
        return self.layers(self.stem(x) * (1 + self.scale(condition)))


torch.manual_seed(0)
angles = 2 * torch.pi * torch.rand(2000)
ring = torch.stack([angles.cos(), angles.sin()], 1) + 0.03 * torch.randn(2000, 2)

settings = {"clusters": 4, "tokens": "none", "updates": 300, "learning_rate": 0.01}
model = partita.fit(ring, network=Network(2), **settings)
model.save("ring")  # JSON and weights, but no code
model = partita.load("ring", network=Network(2))

# The same noise in two clusters.
noise = torch.randn(500, *model.noise_shape)
first, second = (model.sample(500, noise=noise, cluster=k, seed=0) for k in (0, 1))

# The sampling loop itself, here with another kernel.
setup = model.prepare_chain(500, steps=10, seed=0)
kernel = partita.DDPM(setup.process)
steps = partita.reverse_chain(setup.predictor, kernel, setup.state, setup.cluster, setup.times)
*_, last = steps
samples = setup.decode(last.x)
print("radius:", samples.norm(dim=1).mean(), "±", samples.norm(dim=1).std())
