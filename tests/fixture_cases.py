"""The calls whose results `record_fixtures.py` stores and `test_format.py` compares.

Only the public API is used, so that any release can run them. The data, the settings and the case
names are inputs of the recorded arrays: add new ones, and do not edit these.
"""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest
import torch
from msgspec import structs

import partita
from conftest import make_bars

MODEL_DIRECTORY = Path(__file__).parent / "models"
CHECKPOINT_DIRECTORY = Path(__file__).parent / "checkpoints"
EXPECTED_FILE = "expected.npz"

SAMPLERS = {
    "gaussian": ["dpm-solver", "ddim", "pndm", "ddpm", "analytic", "sn", "gms", "gms-joint"],
    "dirichlet": ["ode", "jump", "jump-state", "sde"],
}
RECIPE_SAMPLERS = {"residual": ["cluster-ode"], "published": [], "adopted": ["fitted"]}

# Gamma and hypergeometric draws use rejection sampling. A rounding difference that changes one
# acceptance anywhere in a block shifts the random stream, and so every later value. Cases that make
# such draws, or that train, are recorded with each of these seeds and must match in full for one.
REJECTION_SEEDS = (0, 1, 2, 3)
GAMMA_CASES = ("jump", "jump-state", "sde", "inpaint")

# Between them these cases read every trained tensor: the network, the heads and the later fits.
CORE_CASES = ("default", "steps-1", "analytic", "gms", "label-head", "guidance")

ROW_COUNT = 8
IMAGE_COUNT = 2


def make_table(row_count=240, seed=0):
    """Unrounded shares with zeros, counts, a skewed number with missing cells, and categories."""
    random = np.random.default_rng(seed)
    is_sandy = random.random(row_count) < 0.6
    weights = random.random((row_count, 3)) ** 2 + np.where(is_sandy[:, None], [1, 0, 0], [0, 0, 1])
    weights[:, 1] *= random.random(row_count) < 0.8
    shares = weights / weights.sum(1, keepdims=True)
    table = pd.DataFrame(shares, columns=["sand", "silt", "clay"])
    counts = random.multinomial(random.integers(20, 60, row_count), (shares + 0.2) / 1.6)
    table[["otu0", "otu1", "otu2"]] = counts
    charge = (shares[:, 0] - 0.4) ** 2 + 0.1 * random.random(row_count)
    table["charge"] = np.where(random.random(row_count) < 0.15, np.nan, charge)
    table["colour"] = np.where(charge > 0.2, "red", random.choice(["grey", "brown"], row_count))
    table["kind"] = np.where(is_sandy, "sandy", "heavy")
    return table


def make_float_images(image_count=240, seed=0):
    """(N, 4, 4, 2) images, zero but for one row (label 0) or one column (label 1)."""
    random = np.random.default_rng(seed)
    labels = np.arange(image_count) % 2
    is_line = np.arange(4) == random.integers(0, 4, (image_count, 1))
    mask = np.where(labels[:, None, None], is_line[:, None, :], is_line[:, :, None])
    intensity = (0.6 + 0.5 * random.random((image_count, 4, 4, 2))).clip(max=1)
    return (intensity * mask[..., None]).astype(np.float32), labels


# The defaults of these settings depend on the hardware.
PORTABLE_SETTINGS = {"device": "cpu", "precision": "float32", "quiet": True}
TRAINING_SETTINGS = PORTABLE_SETTINGS | {"optimiser": "adam", "learning_rate": 0.03}


def fit_table(**settings):
    defaults = {
        "label": "kind",
        "parts": ["sand..clay", "otu0..otu2"],
        "network": {"type": "mlp", "width": 16, "blocks": 1},
        "clusters": 3,
        "batch_size": 32,
        "updates": 40,
        "heads": {"share": 0.75},
    }
    return partita.fit(make_table(), **TRAINING_SETTINGS | defaults | settings)


