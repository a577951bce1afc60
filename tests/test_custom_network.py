"""The user's own network, initial noise and clusters, and chains that the user drives."""

import pickle
import signal

import numpy as np
import pytest
import torch
from torch import nn

import partita
from conftest import make_bars, make_soils, quick_fit
from partita import PartitaError
from partita.training.pretrained import read_pipeline, read_pretrained
from stand_ins import import_optional, save_autoencoder, save_checkpoint


class Dense(nn.Module):
    """It has BatchNorm statistics, tied weights, a frozen parameter and a lazy layer."""

    def __init__(self, shape, width=8):
        super().__init__()
        shared = nn.Linear(width, width)
        self.frequency = nn.Parameter(torch.ones(()), requires_grad=False)
        self.norm = nn.BatchNorm1d(width)
        self.layers = nn.Sequential(
            nn.LazyLinear(width), self.norm, shared, shared, nn.Linear(width, np.prod(shape))
        )

    def forward(self, x, t, condition):
        inputs = [x.flatten(1), (self.frequency * t[:, None]).sin(), condition]
        return self.layers(torch.cat(inputs, 1)).view_as(x)


class Constant(nn.Module):
    def forward(self, x, t, condition):
        return torch.zeros_like(x)


ROWS = np.random.default_rng(0).normal(size=(60, 2)) + 8 * (np.arange(60) % 2)[:, None]
LABELS = np.arange(60) % 2


@pytest.fixture(scope="module")
def model():
    return quick_fit(ROWS, LABELS, network=Dense, clusters="labels")


@pytest.mark.parametrize("process", ["gaussian", "dirichlet"])
@pytest.mark.parametrize("modality", ["table", "image"])
def test_custom_network_runs_every_sampler(process, modality):
    if modality == "table":
        data, settings = make_soils(60), {}
    else:
        data, settings = make_bars(24, (8, 8, 3))[0], {"emphasis": False}
    model = quick_fit(data, network=Dense, process=process, clusters=2, **settings)
    assert model.cluster_count == 2
    for sampler in model.samplers:
        setup = model.prepare_chain(3, sampler=sampler, steps=2, merge="label", seed=0)
        *_, last = setup
        assert setup.decode(last.x).shape == (3, *data.shape[1:])


def test_fit_trains_a_copy_with_its_buffers_and_frozen_parameters():
    module = Dense((2,))
    weight = module.layers[-1].weight.clone()
    trained = quick_fit(ROWS, network=module, recipe="published").network
    assert torch.equal(module.layers[-1].weight, weight)
    assert not torch.equal(trained.layers[-1].weight, weight)
    assert trained.frequency == 1
    assert trained.norm.num_batches_tracked == 5


def test_load_and_pickle_restore_custom_network(model, tmp_path):
    model.save(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    for restored in (
        partita.load(tmp_path, network=Dense((2,))),
        pickle.loads(pickle.dumps(model)),
        model.copy_to("cpu"),
    ):
        np.testing.assert_array_equal(restored.sample(5, seed=0), model.sample(5, seed=0))
    with pytest.raises(PartitaError, match=r"`network` is required.*module Dense"):
        partita.load(tmp_path)
    with pytest.raises(PartitaError, match=r"`network` must have the parameters.*size mismatch"):
        partita.load(tmp_path, network=Dense((2,), width=4))


def test_resume_with_custom_network_reproduces_samples(model, tmp_path):
    def interrupt(_, status):
        if status.update == 2:
            signal.raise_signal(signal.SIGINT)

    settings = {"network": Dense, "clusters": "labels", "out": tmp_path / "run", "resume": True}
    with pytest.raises(partita.Interrupted):
        quick_fit(ROWS, LABELS, watch=interrupt, **settings)
    for _ in range(2):  # the second call finds a finished run
        resumed = quick_fit(ROWS, LABELS, **settings)
        np.testing.assert_array_equal(resumed.sample(5, seed=0), model.sample(5, seed=0))


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (nn.Linear(2, 2), r"forward\(x, t, condition\) maps shapes \(B, 2\).*got TypeError"),
        (Dense((3,)), r"maps shapes \(B, 2\).*got RuntimeError"),
        (Constant(), "must have a parameter"),
    ],
)
def test_fit_rejects_invalid_network(network, message):
    with pytest.raises(PartitaError, match=message):
        quick_fit(ROWS, network=network)


