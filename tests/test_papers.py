"""The papers' presets, latent diffusion and the toy data sets."""

import copy
import functools
import re
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image

import papers
import partita
import partita.data.space
import partita.settings
import pretrained_kernels
from conftest import TINY_UNET, make_bars, quick_fit
from partita.data.dataset import Dataset
from partita.data.reading import read_data
from partita.nets.base import Condition
from partita.settings import list_presets, make_settings
from partita.training.trainer import Trainer
from stand_ins import import_optional, save_autoencoder, save_checkpoint, save_features
from toy_data import COMPONENT_COUNTS, sample_toy_set

# The side of a sample in pixels, and the published number of parameters in millions, if any.
PRESET_SIZES = {
    "dc-dpm-cifar10": (32, 52.5),
    "dc-dpm-cifar10-cosine": (32, 52.5),
    "dc-dpm-celeba-hq": (64, 274.1),
    "gdd-cifar10": (32, 55.7),
    "gdd-cifar10-ncsn": (32, 56.4),
    "gdd-cifar100": (32, 55.7),
    "gdd-svhn": (32, 55.7),
    "gdd-stl10": (96, None),
    "gdd-celeba64": (64, None),
    "gdd-afhq128": (128, None),
}
# The deepest preset halves the resolution four times.
REDUCED_IMAGE_SIZE = 16

# Arrays in the shape of CelebA-HQ's latents replace its autoencoder. `size` and `square` apply only
# to image files.
SINGLE_UPDATE_SETTINGS = {
    "batch_size": 1,
    "updates": 1,
    "autoencoder": None,
    "size": None,
    "square": False,
    "held_out": 0,
    "heads": {"label_network": "shared"},
}


class UpdateResult(NamedTuple):
    parameter_count: int
    loss: float
    has_nonzero_head: bool


def create_trainer(settings, image_count, image_size):
    images, labels = make_bars(image_count, (image_size, image_size, 3))
    return Trainer(Dataset.from_raw(read_data(images, settings, labels), settings), settings)


@functools.cache  # several presets have equal settings
def run_single_update(settings, image_size):
    trainer = create_trainer(settings, 20, image_size)
    status = next(trainer.run(seconds=0))
    assert (status.stage, status.update, status.spent) == ("denoiser", 1, 1)
    network, head = trainer.denoiser.network, trainer.denoiser.head
    return UpdateResult(
        sum(parameter.numel() for parameter in (*network.parameters(), *head.parameters())),
        status.loss,
        any(parameter.any() for parameter in head.parameters()),
    )


@pytest.mark.parametrize("name", list_presets())
def test_preset_trains_network_of_published_size(name):
    """A U-Net's parameters do not depend on the image size, and small images are much cheaper."""
    _, expected_millions = PRESET_SIZES[name]
    result = run_single_update(make_settings(name, **SINGLE_UPDATE_SETTINGS), REDUCED_IMAGE_SIZE)
    if expected_millions is not None:
        assert result.parameter_count / 1e6 == pytest.approx(expected_millions, abs=0.1)
    assert result.loss > 0
    assert result.has_nonzero_head


@pytest.mark.parametrize("name", list_presets())
def test_preset_trains_on_images_of_published_size(name):
    image_size, _ = PRESET_SIZES[name]
    resolution_count = len(make_settings(name).network.widths)
    narrow_network = {"widths": [32] * resolution_count, "stem": None, "blocks": 1}
    settings = make_settings(name, network=narrow_network, **SINGLE_UPDATE_SETTINGS)
    result = run_single_update(settings, image_size)
    assert result.loss > 0
    assert result.has_nonzero_head


def test_dc_dpm_heads_stage_changes_only_heads():
    network = TINY_UNET | {"attention": [1]}
    settings = make_settings("dc-dpm-cifar10", batch_size=8, updates=3, network=network)
    trainer = create_trainer(settings, 40, image_size=8)
    for status in trainer.run(seconds=0):
        if status.stage == "denoiser":
            before = copy.deepcopy(trainer.denoiser.state_dict())
    after = trainer.denoiser.state_dict()
    changed = {name.split(".")[0] for name in after if not after[name].equal(before[name])}
    assert changed == {"moments", "label_head", "label_network"}
    data_sampler = partita.Model(trainer.denoiser).create_sampler(steps=5, merge="label")
    assert data_sampler.sampler.call_count == 10


@pytest.mark.parametrize("autoencoder_class", ["AutoencoderKL", "VQModel"])
@pytest.mark.parametrize(("process", "channel_count"), [("gaussian", 3), ("dirichlet", 1)])
def test_latent_model_samples_requested_class(autoencoder_class, process, channel_count, tmp_path):
    autoencoder_directory = tmp_path / "autoencoder"
    autoencoder = save_autoencoder(autoencoder_directory, autoencoder_class)
    images, labels = make_bars(60, (8, 8, channel_count))
    trained = quick_fit(images, labels, process=process, autoencoder=autoencoder_directory)
    trained.save(tmp_path / "model")
    model = partita.load(tmp_path / "model")
    assert model.codec.space.shape == (2, 4, 4)

    # An untrained autoencoder does not reproduce its input, so compare with its reconstructions.
    half_range = 124.5  # the pixels are in [0, 249]
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2).expand(-1, 3, -1, -1) / half_range - 1
    with torch.no_grad():
        reconstructions = (autoencoder(pixels).sample.clamp(-1, 1).mean(1).numpy() + 1) * half_range
    sample_mean = model.sample(60, label=1, steps=4, seed=0).mean((0, 3))
    requested_class_error, other_class_error = (
        np.abs(sample_mean - reconstructions[labels == label].mean(0)).mean() for label in (1, 0)
    )
    assert requested_class_error < other_class_error / 3


