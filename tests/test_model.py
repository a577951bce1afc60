"""Training, sampling, saving and loading, through the Python interface."""

import json
import time

import numpy as np
import pandas as pd
import pytest
import torch

import partita
from conftest import TINY_MLP, make_bars, make_soils, quick_fit
from partita import PartitaError
from partita.evaluation.distances import compute_mmd
from partita.nets.base import Condition
from partita.processes.base import Moments
from partita.processes.dirichlet.groupings import GROUPINGS
from partita.sampling.registry import MERGES
from toy_data import build_laplace_kernel, sample_toy_set

PROCESSES = ["gaussian", "dirichlet"]


def test_sample_matches_real_rows(soil_model, soils):
    samples = soil_model.sample(2000, seed=0)
    assert list(samples.dtypes.items()) == list(soils.dtypes.items())
    scores = partita.evaluate(make_soils(600, seed=1), samples, soils, label="kind")
    assert scores["auc"] < 0.65
    assert scores["copying"] < 0.25
    assert abs(scores["zeros"]) < 0.02
    assert scores["violations"] == 0


def test_sample_with_label_returns_that_class(soil_model, soils):
    for merge in MERGES:
        heavy = soil_model.sample(1000, label="heavy", merge=merge, seed=0)
        assert (heavy["kind"] == "heavy").all()
        assert heavy["clay"].mean() == pytest.approx(
            soils.query("kind == 'heavy'")["clay"].mean(), abs=3
        )
    with pytest.raises(PartitaError, match="'heavy', 'sandy'"):
        soil_model.sample(1, label="peat")


@pytest.mark.parametrize("merge", MERGES)
def test_every_sampler_matches_table_moments(soil_model, soils, merge):
    real = soils.drop(columns="kind")
    for sampler in soil_model.samplers:
        samples = soil_model.sample(2000, steps=30, sampler=sampler, merge=merge, seed=0)[
            real.columns
        ]
        assert ((samples.mean() - real.mean()) / real.std()).abs().max() < 0.12, sampler
        assert (samples.std() / real.std() - 1).abs().max() < 0.12, sampler
        assert (samples.corr() - real.corr()).abs().max(axis=None) < 0.13, sampler


def test_sample_prefix_is_independent_of_count(soil_model):
    for sampler in soil_model.samplers:
        few, many = (soil_model.sample(n, sampler=sampler, steps=3, seed=5) for n in (7, 2100))
        pd.testing.assert_frame_equal(few, many.head(7))
    assert not soil_model.sample(7).equals(soil_model.sample(7))


@pytest.mark.parametrize("merge", MERGES)
def test_steps_equals_network_call_count(soil_model, merge):
    calls = []
    with soil_model.denoiser.network.stem.register_forward_hook(lambda *_: calls.append(1)):
        soil_model.sample(3, steps=0)
        assert not calls
        for steps in (1, 5):
            calls.clear()
            soil_model.sample(3, steps=steps, merge=merge)
            assert len(calls) == steps


@pytest.mark.parametrize(
    "option", [{"sampler": "cluster-ode"}, {"merge": "label"}, {"guidance": 2}]
)
def test_zero_steps_reject_options_of_the_chain(soil_model, option):
    with pytest.raises(PartitaError, match=f"`{next(iter(option))}=.*got steps=0"):
        soil_model.sample(1, steps=0, **option)


def test_sample_rejects_sampler_of_other_process(soil_model):
    other = "jump" if soil_model.settings.process == "gaussian" else "ddim"
    with pytest.raises(PartitaError, match=f"`sampler` must be one of .*; got '{other}'"):
        soil_model.sample(1, sampler=other)


def test_save_and_load_reproduce_samples(soil_model, tmp_path):
    soil_model.save(tmp_path)
    expected = soil_model.sample(50, merge="label", seed=1)
    pd.testing.assert_frame_equal(
        partita.load(tmp_path).sample(50, merge="label", seed=1), expected
    )
    with pytest.raises(PartitaError, match="already contains"):
        soil_model.save(tmp_path)


def test_load_rejects_corrupt_or_newer_model(soil_model, tmp_path):
    soil_model.save(tmp_path)
    config, weights = tmp_path / "config.json", tmp_path / "model.safetensors"
    fields = json.loads(config.read_text())
    for change, message in [
        ({"format_version": 99}, "newer"),
        ({"cluster_count": 77}, "does not match"),
    ]:
        config.write_text(json.dumps(fields | change))
        with pytest.raises(PartitaError, match=message):
            partita.load(tmp_path)
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(PartitaError, match="corrupt"):
        partita.load(tmp_path)


def test_fit_is_seeded_and_preserves_global_rng(soils):
    before, options = (
        torch.get_rng_state(),
        {"label": "kind", "network": TINY_MLP | {"dropout": 0.1}},
    )
    first, again, other = (
        quick_fit(soils, seed=seed, **options).sample(20, seed=0) for seed in (1, 1, 2)
    )
    assert first.equals(again)
    assert not first.equals(other)
    assert before.equal(torch.get_rng_state())


