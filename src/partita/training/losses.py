"""The losses of the denoiser and of its heads."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from partita.denoiser.denoiser import Denoiser, DenoiserOutput
from partita.denoiser.heads import LOG_VARIANCE_RANGE, MomentHeads
from partita.processes.base import broadcast_per_sample
from partita.training.batches import Batch

# Without this limit, a few outliers would dominate the third head's gradient.
_MAX_STANDARDIZED_CUBE = 30.0
_MIN_RELATIVE_VARIANCE = 1e-3
_THIRD_MOMENT_DIVISOR = 10


def compute_denoising_loss(denoiser: Denoiser, batch: Batch) -> Tensor:
    """Return the mean of the process's loss, as the preconditioning weights it over time."""
    output = denoiser(batch.state, batch.t, batch.condition)
    estimate = output.estimate(batch.cluster)
    mean = estimate.mean if batch.is_valid is None else estimate.mean.where(batch.is_valid, batch.x)
    loss = denoiser.process.loss(mean, batch.x, batch.t)
    return output.preconditioner.weight_loss(loss, estimate).mean()


def compute_heads_loss(denoiser: Denoiser, batch: Batch) -> Tensor:
    output = denoiser(batch.state, batch.t, batch.condition)
    losses = []
    if denoiser.moments is not None:
        losses.append(_compute_moments_loss(output, batch, denoiser.moments))
    if denoiser.label_head is not None:
        losses.append(_compute_label_loss(output, batch, denoiser.config.training.label_loss))
    return torch.stack(losses).sum()


def _compute_moments_loss(output: DenoiserOutput, batch: Batch, heads: MomentHeads) -> Tensor:
    estimate = output.estimate(batch.cluster)
    observation, sigma = output.get_observation()
    error = batch.x - estimate.mean
    second = output.run_head(heads.second)
    unit_variance = heads.compute_unit_variance(estimate, batch.t, batch.cluster)
    estimated_noise = observation - estimate.mean
    variance = heads.compute_variance(second, unit_variance, estimated_noise, sigma)
    if heads.form == "npr":  # the likelihood has the minimiser of squared error, and less variance
        second_loss = error.square() / variance + second.clamp(*LOG_VARIANCE_RANGE)
    else:  # the squared error of the prediction of ε², which is Var(ε) + ε̂²
        target = (observation - batch.x).square() - estimated_noise.square()
        second_loss = ((variance - target) / broadcast_per_sample(sigma.square(), error)).square()

    cube = (error * variance.detach().maximum(_MIN_RELATIVE_VARIANCE * unit_variance).rsqrt()) ** 3
    cube = cube.clamp(-_MAX_STANDARDIZED_CUBE, _MAX_STANDARDIZED_CUBE)
    third_loss = (output.run_head(heads.third) - cube).square()
    if batch.is_valid is not None:
        second_loss, third_loss = (
            loss.where(batch.is_valid, 0) for loss in (second_loss, third_loss)
        )
    return second_loss.mean() + third_loss.mean() / _THIRD_MOMENT_DIVISOR


def _compute_label_loss(output: DenoiserOutput, batch: Batch, name: str) -> Tensor:
    """Either loss of DC-DPM's Proposition 5: the posterior minimises both."""
    logits = output.compute_cluster_logits()
    if name == "cross-entropy":
        return cross_entropy(logits, batch.cluster)
    return (logits.softmax(-1) - one_hot(batch.cluster, logits.shape[1])).square().sum(1).mean()
