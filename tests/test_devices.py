"""Every recipe, process and sampler on CUDA and MPS: the real device if present, else simulated."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import partita
from conftest import TINY_MLP, TINY_UNET, make_bars, make_counts, make_soils, quick_fit
from partita.nets.base import Condition
from partita.sampling.registry import MERGES
from partita.training.batches import Batch
from partita.training.losses import compute_denoising_loss
from partita.training.muon import Muon
from simulated_device import DeviceError, simulate_device
from stand_ins import save_autoencoder, save_checkpoint, save_features

PROCESSES = ["gaussian", "dirichlet"]
RECIPES = ["residual", "published"]
ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
NCSN = TINY_UNET | {"family": "ncsn++", "attention": [1], "dropout": 0.1}


@pytest.fixture(params=["cuda", "mps"])
def device(request):
    if ACCELERATOR is not None:
        if ACCELERATOR.type != request.param:
            pytest.skip("a real accelerator cannot be combined with a simulated one")
        yield request.param
        return
    with simulate_device(request.param) as simulated:
        yield request.param
    assert simulated.operator_count > 0


def sample_with_every_sampler(model, count):
    for index, sampler in enumerate(model.samplers):
        yield model.sample(count, steps=3, sampler=sampler, merge=list(MERGES)[index % 2], seed=0)


@pytest.mark.skipif(ACCELERATOR is not None, reason="it tests the simulation")
@pytest.mark.parametrize(
    ("violate", "message"),
    [
        (lambda x: x + torch.ones(2), "both host and device"),
        (lambda x: x.numpy(), "NumPy"),
        (lambda x: x.double(), "float64"),
        (lambda x: torch.special.ndtri(x), "no MPS kernel"),
        (lambda x: x.normal_(generator=torch.Generator()), "another device"),
        (lambda x: torch.ones(2).to(x.device, non_blocking=True), "non-blocking"),
    ],
)
def test_simulated_device_rejects_invalid_operations(violate, message):
    with simulate_device("mps"), pytest.raises(DeviceError, match=message):
        violate(torch.ones(2, device="mps").exp())


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("process", PROCESSES)
def test_table_trains_samples_and_completes_on_device(device, process, recipe):
    table = make_soils(200)
    model = quick_fit(table, label="kind", process=process, recipe=recipe, updates=2)
    assert model.device.type == device
    for samples in sample_with_every_sampler(model, 20):
        np.testing.assert_allclose(samples.loc[:, "sand":"clay"].sum(axis=1), 100)
    completed = model.complete(table[:20].assign(silt=np.nan), steps=2, seed=0)
    pd.testing.assert_frame_equal(completed, table[:20])
    assert (model.sample(5, steps=2, label="heavy", fix={"clay": 50})["clay"] == 50).all()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("process", PROCESSES)
def test_images_train_sample_and_inpaint_on_device(device, process, recipe):
    images, labels = make_bars(40, (4, 4, 3))
    options = {"augment": 0.1, "unconditional": 0.1, "precision": "bfloat16", "updates": 2}
    network = NCSN if recipe == "published" else TINY_UNET
    model = quick_fit(images, labels, process=process, recipe=recipe, network=network, **options)
    for samples in sample_with_every_sampler(model, 2):
        assert samples.std() > 0
    mask = np.tri(4, dtype=bool)
    completed = model.complete(images[:2], mask, steps=2, guidance=2, seed=0)
    np.testing.assert_array_equal(completed[:, ~mask], images[:2, ~mask])
    assert (completed[:, mask] != images[:2, mask]).any()


def test_student_trains_and_samples_on_device(device):
    process = PROCESSES[device == "mps"]
    teacher = quick_fit(make_bars(20, (4, 4, 3))[0], process=process, updates=1)
    model = partita.distill(teacher, updates=1, quiet=True)
    assert model.denoiser.student.gains.device.type == device
    assert model.sample(2, steps=2).std() > 0


def test_images_with_nodata_train_on_device(device):
    images = np.ma.masked_less(make_bars(20)[0].astype(np.uint16), 10)
    assert quick_fit(images, device=device, augment=0.5, updates=2).sample(2, steps=1).min() >= 10


def test_counts_too_large_for_the_device_are_copied_by_batch(device, monkeypatch):
    monkeypatch.setattr("partita.training.trainer.get_memory_budget", lambda _: 1)
    model = quick_fit(make_counts(200), updates=2, micro_batch=8)
    assert (model.sample(10, depth=50).sum(axis=1) == 50).all()


def test_interrupted_run_resumes_and_loads_on_device(device, tmp_path):
    def interrupt(model, status):
        if status.update == 2:
            raise KeyboardInterrupt

    table, options = make_soils(100), {"out": tmp_path, "resume": True, "label": "kind"}
    with pytest.raises(KeyboardInterrupt):
        quick_fit(table, watch=interrupt, **options)
    expected = quick_fit(table, label="kind").sample(20, seed=0)
    quick_fit(table, **options)
    pd.testing.assert_frame_equal(partita.load(tmp_path).sample(20, seed=0), expected)


def test_adopted_and_latent_models_run_on_device(device, tmp_path):
    images = make_bars(12, (16, 16, 3))[0]
    save_checkpoint(tmp_path / "checkpoint")
    save_autoencoder(tmp_path / "autoencoder")
    adopted = partita.adopt(tmp_path / "checkpoint", images, updates=1, batch_size=2, quiet=True)
    latent = quick_fit(images, autoencoder=tmp_path / "autoencoder", updates=1)
    for model in (adopted, latent):
        assert model.sample(2, steps=2, seed=0).std() > 0


def test_image_scores_on_device_match_the_cpu(device, tmp_path):
    save_features(tmp_path)
    real, synthetic, train = (make_bars(12, seed=seed)[0] for seed in range(3))
    expected, actual = (
        partita.evaluate(real, synthetic, train, features=str(tmp_path), device=name)
        for name in ("cpu", device)
    )
    assert actual["kid"] == pytest.approx(expected["kid"], abs=1e-2)


def test_training_leaves_the_users_float32_precision_unchanged(device, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "ieee"
    quick_fit(make_soils(100), updates=1)
    assert matmul.fp32_precision == "ieee"


@pytest.mark.parametrize("modality", ["table", "images"])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("process", PROCESSES)
def test_loss_compiles_to_one_graph(process, recipe, modality, tmp_path):
    network = NCSN if recipe == "published" else TINY_UNET
    data = make_soils(200) if modality == "table" else make_bars(40, (4, 4, 3))[0]
    options = {"network": TINY_MLP if modality == "table" else network, "clusters": 2}
    quick_fit(data, process=process, recipe=recipe, device="cpu", **options).save(tmp_path)
    # A model that has never run, so that the compiler meets whatever is created lazily.
    denoiser, other = (partita.load(tmp_path, "cpu").denoiser for _ in range(2))
    x, t = torch.rand(4, *other.config.space.shape) - 0.5, torch.rand(4)
    batch = Batch(x, torch.arange(4) % 2, other.process.noise(x, t), t, Condition())
    torch.compiler.reset()
    compiled = torch.compile(compute_denoising_loss, fullgraph=True, backend="eager")
    actual = compiled(denoiser.requires_grad_(True), batch)
    torch.testing.assert_close(actual, compute_denoising_loss(other, batch))


def test_batched_muon_matches_pytorch():
    generator = torch.Generator().manual_seed(0)
    shapes = [(8, 24), (8, 24), (24, 8), (8, 8)]
    actual = [torch.randn(shape, generator=generator) for shape in shapes]
    expected = [matrix.clone() for matrix in actual]
    options = {"lr": 0.1, "weight_decay": 0.05, "momentum": 0.9}
    reference = torch.optim.Muon(expected, ns_steps=4, adjust_lr_fn="match_rms_adamw", **options)
    optimizer = Muon(actual, **options)
    for _ in range(3):
        for first, second in zip(actual, expected, strict=True):
            first.grad = second.grad = torch.randn(first.shape, generator=generator)
        reference.step()
        optimizer.step()
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)
