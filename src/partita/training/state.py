"""The progress of a stage: as checkpoints store it, and as users are told it."""

from typing import NamedTuple

import msgspec


class StageState(msgspec.Struct):
    """A stage's budget, of `updates` or else of `seconds`, and its progress.

    Attributes:
        name: A key of `STAGES`.
        max_updates: The update at which a budget of `seconds` ends, if time remains.
        update: The number of completed updates.
        spent: The fraction of the budget that is used.
        last_validation_update: The update at which the losses were last computed.
        best_update: The update at which the held-out loss was lowest.
        best_loss: That loss.
        is_stopped_early: Whether the held-out loss has clearly risen since.
    """

    name: str
    updates: int | None = None
    seconds: float = 0.0
    update: int = 0
    spent: float = 0.0
    last_validation_update: int = msgspec.field(default=0, name="checked")
    best_update: int = 0
    best_loss: float | None = msgspec.field(default=None, name="best_score")
    is_stopped_early: bool = msgspec.field(default=False, name="stopped")
    max_updates: int | None = None


class Status(NamedTuple):
    """The progress of a run after one update.

    Attributes:
        stage: The stage's name. `watch` is told of `denoiser` and `heads`.
        update: The number of the stage's completed updates.
        spent: The fraction of the stage's budget that is used.
        loss: The mean training loss since the last validation. It is given at validations only.
        held_out: The loss on held-out samples, likewise.
    """

    stage: str
    update: int
    spent: float
    loss: float | None = None
    held_out: float | None = None
