"""Training of the prior over a row's tokens, by maximum likelihood."""

from collections.abc import Iterator
from copy import deepcopy

from torch import Tensor

from partita.data.space import Space
from partita.denoiser.config import TrainingConfig
from partita.priors.autoregressive import AutoregressivePrior
from partita.settings import Settings
from partita.training.batches import BatchSource
from partita.training.stages.validated import ValidatedStage
from partita.training.state import StageState, Status
from partita.training.token_training import (
    BATCH_SIZE,
    build_token_optimizers,
    compute_token_loss,
    train_token_network,
)

# The held-out loss is lowest after about this many updates and passes over the data.
_BASE_UPDATE_COUNT = 200
_EPOCH_COUNT = 6
_MAX_VALIDATION_COUNT = 2000


class PriorStage(ValidatedStage):
    """Every rank computes the same updates, as the network is too small to gain from sharing."""

    name = "prior"
    title = "Learning tokens"

    @classmethod
    def applies_to(cls, space: Space, settings: Settings) -> bool:
        return space.vocabulary is not None

    @classmethod
    def plan(
        cls, training: TrainingConfig, previous: StageState | None, seconds: float
    ) -> StageState:
        return StageState(cls.name, training.updates, training.prior_share * seconds)

    def run(self) -> Iterator[Status]:
        context, state, prior = self.context, self.state, self.denoiser.prior
        assert isinstance(prior, AutoregressivePrior)
        state.max_updates = _BASE_UPDATE_COUNT + _EPOCH_COUNT * len(context.train) // BATCH_SIZE
        if state.updates is not None:
            state.updates = min(state.updates, state.max_updates)

        def get_batch(update: int) -> Tensor:
            indices = context.train.get_batch_indices(self.name, update, BATCH_SIZE)
            return self._get_rows(context.train, indices)

        online = deepcopy(prior.network).requires_grad_(True)
        optimizers = build_token_optimizers(online, self.config.training.is_pretrained)

        def optimize() -> Iterator[Tensor]:
            self.restore_components(optimizers)
            seed = self.config.training.seed
            return train_token_network(
                online, optimizers, get_batch, state, seed, context.distributed
            )

        holdout = self._get_rows(context.holdout, context.holdout.indices[:_MAX_VALIDATION_COUNT])
        yield from self.train_average(
            prior.network, online, optimize, lambda: compute_token_loss(prior.network, holdout)
        )

    def _get_rows(self, source: BatchSource, indices: Tensor) -> Tensor:
        vocabulary = self.config.space.vocabulary
        assert vocabulary is not None
        tokens = vocabulary.extract_tokens(source.compact[indices])
        rows = AutoregressivePrior.join_columns(
            source.classes[indices], source.clusters[indices], tokens
        )
        return rows.to(self.denoiser.device)