@pytest.mark.parametrize("name", ["kernels", "latents", "gdd"])
def test_full_size_experiment_scores_every_method(name, tmp_path, monkeypatch, capsys):
    """Run the command with shrunken presets, and stand-ins for the pretrained networks."""
    save_features(tmp_path / "features")
    experiment, presets = papers.EXPERIMENTS[name], partita.settings._read_presets()
    preset = presets[experiment.preset]
    preset |= {"updates": 1, "batch_size": 4, "held_out": 0}
    preset["network"] |= TINY_UNET | {"attention": [1], "blocks": 1, "stem": None, "head_width": 8}
    if name == "latents":
        save_autoencoder(tmp_path / "autoencoder", "VQModel")
        preset |= {"autoencoder": str(tmp_path / "autoencoder"), "size": 8, "clusters": 2}
    monkeypatch.setattr(partita.settings, "_read_presets", lambda: copy.deepcopy(presets))
    monkeypatch.setattr(partita.data.space, "_MAX_IMAGE_BLOCK_SIZE", 8)
    monkeypatch.chdir(tmp_path)
    images, labels = make_bars(24, (16, 16, 3) if name == "latents" else (4, 4, 3))
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (tmp_path / f"images/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"images/{label}/{index}.png")
    command = f"papers.py {name} images --keep runs --full --features features -n 8 --steps 2"
    monkeypatch.setattr(sys, "argv", command.split())
    papers.main()

    rows = re.findall(r"^\| (.+) \| \d+\.\d{3} ± \d+\.\d{3} \|$", capsys.readouterr().out, re.M)
    assert rows == [method.name for method in experiment.methods]
    for path in tmp_path.glob("runs/*/config.json"):
        model = partita.load(path.parent)
        assert model.settings.network.family == preset["network"]["family"]
        assert model.codec.space.shape[1:] == (4, 4)


def test_pretrained_kernels_conditions_one_copy_on_clusters(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(partita.data.space, "_MAX_IMAGE_BLOCK_SIZE", 8)
    monkeypatch.chdir(tmp_path)
    save_features("features")
    unet, _ = save_checkpoint("checkpoint")
    import_optional("diffusers").DDPMScheduler().save_pretrained("checkpoint/scheduler")
    images, labels = make_bars(24, (4, 4, 3))
    np.savez("train.npz", images=images, labels=labels)
    options = "--keep runs --features features --updates 2 --batch-size 4 -n 8 --steps 2"
    monkeypatch.setattr(sys, "argv", f"command checkpoint train.npz {options}".split())
    pretrained_kernels.main()

    pattern = r"^\| 2 \| (.+?) \| -?\d\S* ± \d\S* \| (.+?) \| (.+?) \|"
    gains = {name: cells for name, *cells in re.findall(pattern, capsys.readouterr().out, re.M)}
    names = [name for name in gains if not name.endswith(pretrained_kernels.CONTROL_SUFFIX)]
    assert names == [method.name for method in pretrained_kernels.KERNEL_METHODS]
    assert gains["GMS"][0] == gains["GMS, control"][1] == "0 ± 0"
    models = [partita.load(path.parent) for path in tmp_path.glob("runs/*/config.json")]
    unclustered, clustered = sorted(models, key=lambda model: model.cluster_count)
    assert (unclustered.cluster_count, clustered.cluster_count) == (1, 2)
    assert clustered.prepare_chain(1, steps=2).times.tolist() == [1, 0]
    with pretrained_kernels.cap_last_variance(1e-4):
        assert clustered.prepare_chain(1, steps=2, sampler="sn").kernel.last_variance == 1e-4
    denoiser = clustered.denoiser
    output = denoiser(torch.zeros(2, 3, 4, 4), torch.tensor(0.5), Condition())
    first, second = output.estimate(torch.arange(2)).mean
    assert not first.equal(second)
    label_weight = denoiser.label_network.unet.conv_in.weight
    torch.testing.assert_close(label_weight, unet.conv_in.weight, atol=1e-3, rtol=0)


def test_toy_sets_match_their_definitions():
    points, components = {}, {}
    for name, component_count in COMPONENT_COUNTS.items():
        points[name], components[name] = sample_toy_set(name, 20_000)
        assert components[name].max() + 1 == component_count

    def select_component(name, index):
        return points[name][components[name] == index]

    radii = [np.linalg.norm(select_component("circles", k), axis=1).mean() for k in (0, 1)]
    assert radii == pytest.approx([3, 1.5], abs=0.03)
    assert select_component("moons", 0).mean(0) == pytest.approx([-1, 4 / np.pi - 0.2], abs=0.04)
    assert select_component("moons", 1).mean(0) == pytest.approx([1, 0.8 - 4 / np.pi], abs=0.04)
    assert select_component("gaussians", 1).mean(0) == pytest.approx([2, 2], abs=0.03)
    assert np.linalg.norm(points["pinwheel"], axis=1).mean() == pytest.approx(2.01, abs=0.02)
    squares = np.unique(np.floor(points["checkerboard"] / 2), axis=0)
    assert len(squares) == 8
    assert not (squares.sum(1) % 2).any()
