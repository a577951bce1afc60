"""The evaluator of each modality."""

from partita.data.space import Modality
from partita.errors import PartitaError
from partita.evaluation.base import Evaluator, EvaluatorOptions
from partita.evaluation.images import ImageEvaluator
from partita.evaluation.inputs import Inputs
from partita.evaluation.tables import TableEvaluator
from partita.model import Model

EVALUATORS: dict[Modality, type[Evaluator]] = {"table": TableEvaluator, "image": ImageEvaluator}


def create_evaluator(inputs: Inputs, options: EvaluatorOptions) -> Evaluator:
    """Return the evaluator for the modality of `inputs`, which they must all share."""
    expected = _get_modality(inputs.real)
    for parameter, content in (("train", inputs.train), ("synthetic", inputs.synthetic)):
        if content is not None and (actual := _get_modality(content)) != expected:
            raise PartitaError(
                f"`{parameter}` must have the modality of `real`, {expected!r}; got {actual!r}."
            )
    return EVALUATORS[expected].from_inputs(inputs, options)


def _get_modality(content: object) -> Modality:
    if isinstance(content, Model):
        return content.codec.space.modality
    return next(
        modality
        for modality, evaluator in EVALUATORS.items()
        if isinstance(content, evaluator.content_types)
    )
