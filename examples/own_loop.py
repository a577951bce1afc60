"""Use the Dirichlet process and its loss with a custom network and training loop."""

from itertools import pairwise

import torch
from torch import nn

from partita import DirichletProcess

torch.manual_seed(0)
concentrations = torch.tensor([[30.0, 5.0, 5.0], [4.0, 6.0, 30.0]])
shares = torch.distributions.Dirichlet(concentrations[(torch.rand(4000) < 0.3).long()]).sample()

# One group of three parts that sum to 1.
process = DirichletProcess(grouping=torch.zeros(3, dtype=int), closed=torch.ones(3, dtype=bool))
network = nn.Sequential(nn.Linear(4, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 3))


def estimate_x(state, t):
    inputs, time_input = process.network_input(state, t)
    output = network(torch.cat([inputs, time_input.expand(len(state))[:, None]], 1))
    return process.network_guess(output, state, t)


optimizer = torch.optim.Adam(network.parameters(), 1e-2)
lr_scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=1500)
for _ in range(lr_scheduler.total_iters):
    x, t = shares[torch.randint(len(shares), (256,))], torch.rand(256)
    process.loss(estimate_x(process.noise(x, t), t), x, t).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    lr_scheduler.step()

with torch.no_grad():
    times = torch.linspace(1, 0.2, 300)
    state = process.prior(shares.mean(0).expand(2000, -1), times[0])
    for t, s in pairwise(times):
        state = process.reverse(state, estimate_x(state, t), t, s)
    samples = estimate_x(state, times[-1])
print("mean:", shares.mean(0), samples.mean(0), "\nstd:", shares.std(0), samples.std(0))
