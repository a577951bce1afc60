"""The heads that are fitted to the frozen denoiser: its error's moments, and `p(k | x_t)`."""

import torch
from torch import Tensor, nn

from partita.clusters.full import FullGaussians
from partita.denoiser.config import ModelConfig
from partita.denoiser.preconditioning import Estimate
from partita.nets.base import Network, zero_initialize
from partita.processes.base import Process, broadcast_per_sample
from partita.processes.schedules import interpolate

VARIANCE_KNOT_COUNT = 17
LOG_VARIANCE_RANGE = (-12, 8)

# Gaussians over more axes are overconfident, and slow to evaluate for every cluster.
_EVIDENCE_RANK = 16
_LABEL_HEAD_WIDTH = 32
_MIN_RELATIVE_LOG_DENSITY = -40
_LOG_INVERSE_TEMPERATURE_RANGE = (-5, 3)


class MomentHeads(nn.Module):
    """The variance and third central moment of `x`, for Analytic-DPM, SN-DDPM and GMS.

    The variance is Analytic-DPM's measured `v` times `exp(F)` in the `npr` form, and times `1 + F`
    in the `sn` form, for the output `F` of `second`. So untrained heads are Analytic-DPM.

    Attributes:
        second: Predicts `F`.
        third: Predicts the skewness.
        shared: The mean squared error in units of `error_scale`, by noise level and cluster,
            (knots, K). The knots are uniform in `log σ`, because a published schedule crosses the
            lowest levels, where the error changes most, in a few percent of its time.
        is_relative: False for the heads of formats 1 and 2. Their knots are uniform in time, and
            `F` is the log squared error in units of `error_scale`, or the squared noise less 1.
    """

    shared: Tensor

    def __init__(self, network: Network, process: Process, config: ModelConfig) -> None:
        super().__init__()
        self.process = process
        self.form = config.architecture.variance_head
        self.is_relative = config.architecture.has_relative_variance
        self.second = network.create_head(hidden=True)
        self.third = network.create_head(hidden=True)
        self.register_buffer("shared", torch.ones(VARIANCE_KNOT_COUNT, config.cluster_count))
        self._log_sigma_range = process.level(torch.tensor([0.0, 1.0])).log().tolist()

    def compute_knot_times(self) -> Tensor:
        """Return the time of each row of `shared`."""
        start, end = self._log_sigma_range if self.is_relative else (0, 1)
        knots = torch.linspace(start, end, len(self.shared), device=self.shared.device)
        return self.process.time_at(knots.exp()) if self.is_relative else knots

    def compute_shared_variance(self, estimate: Estimate, t: Tensor, cluster: Tensor) -> Tensor:
        """Return Analytic-DPM's variance, (B, 1, ...), at the times `t`, (B,) or ()."""
        position = t
        if self.is_relative:
            start, end = self._log_sigma_range
            position = (self.process.level(t).log() - start) / (end - start)
        variance = interpolate(self.shared, position, cluster) * estimate.error_scale.square()
        return broadcast_per_sample(variance, estimate.mean)

    def compute_unit_variance(self, estimate: Estimate, t: Tensor, cluster: Tensor) -> Tensor:
        """Return the variance that `second` corrects, (B, 1, ...)."""
        if self.is_relative:
            return self.compute_shared_variance(estimate, t, cluster)
        return broadcast_per_sample(estimate.error_scale.square(), estimate.mean)

    def compute_variance(
        self, output: Tensor, unit_variance: Tensor, estimated_noise: Tensor, sigma: Tensor
    ) -> Tensor:
        """Convert the `output` of `second` to a variance. In the `sn` form it can be negative.

        `estimated_noise` is the observation less `x̂`, and `sigma` is its noise level.
        """
        if self.form == "npr":
            return unit_variance * output.clamp(*LOG_VARIANCE_RANGE).exp()
        if self.is_relative:
            return unit_variance * (1 + output)
        squared_noise = broadcast_per_sample(sigma.square(), output) * (1 + output)
        return squared_noise - estimated_noise.square()


class LabelHead(nn.Module):
    """`log p(x_t | k)`: that of low-rank Gaussians, tempered and corrected by the network."""

    def __init__(self, network: Network, cluster_count: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.gaussians = FullGaussians(cluster_count, shape, rank=_EVIDENCE_RANK)
        self.layers = nn.Sequential(
            nn.Linear(network.summary_width, _LABEL_HEAD_WIDTH),
            nn.SiLU(),
            zero_initialize(nn.Linear(_LABEL_HEAD_WIDTH, cluster_count + 1)),
        )

    def compute_log_likelihood(self, output: Tensor, observation: Tensor, sigma: Tensor) -> Tensor:
        """Convert the `output` of `layers`, (B, K + 1), to (B, K), up to a constant per row."""
        densities = self.gaussians.compute_log_density(observation, sigma)
        relative = densities.sub_(densities.amax(1, keepdim=True))
        relative.clamp_min_(_MIN_RELATIVE_LOG_DENSITY)
        inverse_temperature = output[:, :1].clamp(*_LOG_INVERSE_TEMPERATURE_RANGE).exp()
        return torch.addcmul(output[:, 1:], relative, inverse_temperature)
