"""Fitting of the moment heads and the label head to the frozen denoiser."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from partita.denoiser.config import TrainingConfig
from partita.denoiser.heads import MomentHeads
from partita.training.loop import build_optimizers, compute_mean_loss
from partita.training.losses import compute_heads_loss
from partita.training.stages.base import Stage
from partita.training.state import StageState, Status

_LEARNING_RATE = 4e-3
# The fraction of the run's time, where no denoiser is trained first.
_STANDALONE_TIME_FRACTION = 0.2
# After early stopping, the heads get up to this multiple of the time that the denoiser used.
_EARLY_STOPPING_SHARE = 0.3
_VARIANCE_BATCH_SIZE = 4096
# A batch of this many values needs no repeated rows.
_VARIANCE_VALUE_COUNT = 2**19
# Each cluster's variance is shrunk toward the overall mean with this many pseudo-samples.
_VARIANCE_PRIOR_COUNT = 8
# The heads' losses divide by the variance, which is 0 for constant data.
_MIN_SHARED_VARIANCE = 1e-6


class HeadsStage(Stage):
    name = "heads"
    title = "Fitting heads"
    is_watched = True

    @classmethod
    def plan(
        cls, training: TrainingConfig, previous: StageState | None, seconds: float
    ) -> StageState:
        if previous is None:
            return StageState(cls.name, training.updates, _STANDALONE_TIME_FRACTION * seconds)
        share = training.heads_share
        remaining = 0.9 * (1 + share - previous.spent)
        useful = previous.spent * max(share, _EARLY_STOPPING_SHARE)
        updates = None if previous.updates is None else max(1, round(share * previous.update))
        return StageState(cls.name, updates, min(remaining, useful) * previous.seconds)

    def run(self) -> Iterator[Status]:
        denoiser, state, training = self.denoiser, self.state, self.config.training
        modules = denoiser.moments, denoiser.label_head
        heads = nn.ModuleList(module for module in modules if module is not None)
        if not heads:
            return
        if denoiser.moments is not None and not state.update:
            self._measure_shared_variance(denoiser.moments)

        optimizers = build_optimizers(heads, "adam", _LEARNING_RATE)
        if (network := denoiser.label_network) is not None:  # it trains as the denoiser did
            adam, *others = build_optimizers(network, training.optimizer, training.learning_rate)
            optimizers[0].add_param_group(adam.param_groups[0])
            optimizers += others
            heads.append(network)
        heads.requires_grad_(True)
        compute_loss = partial(compute_heads_loss, denoiser)
        for loss in self.optimize(denoiser, heads, compute_loss, optimizers, decay=True):
            is_last = state.spent == 1
            yield self.get_status(compute_mean_loss([loss], state.update) if is_last else None)
        heads.requires_grad_(False)

    @torch.no_grad()
    def _measure_shared_variance(self, heads: MomentHeads) -> None:
        """Run Analytic-DPM's pass over the data, for each noise level and cluster."""
        denoiser, cluster_count = self.denoiser, self.config.cluster_count
        sufficient_size = math.ceil(_VARIANCE_VALUE_COUNT / self.config.space.value_count)
        size = min(_VARIANCE_BATCH_SIZE, max(sufficient_size, len(self.context.train)))
        size = self.get_evaluation_batch_size(size)
        for knot, t in enumerate(heads.compute_knot_times()):
            batch = self.context.train.sample_batch(denoiser, "variance", knot, size, t=t)
            mean, error_scale = denoiser(batch.state, t, batch.condition).estimate(batch.cluster)
            errors = (batch.x - mean).square()
            if batch.is_valid is not None:
                valid_fraction = batch.is_valid.float().mean().clamp_min(1e-6)
                errors = errors.where(batch.is_valid, 0) / valid_fraction
            ratios = errors.flatten(1).mean(1) / error_scale.square()
            sums = batch.cluster.bincount(ratios, cluster_count)
            counts = batch.cluster.bincount(minlength=cluster_count)
            prior_sum = _VARIANCE_PRIOR_COUNT * ratios.mean()
            heads.shared[knot] = (sums + prior_sum) / (counts + _VARIANCE_PRIOR_COUNT)
        heads.shared.clamp_min_(_MIN_SHARED_VARIANCE)