@pytest.mark.parametrize("process", PROCESSES)
def test_network_improves_on_single_gaussian(process):
    points, real = (
        sample_toy_set("gaussians", 3000)[0],
        torch.tensor(sample_toy_set("gaussians", 1500, seed=1)[0]),
    )
    options = {"network": TINY_MLP | {"width": 48}, "batch_size": 256, "updates": 250}
    model = quick_fit(
        points, process=process, clusters=1, encoding="linear", learning_rate=0.01, **options
    )
    without, with_network = (
        compute_mmd(
            torch.tensor(model.sample(1500, steps=steps, seed=0)), real, build_laplace_kernel(0.5)
        ).value
        for steps in (0, 12)
    )
    assert with_network < without / 2


@pytest.mark.parametrize(
    "heads",
    [{}, {"label_loss": "squared"}, {"label_network": "separate", "variance": "sn"}],
)
def test_heads_match_exact_posterior_of_two_gaussians(heads):
    labels = np.arange(4000) % 4 == 0
    points = np.random.default_rng(0).normal(size=(4000, 1)) + np.where(labels, 2, -2)[:, None]
    options = {"updates": 150, "batch_size": 256, "encoding": "linear"}
    model = quick_fit(points, labels, clusters="labels", heads=heads | {"share": 2.5}, **options)
    denoiser, unit = model.denoiser, 2 / np.ptp(points)
    t = denoiser.process.time_at(torch.tensor(unit).float())
    observed = torch.linspace(-2, 2, 9)[:, None]
    state = denoiser.process.state_of((observed - points.min()) * unit - 1, t)
    output = denoiser(state, t, Condition())
    expected = (2 * observed[:, 0] - np.log(3)).sigmoid()
    torch.testing.assert_close(output.cluster_weights()[:, 1], expected.float(), atol=0.07, rtol=0)
    for moments in (Moments.SHARED_VARIANCE, Moments.VARIANCE):
        belief = output.belief((observed[:, 0] > 0).long(), moments)
        assert belief.variance.median() / unit**2 == pytest.approx(0.5, abs=0.1)


def test_early_stopping_prevents_memorization():
    table, statuses = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 12))), []
    options = {"network": TINY_MLP | {"width": 128}, "batch_size": 128, "updates": 5000}
    model = quick_fit(
        table[:100],
        watch=lambda _, status: statuses.append(status),
        heads={"share": 1e-3},
        **options,
    )
    assert max(status.update for status in statuses) < 1000
    assert partita.evaluate(table[100:], model.sample(500, seed=0), table[:100])["copying"] < 0.25


def test_time_budget_completes_every_stage(soils, monkeypatch):
    ticks, statuses = iter(range(10**6)), []
    monkeypatch.setattr(time, "monotonic", lambda: next(ticks))
    quick_fit(soils, label="kind", updates=None, minutes=1, watch=lambda _, s: statuses.append(s))
    assert [status.stage for status in statuses if status.spent == 1] == ["denoiser", "heads"]
    assert 55 < next(ticks) <= 64


@pytest.mark.parametrize(
    "convert",
    [
        lambda images: images,
        lambda images: images[..., 0],
        lambda images: images[:, :, 0].transpose(0, 2, 1),
        lambda images: images[:, :7, :5].astype(np.uint16) * 200,
        lambda images: np.tile(images, 4).astype(np.float16) / 255,
        lambda images: torch.from_numpy(images).permute(0, 3, 1, 2) / 127.5 - 1,
        lambda images: torch.from_numpy(images[:, 3:5, 0, 0]).double() / 7,
    ],
)
@pytest.mark.parametrize("process", PROCESSES)
def test_sample_restores_input_format(convert, process):
    images, labels = make_bars(60)
    data = convert(images)
    samples = quick_fit(data, labels, process=process).sample(300, label=1, steps=4, seed=0)
    assert (type(samples), samples.dtype, samples.shape[1:]) == (
        type(data),
        data.dtype,
        data.shape[1:],
    )
    samples, real = np.asarray(samples, float), np.asarray(data, float)
    assert real.min() <= samples.min() < samples.max() <= real.max()
    assert np.abs(samples.mean(0) - real[1::2].mean(0)).mean() < 0.1 * np.ptp(real)


@pytest.mark.parametrize("recipe", ["residual", "published"])
@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "linear"},
        {"schedule": "cosine", "precision": "bfloat16", "optimiser": "muon"},
        {"process": "dirichlet", "clusters": 3, "augment": 0.12, "precision": "bfloat16"},
        {"process": "dirichlet", "schedule": "beta-linear", "dirichlet": {"objective": "elbo"}},
    ],
)
def test_every_sampler_reproduces_image_classes(recipe, options):
    if recipe == "published":  # its network alone must learn the classes
        training = {"updates": 150} if "process" in options else {"updates": 60, "target": "data"}
        options = options | training | {"learning_rate": 0.02}
    images, labels = make_bars(60)
    class_means = np.stack([images[labels == label].mean(0) for label in (0, 1)])
    model = quick_fit(images, labels, recipe=recipe, **options)
    for index, sampler in enumerate(model.samplers):
        merge, steps = list(MERGES)[index % 2], 1 + index % 3
        samples = model.sample(2, steps=steps, sampler=sampler, merge=merge, label=[0, 1], seed=0)
        # The error is 15 for the training images, and 95 or more if the class is ignored.
        assert np.abs(samples - class_means).mean() < 55, sampler


