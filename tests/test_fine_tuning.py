"""Fine-tuning a diffusers checkpoint or a model: initial weights, data, privacy and resuming."""

import shutil
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import partita
from conftest import make_bars, make_soils, quick_fit
from fixture_cases import MODEL_DIRECTORY
from partita import PartitaError
from partita.data.tables.keys import list_feature_keys
from partita.nets.base import Condition
from partita.runtime import rng
from partita.training.stages.solver import SolverStage
from stand_ins import import_optional, save_autoencoder, save_checkpoint, use_local_hub

# No weight of the denoiser moves at this learning rate.
FROZEN = {"learning_rate": 1e-20}
TWO_LEVELS = {
    "block_out_channels": [4, 4],
    "down_block_types": ["DownBlock2D"] * 2,
    "up_block_types": ["UpBlock2D"] * 2,
}


def fine_tune(source, data, labels=None, **changes):
    settings = {"updates": 1, "batch_size": 4, "precision": "float32"} | changes
    return partita.fit(data, labels, pretrained=source, quiet=True, **settings)


def run_network(model, x, classes):
    denoiser = model.denoiser
    output = denoiser(x, torch.tensor(70 / 499), Condition(classes))
    output.estimate(torch.zeros(len(x)).long())
    return output.run_head(denoiser.head)


def make_shops(count, towns, seed=0):
    """Each town has its own price level."""
    random = np.random.default_rng(seed)
    town = random.choice(towns, count)
    price = (pd.Series(town).map(ord) + random.normal(size=count)).round(3)
    return pd.DataFrame({"town": town, "price": price, "stock": random.normal(size=count).round(3)})


@pytest.fixture
def without_solver(monkeypatch):
    """The solver then has its initial weights. Its fit takes most of a short run's time."""
    monkeypatch.setattr(SolverStage, "run", lambda *_: ())


@pytest.fixture(scope="module")
def bar_model():
    images, labels = make_bars(40)
    return quick_fit(images, np.array(["top", "under"])[labels], conditional=True)


@pytest.fixture(scope="module")
def shop_model():
    return quick_fit(make_shops(200, list("bcd")), tokens="none", learning_rate=0.1)


@pytest.mark.parametrize("labels", [None, np.arange(24) % 2])
def test_checkpoint_starts_as_its_mean_class(tmp_path, without_solver, labels):
    unet, _ = save_checkpoint(tmp_path, num_class_embeds=3)
    model = fine_tune(tmp_path, make_bars(24, (16, 16, 3))[0], labels, **FROZEN)
    x = torch.randn(2, 3, 16, 16, generator=rng.create_generator(0))
    with torch.no_grad():
        unet.class_embedding.weight[0] = unet.class_embedding.weight.mean(0)
        expected = unet(x, 70, torch.zeros(2).long()).sample
    torch.testing.assert_close(run_network(model, x, torch.arange(2)), expected, atol=1e-4, rtol=0)


def test_pipeline_object_learns_new_classes_in_a_copy(tmp_path, without_solver):
    pipeline = import_optional("diffusers").DDPMPipeline(*save_checkpoint(tmp_path, "sample"))
    weight = pipeline.unet.conv_in.weight.detach().clone()
    options = {"updates": 40, "learning_rate": 0.02, "clusters": 1}
    model = fine_tune(pipeline, *make_bars(24, (8, 8, 3)), **options)
    assert pipeline.unet.conv_in.weight.equal(weight)
    assert not model.denoiser.network.unet.conv_in.weight.equal(weight)
    assert (model.classes, model.default_steps, model.settings.pretrained) == ([0, 1], 4, None)
    x = torch.zeros(2, 3, 8, 8)
    first, second = run_network(model, x, torch.arange(2))
    assert not first.equal(second)

    tuned_again = fine_tune(model, make_bars(24)[0], np.arange(24) % 2 + 1, **FROZEN)
    torch.testing.assert_close(run_network(tuned_again, x, torch.arange(2))[0], second)


