"""Upgrades of saved models and checkpoints to the current format, applied once, at load.

A migration describes a released format, so it uses literal values and never today's defaults.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from partita.denoiser.config import FORMAT_VERSION
from partita.errors import PartitaError

type JsonObject = dict[str, Any]
type Tensors = dict[str, Tensor]

_FORMAT_3_TENSOR_NAMES = {
    "counts": "prior.counts",
    "gaussians.spectrum": "gaussians.eigenvalues",
    "label_head.gaussians.spectrum": "label_head.gaussians.eigenvalues",
    "calibration.made": "calibration.synthetic",
    "backgrounds.reach": "backgrounds.saturation_threshold",
    "fitted.levels": "fitted.sigmas",
}


def migrate(config: JsonObject, tensors: Tensors) -> tuple[JsonObject, Tensors]:
    """Upgrade a model's decoded `config.json` and its state dict to `FORMAT_VERSION`."""
    version = config["format_version"]
    if version > FORMAT_VERSION:
        raise PartitaError(
            f"`format_version` is {version}, which is newer than {FORMAT_VERSION}. Upgrade partita."
        )
    for source_version in range(version, FORMAT_VERSION):
        config, tensors = _MIGRATIONS[source_version](config, tensors)
    return config | {"format_version": FORMAT_VERSION}, tensors


def _migrate_format_1(config: JsonObject, tensors: Tensors) -> tuple[JsonObject, Tensors]:
    """In format 1, the fitted solver's weights multiply changes of the estimate."""
    return config | {"fitted_solver": "estimate"}, tensors


def _migrate_format_2(config: JsonObject, tensors: Tensors) -> tuple[JsonObject, Tensors]:
    """Format 2 derives the architecture and the stages from the settings and the codec."""
    settings = config["settings"]
    is_table = config["codec"]["type"] == "table"
    modules = {name.partition(".")[0] for name in tensors}
    corrections = [name for name in ("calibration", "emphasis", "backgrounds") if name in modules]
    is_adopted = settings["recipe"] == "adopted"
    is_residual = settings["recipe"] == "residual"
    heads = settings["heads"]

    process = {"type": settings["process"], "schedule": config["schedule"]}
    if settings["process"] == "gaussian":
        process["target"] = settings["target"]
    else:
        constants = settings["dirichlet"]
        process |= constants | {"groups": settings["groups"]}
        process |= {"eta": constants["eta"] or 1e4, "scale": constants["scale"] or 0.39}

    residual_name = "residual" if is_table else "gated-residual"
    architecture = {
        "network": settings["network"],
        "preconditioning": residual_name if is_residual else "direct",
        "covariance": "full" if is_table else "spectral",
        "time_span": 30 if is_residual or settings["process"] == "dirichlet" else 1000,
        "precision": settings["precision"],
        "is_conditional": settings["conditional"],
        "variance_head": heads["variance"],
        "has_relative_variance": False,
        "has_label_network": "label_network" in modules,
        "corrections": corrections,
        "fitted_solver": config.get("fitted_solver", "correction") if is_adopted else None,
    }

    holdout = {"fraction": settings["held_out"], "max_count": None}
    if settings["held_out"] is None:
        holdout = {"fraction": 0.1, "max_count": 4000 if is_table else 256}
    unchanged = ("seed", "updates", "batch_size", "decay", "ema", "augment")
    training = {name: settings[name] for name in unchanged} | {
        "stages": ["heads", "solver"] if is_adopted else ["denoiser", "heads", *corrections],
        "optimizer": settings["optimiser"] or "adam",
        "learning_rate": settings["learning_rate"] or 1e-3,
        "unconditional": settings["unconditional"] or 0,
        "holdout": holdout,
        "heads_share": heads["share"] or 0.03,
        "label_loss": heads["label_loss"],
    }

    migrated = {
        "request": settings,
        "recipe": settings["recipe"],
        "process": process,
        "sigma_range": config["levels"],
        "architecture": architecture,
        "training": training,
        "cluster_count": config["clusters"],
        "classes": config["classes"],
        "input_format": config["form"],
        "codec": config["codec"],
        "predates_privacy_policy": is_table,
    }
    return migrated, {_FORMAT_3_TENSOR_NAMES.get(name, name): t for name, t in tensors.items()}


_MIGRATIONS: dict[int, Callable[[JsonObject, Tensors], tuple[JsonObject, Tensors]]] = {
    1: _migrate_format_1,
    2: _migrate_format_2,
}