@pytest.mark.parametrize(
    "groups", [*GROUPINGS, np.arange(192).reshape(8, 8, 3) % 5, np.eye(8, dtype=int)]
)
def test_save_preserves_grouping(groups, tmp_path):
    model = quick_fit(make_bars(20)[0], process="dirichlet", groups=groups, updates=1)
    model.save(tmp_path)
    assert partita.load(tmp_path).denoiser.process.grouping.equal(model.denoiser.process.grouping)


@pytest.mark.parametrize(
    ("options", "clusters", "conditional"),
    [
        ({"clusters": "labels"}, 2, False),
        ({"clusters": 1}, 1, True),
        ({"clusters": 6, "partition": "split-labels"}, 6, False),
        ({"clusters": 1, "partition": "coarse-labels"}, 1, True),
        ({"clusters": 2, "partition": "pca-kmeans", "conditional": True}, 2, True),
        ({"assignment": [0, 1, 2] * 199 + [7] * 3}, 3, True),
    ],
)
def test_partition_sets_cluster_count_and_conditioning(soils, options, clusters, conditional):
    model = quick_fit(soils, label="kind", updates=1, **options)
    assert (model.denoiser.config.cluster_count, model.settings.conditional) == (
        clusters,
        conditional,
    )
    assert model.settings.assignment is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minutes": 1}, "not both"),
        ({"recipe": "latest"}, "`recipe` must be one of"),
        ({"recipe": "adopted"}, "Use `partita adopt`"),
        ({"proces": "gaussian"}, "unknown field `proces`"),
        ({"target": "data"}, "recipe=published"),
        ({"device": "gpu"}, "`device` must be one of"),
        ({"groups": "pixel"}, "Dirichlet"),
        ({"clusters": "labels"}, "requires labels"),
        ({"assignment": [0, 1]}, "must have 20 entries"),
        ({"smallest_cluster": 30}, "would disclose them"),
        ({"learning_rate": 1e20, "updates": 30, "optimiser": "adam"}, "loss is"),
    ],
)
def test_fit_rejects_invalid_settings(options, message):
    with pytest.raises(PartitaError, match=message):
        quick_fit(make_bars(20)[0], **options)


@pytest.mark.parametrize(("schedule", "target"), [("linear", "noise"), ("cosine", "data")])
def test_published_recipe_learns_each_target(schedule, target):
    points = np.random.default_rng(0).normal([3, -1], [1, 0.5], (2000, 2)) @ [[1, 0.5], [0, 1]]
    options = {"recipe": "published", "encoding": "linear", "clusters": 1, "batch_size": 256}
    model = quick_fit(
        points, schedule=schedule, target=target, updates=400, learning_rate=0.01, **options
    )
    samples = model.sample(2000, sampler="analytic", seed=0)
    np.testing.assert_allclose(samples.mean(0), points.mean(0), atol=0.15)
    np.testing.assert_allclose(np.cov(samples.T), np.cov(points.T), atol=0.2)


@pytest.mark.parametrize("eta", [10, 1e7])
@pytest.mark.parametrize("recipe", ["residual", "published"])
def test_extreme_eta_preserves_sums(soils, recipe, eta):
    options = {"process": "dirichlet", "recipe": recipe, "precision": "bfloat16"}
    model = quick_fit(soils, label="kind", dirichlet={"eta": eta}, **options)
    for sampler in model.samplers:
        sums = model.sample(50, steps=6, sampler=sampler, seed=0).loc[:, "sand":"clay"].sum(axis=1)
        np.testing.assert_allclose(sums, 100)


def test_fit_merges_rare_class(soils):
    rare = soils.assign(kind=soils["kind"].mask(soils.index < 3, "peat"))
    assert quick_fit(rare, label="kind", clusters="labels").classes == ["heavy", "sandy"]


@pytest.mark.parametrize("steps", [1, 3])
def test_cluster_ode_is_exact_for_gaussian(steps):
    points = np.random.default_rng(0).normal(size=(2000, 2)) @ [[1, 0.9], [0, 0.2]]
    model = quick_fit(points, clusters=1, encoding="linear", learning_rate=1e-12)
    expected = model.sample(500, steps=0, seed=0)
    # The few that reach the data's bounds are clipped on the way.
    assert np.isclose(model.sample(500, steps=steps, seed=0), expected, atol=1e-3).mean() > 0.99