def fit_float_images(**settings):
    defaults = {
        "layout": "HWC",
        "network": {"type": "unet", "widths": [8], "patch": 2, "embedding": 4, "time_width": 4},
        "clusters": 3,
        "batch_size": 32,
        "updates": 40,
        "heads": {"share": 0.75},
        "held_out": 0.3,
    }
    return partita.fit(*make_float_images(), **TRAINING_SETTINGS | defaults | settings)


def fit_bars(**settings):
    network = {"type": "unet", "widths": [4, 4], "embedding": 4, "time_width": 4}
    defaults = {"network": network, "batch_size": 16, "updates": 8, "optimiser": "adam"}
    return partita.fit(*make_bars(40, (4, 4, 3)), **PORTABLE_SETTINGS | defaults | settings)


def adopt_random_unet(seed=0):
    """Adopt a class-conditional U-Net whose weights do not depend on diffusers' initialisation."""
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DModel(
        sample_size=2,
        in_channels=1,
        out_channels=1,
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
        block_out_channels=[4],
        layers_per_block=1,
        norm_num_groups=2,
        add_attention=False,
        num_class_embeds=2,
    )
    generator = torch.Generator().manual_seed(0)
    for _, parameter in sorted(unet.named_parameters()):
        torch.nn.init.uniform_(parameter, -0.4, 0.4, generator)
    with tempfile.TemporaryDirectory() as directory:
        diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(500)).save_pretrained(directory)
        settings = PORTABLE_SETTINGS | {"clusters": 2, "batch_size": 32, "updates": 2}
        model = partita.adopt(directory, *make_bars(60, (2, 2, 1)), seed=seed, **settings)
    # The samples were recorded at format 2's default number of steps.
    model.denoiser.config = structs.replace(model.denoiser.config, step_count=10)
    return model


@dataclass(frozen=True)
class Case:
    """`call(model, seed=seed)` returns a DataFrame or an array."""

    call: Callable[..., Any]
    seeds: tuple[int, ...] = (0,)

    def compute_array(self, model, seed):
        """The result, with a table as a structured array that keeps column names and dtypes."""
        result = self.call(model, seed=seed)
        if not isinstance(result, pd.DataFrame):
            return result
        text_columns = result.select_dtypes(exclude="number").columns
        return result.to_records(index=False, column_dtypes=dict.fromkeys(text_columns, "U16"))


def sample_model(model, count, **options):
    return model.sample(count, **options)


def sample_first_values(model, **options):
    """The first value of many samples, as the label head changes the cluster of only a few."""
    samples = np.asarray(model.sample(256, steps=3, merge="label", **options))
    return samples.reshape(256, -1)[:, 0].astype(np.float32)


def plant_effect(model, attribute, folds, **options):
    return getattr(model.plant(ROW_COUNT, folds, steps=2, **options), attribute)


def complete_table(model, **options):
    """Complete rows that lack different cells, half of them without a label."""
    table = make_table(ROW_COUNT, seed=1)
    partial_rows = table.mask(np.random.default_rng(0).random(table.shape) < 0.4)
    return model.complete(partial_rows, columns=list(table.columns.drop("kind")), **options)


def inpaint_images(model, images, **options):
    return model.complete(images, np.tri(*images.shape[1:3], dtype=bool), **options)


