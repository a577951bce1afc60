"""What the network receives, and how its output becomes an estimate of the data."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from partita.clusters.gaussians import ClusterGaussians, GaussianBatch, GaussianSelector
from partita.clusters.spectral import SpectralGaussians
from partita.processes.base import Process, broadcast_per_sample

# Runs the decoder and its output head, given a cluster-specific second input or `None`.
type Decoder = Callable[[Tensor | None], Tensor]


class Estimate(NamedTuple):
    """The network's estimate of the data.

    Attributes:
        mean: `x̂`, (B, ...).
        error_scale: The approximate standard deviation of `x − x̂`, (B,). It is the unit of the
            losses and the heads.
    """

    mean: Tensor
    error_scale: Tensor


class Preconditioner(ABC):
    """The preconditioning of one network call, on `state`, (B, ...), at time `t`, (B,) or ().

    Attributes:
        input_count: How many tensors in the shape of a sample the network receives.
        output_count: How many it returns.
        uses_all_parameters: Whether every parameter of the network gets a gradient.
    """

    input_count: ClassVar[int] = 1
    output_count: ClassVar[int] = 1
    uses_all_parameters: ClassVar[bool] = True

    def __init__(
        self, process: Process, gaussians: ClusterGaussians, state: Tensor, t: Tensor
    ) -> None:
        self.process = process
        self.gaussians = gaussians
        self.state = state
        self.t = t

    @abstractmethod
    def compute_inputs(self) -> tuple[Tensor, Tensor]:
        """Return the network's input and its time input, which do not depend on the cluster."""

    @abstractmethod
    def estimate(self, decoder: Decoder, cluster: Tensor, select: GaussianSelector) -> Estimate:
        """Run `decoder`, and convert its output to an estimate for each sample's `cluster`."""

    def weight_loss(self, loss: Tensor, estimate: Estimate) -> Tensor:
        """Weight the process's `loss`, (B,), over time."""
        return loss


class DirectPreconditioner(Preconditioner):
    """The papers' form: the network predicts the noise or the data directly."""

    uses_all_parameters = False  # the decoder's second input is unused

    def compute_inputs(self) -> tuple[Tensor, Tensor]:
        return self.process.network_input(self.state, self.t)

    def estimate(self, decoder: Decoder, cluster: Tensor, select: GaussianSelector) -> Estimate:
        sigma = self.process.level(self.t).expand(len(cluster))
        mean = self.process.network_guess(decoder(None), self.state, self.t)
        return Estimate(mean, sigma * (1 + sigma.square()).rsqrt())


class BalancedDirectPreconditioner(DirectPreconditioner):
    """The direct form, with a loss whose gradient has a similar size at every time."""

    def weight_loss(self, loss: Tensor, estimate: Estimate) -> Tensor:
        """Divide by the typical error of the network's output, to which that size is due."""
        return loss / (self.process.loss_scale(self.t).sqrt() * estimate.error_scale)


class ResidualPreconditioner(Preconditioner):
    """The network corrects the exact denoiser of the cluster's Gaussian.

    On an axis with eigenvalue `λ`, for the observation `y` and the network's output `F`:

        ŷ = μ + g (y − μ) + √(g σ²) F,    g = λ/(λ + σ²)

    `g` is the Wiener gain, and `g σ²` the variance of the Gaussian denoiser's error.
    """

    def __init__(
        self, process: Process, gaussians: ClusterGaussians, state: Tensor, t: Tensor
    ) -> None:
        super().__init__(process, gaussians, state, t)
        self.observation = process.observe(state, t)
        self.sigma = process.level(t)
        self.noise_variance = broadcast_per_sample(self.sigma.square(), self.observation)

    def compute_inputs(self) -> tuple[Tensor, Tensor]:
        centered = self.observation - self.gaussians.mean.mean(0)
        return self._normalize(centered), self.sigma.log() / 4

    def estimate(self, decoder: Decoder, cluster: Tensor, select: GaussianSelector) -> Estimate:
        batch = select(cluster)
        total_variance = batch.eigenvalues + self.noise_variance
        wiener_gain = batch.eigenvalues / total_variance
        coefficients = batch.to_basis(self.observation - batch.mean)
        white = coefficients * total_variance.rsqrt()
        correction = self._compute_correction(decoder, batch, white, wiener_gain, total_variance)
        error_variance = wiener_gain * self.noise_variance
        denoised = torch.addcmul(
            wiener_gain * coefficients, error_variance.sqrt(), batch.to_basis(correction)
        )
        mean = self.process.data(batch.mean + batch.from_basis(denoised))
        return Estimate(mean, error_variance.flatten(1).mean(1).sqrt())

    def weight_loss(self, loss: Tensor, estimate: Estimate) -> Tensor:
        """The Gaussian denoiser gets a loss of 1 at every time."""
        return loss / (self.process.loss_scale(self.t) * estimate.error_scale.square())

    def _normalize(self, centered: Tensor) -> Tensor:
        gaussians = self.gaussians
        variance = gaussians.eigenvalues.mean() + gaussians.mean.var(0, correction=0).mean()
        return centered * (variance + self.noise_variance).rsqrt()

    def _compute_correction(
        self,
        decoder: Decoder,
        batch: GaussianBatch,
        white: Tensor,
        wiener_gain: Tensor,
        total_variance: Tensor,
    ) -> Tensor:
        """Return `F`, given the whitened coefficients `white` of the observation."""
        return decoder(batch.from_basis(white))


class GatedResidualPreconditioner(ResidualPreconditioner):
    """The residual form for images, in which the network also gates two frequency bands.

    The bands are those just below and just above the noise. Keeping detail near edges and dropping
    it elsewhere is the first thing that a Gaussian gets wrong. It is also a product, which plain
    layers are slow to learn.
    """

    input_count = 2
    output_count = 3
    gaussians: SpectralGaussians

    def _normalize(self, centered: Tensor) -> Tensor:
        """Concatenate a whitened and a smoothed copy of the image."""
        gaussians = self.gaussians
        eigenvalues = gaussians.eigenvalues.mean(0)
        coefficients = gaussians.to_basis(centered)
        total_variance = eigenvalues + self.noise_variance
        gains = total_variance.rsqrt(), 2 * eigenvalues / total_variance
        return torch.cat([gaussians.from_basis(coefficients * gain) for gain in gains], 1)

    def _compute_correction(
        self,
        decoder: Decoder,
        batch: GaussianBatch,
        white: Tensor,
        wiener_gain: Tensor,
        total_variance: Tensor,
    ) -> Tensor:
        correction, *gates = decoder(None).chunk(3, 1)
        noise_fraction = self.noise_variance / total_variance
        band_pass = 2 * white * (wiener_gain * noise_fraction).sqrt()
        for gate, side in zip(gates, (noise_fraction, wiener_gain), strict=True):
            correction = correction.addcmul(gate, batch.from_basis(band_pass * side.sqrt()))
        return correction


PRECONDITIONERS: dict[str, type[Preconditioner]] = {
    "direct": DirectPreconditioner,
    "balanced-direct": BalancedDirectPreconditioner,
    "residual": ResidualPreconditioner,
    "gated-residual": GatedResidualPreconditioner,
}