def test_resume_without_source_reproduces_weights(tmp_path):
    save_checkpoint(source := tmp_path / "source")
    images, labels = make_bars(24, (8, 8, 1))
    expected = fine_tune(source, images, labels, updates=3)

    def interrupt(model, status):
        signal.raise_signal(signal.SIGTERM)

    options = {"updates": 3, "out": tmp_path / "run", "resume": True}
    with pytest.raises(partita.Interrupted):
        fine_tune(source, images, labels, watch=interrupt, **options)
    shutil.rmtree(source)
    fine_tune(source, images, labels, **options)
    actual = partita.load(tmp_path / "run").denoiser.state_dict()
    torch.testing.assert_close(actual, expected.denoiser.state_dict(), rtol=0, atol=0)


def test_grey_images_of_odd_size_keep_their_shape(tmp_path, without_solver):
    save_checkpoint(tmp_path, **TWO_LEVELS)
    images = make_bars(24, (9, 11, 1))[0]
    model = fine_tune(tmp_path, images)
    assert model.noise_shape == (3, 9, 11)
    assert model.sample(2, steps=1).shape == (2, 9, 11, 1)
    codec = model.codec
    np.testing.assert_array_equal(codec.decode(codec.encode(codec.to_compact(images))), images)
    completed = model.complete(images[:1], np.tri(9, 11, dtype=bool), steps=1)
    np.testing.assert_array_equal(completed[:, 0, 1:], images[:1, 0, 1:])


def test_latent_checkpoint_keeps_its_scaling(tmp_path, without_solver):
    save_checkpoint(tmp_path, in_channels=2, out_channels=2)
    scaling_factor = save_autoencoder(tmp_path / "vae").config.scaling_factor
    codec = fine_tune(tmp_path, make_bars(12, (16, 16, 3))[0]).codec
    assert (codec.shape, codec.mean, codec.std) == ((2, 8, 8), [0, 0], 1 / scaling_factor)


def test_model_transfers_classes_by_name(bar_model):
    images, labels = make_bars(40, (12, 12, 3), seed=1)
    model = fine_tune(
        bar_model, images, np.array(["new", "top"])[labels], conditional=True, **FROZEN
    )
    source, target = bar_model.denoiser, model.denoiser
    time = torch.zeros(())
    # The source's classes are top, under and the null class.
    expected = source.network.conditioner(time, Condition(torch.tensor([2, 0, 2])))
    torch.testing.assert_close(
        target.network.conditioner(time, Condition(torch.arange(3))), expected
    )
    for name in ("network.stem.weight", "network.conditioner.cluster.weight", "head.0.weight"):
        torch.testing.assert_close(target.get_parameter(name), source.get_parameter(name))
    assert model.sample(1, steps=1, label="new").shape == (1, 12, 12, 3)


def test_image_files_take_the_size_of_the_source(bar_model):
    pictures = [Image.fromarray(image) for image in make_bars(12, (40, 60, 3))[0]]
    assert fine_tune(bar_model, pictures).noise_shape == (3, 8, 8)


def test_table_transfers_features_by_name(shop_model):
    table = make_shops(100, list("abc"), seed=1)[["stock", "town", "price"]]
    model = fine_tune(shop_model, table, **FROZEN)
    assert [key[-1] for key in list_feature_keys(model.codec)] == ["stock", "price", *"abc"]
    source = shop_model.denoiser.network.stem.weight.T  # price, stock, b, c and d
    expected = torch.stack([source[1], source[0], torch.zeros_like(source[0]), *source[2:4]])
    torch.testing.assert_close(model.denoiser.network.stem.weight.T, expected)
    assert set(model.sample(100, seed=0)["town"]) == set("abc")


def test_early_stopping_keeps_initial_weights_if_they_are_best(shop_model):
    model = fine_tune(shop_model, make_shops(100, list("bcd")), learning_rate=1e3)
    assert model.denoiser.network.stem.weight.equal(shop_model.denoiser.network.stem.weight)