@dataclass(frozen=True)
class ModelFixture:
    """A directory of `tests/models`.

    Attributes:
        label: A class to sample, if the model has classes.
        is_guidable: Whether the model was trained with `unconditional` > 0.
        images: The input of the inpainting cases; `None` for a table.
        train: Trains the saved model again. `None` where an earlier commit trained it.
        is_training_recorded: False where a later format trains differently by design.
        case_names: Restricts the cases, for a model whose network calls are slow.
    """

    process: str
    recipe: str
    label: Any = None
    is_guidable: bool = False
    images: np.ndarray | None = None
    train: Callable[..., partita.Model] | None = None
    is_training_recorded: bool = True
    case_names: tuple[str, ...] | None = None
    extra_cases: dict[str, Case] = field(default_factory=dict)

    def build_cases(self):
        count = ROW_COUNT if self.images is None else IMAGE_COUNT
        cases = {
            name: Case(partial(sample_model, count=count, **options), self.select_seeds(name))
            for name, options in self.build_sample_options().items()
        }
        cases["label-head"] = Case(sample_first_values, self.select_seeds("label-head"))
        if self.images is not None:
            # An adopted model's case was recorded with format 2's default sampler.
            sampler = "dpm-solver" if self.recipe == "adopted" else None
            inpaint = partial(inpaint_images, images=self.images, steps=3, sampler=sampler)
            cases["inpaint"] = Case(inpaint, self.select_seeds("inpaint"))
        cases |= self.extra_cases
        return {name: case for name, case in cases.items() if name in (self.case_names or cases)}

    def build_training_cases(self):
        """`CORE_CASES`, on a model that is trained with the case's seed instead of loaded."""
        if self.train is None or not self.is_training_recorded:
            return {}
        train_once = cache(self.train)

        def call_after_training(call, loaded_model, seed):
            return call(train_once(seed=seed), seed=seed)

        return {
            f"train-{name}": Case(partial(call_after_training, case.call), REJECTION_SEEDS)
            for name, case in self.build_cases().items()
            if name in CORE_CASES
        }

    def select_seeds(self, case_name):
        is_stochastic = self.recipe == "published" or case_name in GAMMA_CASES
        return REJECTION_SEEDS if self.process == "dirichlet" and is_stochastic else (0,)

    def build_sample_options(self):
        samplers = SAMPLERS[self.process] + RECIPE_SAMPLERS[self.recipe]
        # PNDM reaches its fourth order in the fifth step.
        options = {
            name: {"sampler": name, "steps": 5 if name == "pndm" else 3} for name in samplers
        }
        options["merge-label"] = {"merge": "label", "steps": 3}
        options["steps-1"] = {"steps": 1}
        if self.recipe != "published":
            options["steps-0"] = {"steps": 0}
        # Over 200 steps, rounding changes an acceptance for most seeds; see `REJECTION_SEEDS`.
        if (self.process, self.recipe) != ("dirichlet", "published"):
            options["default"] = {}
        if self.train is not None:
            options["steps-20"] = {"steps": 20}
        if self.label is not None:
            options["label"] = {"label": self.label, "steps": 2}
        if self.is_guidable:
            options["guidance"] = {"label": self.label, "guidance": 2.0, "steps": 2}
        return options


def build_table_cases(process, recipe):
    seeds = REJECTION_SEEDS if (process, recipe) == ("dirichlet", "published") else (0,)
    sample_rows = partial(sample_model, count=ROW_COUNT, steps=3)
    plant_folds = partial(plant_effect, folds={"clay": 2, "otu1": 0.5})
    return {
        "labels-in-turn": Case(partial(sample_rows, label=["heavy", "sandy", "sandy"]), seeds),
        "fix": Case(partial(sample_rows, fix={"sand": 0.3, "colour": "grey"}), seeds),
        "depth": Case(partial(sample_rows, depth=40), REJECTION_SEEDS),
        "plant": Case(partial(plant_folds, attribute="samples"), seeds),
        "plant-within": Case(partial(plant_folds, attribute="samples", within="heavy"), seeds),
        "plant-truth": Case(partial(plant_folds, attribute="truth"), seeds),
        "complete": Case(partial(complete_table, steps=3), seeds),
    }


def define_table_fixture(process, recipe, extra_cases=None, **settings):
    return ModelFixture(
        process,
        recipe,
        label="heavy",
        is_guidable="unconditional" in settings,
        train=partial(fit_table, process=process, recipe=recipe, **settings),
        # The prior trains with Muon, whose precision depends on the hardware.
        is_training_recorded=settings.get("tokens") == "none",
        extra_cases=build_table_cases(process, recipe) | (extra_cases or {}),
    )


def define_image_fixture(process, recipe, **settings):
    return ModelFixture(
        process,
        recipe,
        label=1,
        is_guidable=recipe == "residual",
        images=make_float_images(IMAGE_COUNT, seed=1)[0],
        train=partial(fit_float_images, process=process, recipe=recipe, **settings),
    )


