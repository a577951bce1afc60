"""The papers' image experiments, each with the FID that its paper reports."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Method:
    """One row of an experiment's table.

    Attributes:
        training: Overrides of the experiment's settings.
        sampling: Options of `Model.sample`.
        published_fid: The paper's FID, by number of steps.
        max_step_count: The largest number of steps at which it is scored.
    """

    name: str
    training: dict[str, Any] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)
    published_fid: dict[int, float] = field(default_factory=dict)
    max_step_count: int = 1000


@dataclass(frozen=True)
class Experiment:
    """Methods to compare. Those with equal training settings share one model.

    Attributes:
        preset: The paper's full-size settings.
        reduced_settings: What replaces `preset` in a reduced run.
        image_size: The side of the images in a reduced run, in pixels.
        budget: The `minutes` or `updates` of each model in a reduced run.
    """

    preset: str
    reduced_settings: dict[str, Any]
    image_size: int
    budget: dict[str, float]
    step_counts: list[int]
    methods: list[Method]


# A separate label network, and heads that train as long as the denoiser, would triple the cost.
DC_DPM = {"recipe": "published", "schedule": "linear", "heads": {"share": 0.15, "variance": "sn"}}
GDD = {"process": "dirichlet", "recipe": "published", "clusters": 1, "dirichlet": {"omega": 0.97}}
AUTOENCODER = "stabilityai/sd-vae-ft-mse"

LABEL_CLUSTERS = {"clusters": "labels"}
GDD_FID = {50: 6.26, 100: 3.92, 200: 3.24}

# These reset the paper's settings, except its network. Like the other methods, they use no labels.
RESIDUAL_DIRICHLET = {
    "recipe": "residual",
    "schedule": None,
    "clusters": None,
    "partition": "pca-kmeans",
    "unconditional": 0,
    "distill": 0,
    "dirichlet": {"eta": None, "scale": None, "omega": 0.99},
}
GAUSSIAN_PROCESS = {"process": "gaussian", "groups": None, "dirichlet": {}}
RESIDUAL_GAUSSIAN = RESIDUAL_DIRICHLET | GAUSSIAN_PROCESS


def define_merge_methods(
    name: str, sampler: str, clustering: dict[str, Any], *fid_pairs: tuple[float, float]
) -> list[Method]:
    """Define `sampler` with no clusters, with fixed class (FC) and with label diffusion (LD).

    Args:
        clustering: The settings of the model with clusters.
        fid_pairs: For each of the three, the paper's FID at 10 and at 25 steps.
    """
    variants = [
        (name, {"clusters": 1}, "fixed"),
        (f"{name} + FC", clustering, "fixed"),
        (f"{name} + LD", clustering, "label"),
    ]
    return [
        Method(title, training, {"sampler": sampler, "merge": merge}, {10: fid_10, 25: fid_25})
        for (title, training, merge), (fid_10, fid_25) in zip(variants, fid_pairs, strict=True)
    ]


def define_variant(name: str, published_fid: dict[int, float], **overrides: Any) -> Method:
    """Define a method that differs only in its training settings."""
    return Method(name, overrides, published_fid=published_fid)


def define_eta_variant(eta: int, published_fid: dict[int, float]) -> Method:
    return define_variant(f"η = {eta:,}", published_fid, dirichlet=GDD["dirichlet"] | {"eta": eta})


define_dc_dpm_experiment = partial(Experiment, "dc-dpm-cifar10", DC_DPM, step_counts=[10, 25])
define_gdd_experiment = partial(Experiment, "gdd-cifar10", GDD, 32, budget={"minutes": 6})
define_gdd_sweep = partial(Experiment, "gdd-cifar10", GDD, 16, budget={"minutes": 2})

# DC-DPM, Tables 1 and 2: each sampler's FID with no clusters, FC and LD, at 10 and 25 steps.
KERNEL_FIDS = {
    "ddpm": [(43.14, 21.63), (34.48, 21.05), (39.40, 21.95)],
    "sn": [(21.87, 6.91), (11.90, 4.98), (16.77, 6.39)],
    "gms": [(17.43, 5.96), (10.40, 4.84), (14.54, 5.89)],
    "ddim": [(21.31, 10.70), (16.54, 9.15), (20.43, 11.39)],
}
KERNEL_METHODS = [
    method
    for sampler, fids in KERNEL_FIDS.items()
    for method in define_merge_methods(sampler.upper(), sampler, LABEL_CLUSTERS, *fids)
]

EXPERIMENTS = {
    "kernels": define_dc_dpm_experiment(
        image_size=32,
        budget={"minutes": 10},
        methods=KERNEL_METHODS,
    ),
    # DC-DPM, Table 3, whose FID is on CelebA-HQ
    "latents": Experiment(
        "dc-dpm-celeba-hq",
        DC_DPM | {"schedule": "latent", "autoencoder": AUTOENCODER},
        image_size=32,
        budget={"updates": 6000},  # encoding the images would consume a time budget
        step_counts=[10, 25],
        methods=define_merge_methods(
            "DDPM",
            "ddpm",
            {"clusters": 10, "partition": "pca-kmeans"},
            *((35.21, 18.60), (30.47, 15.37), (30.58, 15.76)),
        ),
    ),
    # DC-DPM, Figure 2
    "partitions": define_dc_dpm_experiment(
        image_size=16,
        budget={"minutes": 2},
        methods=[
            Method(name, {"clusters": clusters, "partition": partition}, {"sampler": "ddpm"})
            for name, clusters, partition in [
                ("no clusters", 1, None),
                *((f"k-means, {count}", count, "kmeans") for count in (4, 16, 64)),
                ("labels joined into 3", 3, "coarse-labels"),
                ("labels", "labels", None),
                ("labels split into 40", 40, "split-labels"),
            ]
        ],
    ),
    "gdd": define_gdd_experiment(
        step_counts=[10, 50, 200],
        methods=[
            define_variant("GDD", GDD_FID),
            Method("GDD, out₁", sampling={"sampler": "jump-state"}),
            define_variant("GDD, ELBO", {}, dirichlet={"omega": 0.97, "objective": "elbo"}),
            define_variant("Beta Diffusion", {}, groups="element"),
            Method(
                "Gaussian, DDPM", GAUSSIAN_PROCESS | {"schedule": "linear"}, {"sampler": "ddpm"}
            ),
            Method("partita's Dirichlet default", RESIDUAL_DIRICHLET, max_step_count=10),
        ],
    ),
    # GDD, Table 4b. Its FID for η below 1,000 is at the larger batch size.
    "eta": define_gdd_sweep(
        step_counts=[50, 200],
        methods=[
            define_eta_variant(10, {50: 42.84, 200: 30.20}),
            define_eta_variant(100, {50: 18.48, 200: 12.47}),
            define_eta_variant(1000, {50: 9.73, 200: 5.90}),
            define_variant("η = 10,000", GDD_FID),
            define_variant("η = 10,000, batch 512", {50: 6.19, 200: 3.27}, batch_size=512),
            define_variant("η = 10,000, batch 256", GDD_FID, batch_size=256),
        ],
    ),
    # GDD, Table 5
    "omega": define_gdd_sweep(
        step_counts=[100, 200],
        methods=[
            define_variant("ω = 0.95", {100: 4.58, 200: 3.29}, dirichlet={"omega": 0.95}),
            define_variant("ω = 0.97", GDD_FID),
            define_variant("ω = 0.99", {100: 5.12, 200: 4.74}, dirichlet={"omega": 0.99}),
        ],
    ),
    # GDD, Table 6
    "groups": define_gdd_sweep(
        step_counts=[100, 200],
        methods=[
            define_variant("channels", GDD_FID),
            define_variant("regular patches", {100: 4.18, 200: 3.53}, groups="patch"),
            define_variant("irregular patches", {100: 328, 200: 298}, groups="irregular"),
            define_variant("random", {100: 522, 200: 410}, groups="random"),
        ],
    ),
    # partita's default recipe. It shares its Dirichlet model with the experiment `gdd`.
    "samplers": define_gdd_experiment(
        step_counts=[4, 10, 25],
        methods=[
            Method("Gaussian, cluster-ode", RESIDUAL_GAUSSIAN, {"sampler": "cluster-ode"}),
            Method(
                "the same + LD", RESIDUAL_GAUSSIAN, {"sampler": "cluster-ode", "merge": "label"}
            ),
            *(
                Method(f"Gaussian, {sampler}", RESIDUAL_GAUSSIAN, {"sampler": sampler})
                for sampler in ("dpm-solver", "ddpm", "sn")
            ),
            Method("Dirichlet, cluster-ode", RESIDUAL_DIRICHLET),
            Method("Dirichlet, jump", RESIDUAL_DIRICHLET, {"sampler": "jump"}),
        ],
    ),
}
