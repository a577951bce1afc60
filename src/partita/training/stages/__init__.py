"""The resumable parts of a run, by name. A recipe lists the ones that it runs."""

from partita.training.stages.backgrounds import BackgroundsStage
from partita.training.stages.base import Stage
from partita.training.stages.calibration import CalibrationStage
from partita.training.stages.denoiser import DenoiserStage
from partita.training.stages.distillation import DistillationStage
from partita.training.stages.emphasis import EmphasisStage
from partita.training.stages.heads import HeadsStage
from partita.training.stages.prior import PriorStage
from partita.training.stages.solver import SolverStage
from partita.training.stages.step_count import StepCountStage

STAGES: dict[str, type[Stage]] = {
    stage.name: stage
    for stage in (
        PriorStage,
        DenoiserStage,
        HeadsStage,
        SolverStage,
        CalibrationStage,
        StepCountStage,
        EmphasisStage,
        BackgroundsStage,
        DistillationStage,
    )
}