def define_uint8_fixture(process, recipe, shape, case_names=CORE_CASES, **attributes):
    images = make_bars(IMAGE_COUNT, shape)[0]
    return ModelFixture(process, recipe, images=images, case_names=case_names, **attributes)


MODELS = {
    "format1-table-gaussian": ModelFixture("gaussian", "residual"),
    "format1-table-dirichlet": ModelFixture("dirichlet", "residual"),
    "format1-images-gaussian": define_uint8_fixture(
        "gaussian", "residual", (4, 4, 3), label=1, is_guidable=True
    ),
    "format1-images-dirichlet-published": define_uint8_fixture(
        "dirichlet", "published", (4, 4, 3), label=1
    ),
    "format1-images-adopted": define_uint8_fixture("gaussian", "adopted", (16, 16, 3)),
    "format2-images-gaussian": define_uint8_fixture(
        "gaussian", "residual", (4, 4, 3), label=1, is_guidable=True
    ),
    "format2-images-adopted": define_uint8_fixture("gaussian", "adopted", (16, 16, 3)),
    "format2-images-adopted-conditional": define_uint8_fixture(
        "gaussian", "adopted", (2, 2, 1), case_names=None, label=1, train=adopt_random_unet
    ),
    "format2-table-gaussian": define_table_fixture(
        "gaussian",
        "residual",
        {
            "complete-default": Case(complete_table),
            "complete-gms": Case(partial(complete_table, sampler="gms", steps=3)),
        },
        unconditional=0.2,
    ),
    "format2-table-dirichlet": define_table_fixture(
        "dirichlet", "residual", {"complete-default": Case(complete_table)}
    ),
    "format2-table-gaussian-published": define_table_fixture(
        "gaussian",
        "published",
        encoding="linear",
        schedule="cosine",
        target="velocity",
        heads={"variance": "sn", "label_loss": "squared", "label_network": "separate"},
    ),
    "format2-table-dirichlet-published": define_table_fixture(
        "dirichlet", "published", encoding="linear"
    ),
    "format3-table-gaussian": define_table_fixture("gaussian", "residual", tokens="none"),
    "format3-table-tokens": define_table_fixture("dirichlet", "residual", tokens="all", updates=12),
    "format2-float-images-gaussian": define_image_fixture("gaussian", "residual"),
    # The rounding error of the gamma sampler's acceptance test grows with `eta`.
    "format2-float-images-dirichlet": define_image_fixture(
        "dirichlet", "residual", dirichlet={"eta": 1e3}
    ),
    "format2-float-images-gaussian-published": define_image_fixture(
        "gaussian", "published", augment=0.1
    ),
    "format2-float-images-dirichlet-published": define_image_fixture("dirichlet", "published"),
}


@dataclass(frozen=True)
class CheckpointFixture:
    """A directory of `tests/checkpoints`: a run of `fit`, interrupted in `stage` at `update`."""

    fit: Callable[..., partita.Model]
    count: int
    stage: str = "denoiser"
    update: int = 25

    def resume_copy(self, run_directory, output_directory):
        shutil.copytree(run_directory, output_directory, ignore=lambda *_: [EXPECTED_FILE])
        return self.fit(out=output_directory, resume=True)

    def build_cases(self):
        sample_default = partial(sample_model, count=self.count, steps=3)
        return {
            "cluster-ode": Case(sample_default),
            "analytic": Case(partial(sample_default, sampler="analytic")),
            "gms": Case(partial(sample_default, sampler="gms", merge="label")),
        }


CHECKPOINTS = {
    "format1": CheckpointFixture(fit_bars, 8),
    "format2": CheckpointFixture(fit_bars, 8),
    "format2-table-denoiser": CheckpointFixture(fit_table, ROW_COUNT),
    "format2-table-heads": CheckpointFixture(fit_table, ROW_COUNT, "heads", 15),
    "format2-float-images-denoiser": CheckpointFixture(fit_float_images, IMAGE_COUNT),
    "format2-float-images-heads": CheckpointFixture(fit_float_images, IMAGE_COUNT, "heads", 15),
}