def test_table_transfers_token_embeddings_by_value(monkeypatch):
    source = quick_fit(make_shops(300, list("bcd")), tokens="all")
    monkeypatch.setattr("partita.training.token_training._LEARNING_RATE", 1e-20)
    model = fine_tune(source, make_shops(60, list("abc"), seed=1), **FROZEN)
    # The prior's tokens start with one class and one cluster.
    for name, start in (("network.tokens", 0), ("prior.network.inputs", 2)):
        expected, actual = (
            m.denoiser.get_submodule(name).compute_table()[start:] for m in (source, model)
        )
        torch.testing.assert_close(actual[1:3], expected[:2])
        assert actual[0].abs().max() < 1e-12


def test_table_keeps_ids_and_label_and_stores_no_source_value(tmp_path):
    def add_columns(table):
        return table.assign(code=np.arange(len(table)) % 9 * 1.5, shift=["day", "night"] * 50)

    table = add_columns(make_shops(100, list("xyz")))
    quick_fit(table, ids=["code"], label="shift", out=tmp_path / "source")
    new_table = add_columns(make_shops(100, list("ab")))
    model = fine_tune(tmp_path / "source", new_table, out=tmp_path / "tuned")
    assert (model.codec.schema.id_names, model.classes) == (["code"], ["day", "night"])
    config = (tmp_path / "tuned/config.json").read_text()
    assert '"x"' not in config
    assert str(tmp_path) not in config


def test_model_from_before_privacy_policy_is_not_pushed(tmp_path, monkeypatch, shop_model):
    use_local_hub(monkeypatch, MODEL_DIRECTORY / "format2-table-gaussian")
    table = partita.load("owner/source").sample(100, seed=0)
    fine_tune("owner/source", table, out=tmp_path)
    use_local_hub(monkeypatch, tmp_path / "hub")
    with pytest.raises(PartitaError, match="fine-tuned from"):
        partita.load(tmp_path).push("owner/tuned")
    fine_tune(shop_model, make_shops(50, list("bc"))).push("owner/tuned")


def test_custom_module_starts_from_its_trained_weights():
    class Linear(nn.Linear):
        def forward(self, x, t, condition):
            return super().forward(x)

    table = make_shops(60, list("bcd"))
    source = quick_fit(table, network=Linear(5, 5), tokens="none")
    model = fine_tune(source, table, network=Linear(5, 5), **FROZEN)
    torch.testing.assert_close(model.network.weight, source.network.weight)
    with pytest.raises(PartitaError, match="cannot be adapted to other features"):
        fine_tune(source, make_shops(60, list("abc")), network=Linear(5, 5))


@pytest.mark.parametrize(
    ("data", "changes", "message"),
    [
        (make_bars(12, (8, 8, 4))[0], {}, "3-channel images, .* got 4"),
        (make_bars(12, (17, 8, 3))[0], {}, r"\(8, 8\), .* factor of 2 .* got \(17, 8\)"),
        (make_soils(12), {}, "a model of images, .* got table"),
        (make_bars(12)[0], {"process": "dirichlet"}, "without `pretrained`"),
        (make_bars(12)[0], {"network": {"type": "unet"}}, "without `pretrained`"),
    ],
)
def test_image_model_rejects_what_it_cannot_adapt_to(bar_model, data, changes, message):
    with pytest.raises(PartitaError, match=message):
        fine_tune(bar_model, data, **changes)


def test_table_model_rejects_other_columns(shop_model, tmp_path):
    table = make_shops(20, list("bc")).rename(columns={"stock": "size"})
    with pytest.raises(PartitaError, match=r"lacks \[stock\] and adds \[size\]"):
        fine_tune(shop_model, table)
    with pytest.raises(PartitaError, match="`pretrained` must be a directory or a hub id"):
        fine_tune(tmp_path / "absent", table)
