"""Selection of the fewest steps whose rows cannot be told from those of a table's usual number."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

from partita.data.space import Space
from partita.denoiser.config import TrainingConfig
from partita.settings import Settings
from partita.training.stages.base import Stage
from partita.training.state import StageState, Status

_CANDIDATES = (1, 2)
# With this many pairs of rows, the AUC has a standard error of about 0.003.
_PAIR_COUNT = 8192
_MAX_AUC = 0.51
# The trees miss more of a difference in a wider table.
_MAX_VALUE_COUNT = 64
# The test takes about two seconds, which a smaller budget cannot spare.
_MIN_UPDATE_COUNT = 500
_MIN_SECONDS = 30


class StepCountStage(Stage):
    """Rows of one seed are paired across step counts, so they differ only by the solver's error."""

    name = "step count"
    title = "Selecting steps"

    @classmethod
    def applies_to(cls, space: Space, settings: Settings) -> bool:
        is_narrow = space.dense_count > 0 and space.value_count <= _MAX_VALUE_COUNT
        return space.modality == "table" and is_narrow

    @classmethod
    def plan(
        cls, training: TrainingConfig, previous: StageState | None, seconds: float
    ) -> StageState:
        is_long = seconds >= _MIN_SECONDS
        if training.updates is not None:
            is_long = training.updates >= _MIN_UPDATE_COUNT
        return StageState(cls.name, updates=1 if is_long else 0)

    def run(self) -> Iterator[Status]:
        # Fewer steps weaken the effect of a class, which the trees would miss for a rare one.
        if not self.config.architecture.is_conditional:
            yield from self.iterate_rounds(self._select_step_count)

    def _select_step_count(self) -> None:
        reference = self.generate_samples(_PAIR_COUNT).cpu().numpy()
        for step_count in _CANDIDATES:
            rows = self.generate_samples(_PAIR_COUNT, step_count).cpu().numpy()
            auc = self.context.distributed.all_reduce_max(compute_paired_auc(reference, rows))
            if auc <= _MAX_AUC:
                self.denoiser.config = replace(self.config, step_count=step_count)
                return


def compute_paired_auc(reference: np.ndarray, rows: np.ndarray) -> float:
    """Train boosted trees to tell the two apart on half of the pairs, and score the other half."""
    train, test = (np.vstack([reference[half::2], rows[half::2]]) for half in (0, 1))
    labels = np.arange(len(train)) >= len(train) // 2
    trees = HistGradientBoostingClassifier(max_iter=40, max_bins=63, early_stopping=False)
    return float(roc_auc_score(labels, trees.fit(train, labels).decision_function(test)))