def test_noise_and_cluster_determine_samples(model):
    noise = torch.randn(6, 2, generator=torch.Generator().manual_seed(0))
    options = {"noise": noise, "cluster": [1, 0], "steps": 2}
    rows, labels = model.sample(6, seed=0, return_labels=True, **options)
    assert labels.tolist() == [1, 0] * 3
    assert (rows.mean(1) > 4).tolist() == [True, False] * 3
    np.testing.assert_array_equal(model.sample(6, seed=1, **options), rows)
    assert (model.sample(6, seed=0, **options | {"noise": -noise}) != rows).any(1).all()

    setup = model.prepare_chain(6, **options)
    *_, last = partita.reverse_chain(
        setup.predictor, setup.kernel, setup.state, setup.cluster, setup.times
    )
    np.testing.assert_allclose(setup.decode(last.x), rows, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": np.zeros((3, 5))}, r"`noise` must have finite values in the shape \(n, 2\)"),
        ({"noise": np.zeros((2, 2))}, "`noise` must have n=3 samples; got 2"),
        ({"noise": "white"}, "`noise` must be numbers"),
        ({"cluster": 2}, r"`cluster` must be one or several integers in \[0, 2\); got 2"),
        ({"cluster": 0.5}, "`cluster` must be one or several integers"),
        ({"cluster": 0, "label": 1}, r"`cluster` must be one of \[1\] for label=1; got 0"),
        ({"cluster": 0, "fix": {"0": 1}}, "`cluster` applies only without `fix`"),
    ],
)
def test_sample_rejects_invalid_initial_values(model, options, message):
    with pytest.raises(PartitaError, match=message):
        model.sample(3, **options)


def test_adopt_of_pipeline_object_equals_adopt_of_its_directory(tmp_path):
    pipeline = import_optional("diffusers").DDPMPipeline(*save_checkpoint(tmp_path))
    assert read_pipeline(pipeline).noise == read_pretrained(str(tmp_path)).noise
    images = make_bars(12, (16, 16, 3))[0]
    model = partita.adopt(pipeline, images, quiet=True, updates=1, batch_size=2)
    model.save(tmp_path / "model")
    adopted = partita.load(tmp_path / "model").denoiser.network.unet
    torch.testing.assert_close(adopted.state_dict(), pipeline.unet.state_dict(), rtol=0, atol=0)
    with pytest.raises(PartitaError, match=r"`checkpoint` must be .* pipeline .*; got UNet2DModel"):
        partita.adopt(pipeline.unet, images)


def test_latent_pipeline_object_requires_its_saved_autoencoder(tmp_path):
    diffusers = import_optional("diffusers")
    unet, _ = save_checkpoint(tmp_path / "unet", in_channels=2, out_channels=2)
    autoencoder = save_autoencoder(tmp_path / "vqvae", "VQModel")
    pipeline = diffusers.LDMPipeline(autoencoder, unet, diffusers.DDIMScheduler())
    with pytest.raises(PartitaError, match="`vqvae` is not that of a saved pipeline"):
        read_pipeline(pipeline)
    pipeline.save_pretrained(tmp_path / "latent")
    loaded = diffusers.LDMPipeline.from_pretrained(tmp_path / "latent")
    assert read_pipeline(loaded).autoencoder == f"{tmp_path}/latent/vqvae"
    nn.init.zeros_(loaded.vqvae.decoder.conv_out.weight)
    with pytest.raises(PartitaError, match="`vqvae` is not that of a saved pipeline"):
        read_pipeline(loaded)
