"""Adopting a diffusers checkpoint, and handing a model back to diffusers."""

import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import partita
from conftest import make_bars, quick_fit
from partita import PartitaError
from partita.nets.base import Condition
from partita.processes.base import Moments
from partita.processes.grids import build_karras_grid
from partita.runtime import rng
from partita.training import mismatch
from partita.training.stages.heads import HeadsStage
from partita.training.stages.solver import SolverStage
from stand_ins import save_checkpoint

diffusers = pytest.importorskip("diffusers", reason="requires the `images` extra")

FAST_SETTINGS = {"updates": 1, "precision": "float32", "batch_size": 4, "quiet": True}
AUTOENCODER_BLOCKS = {"down": "DownEncoderBlock2D", "up": "UpDecoderBlock2D"}
# Read before `accept_random_networks` replaces it.
DEFAULT_TOLERANCE = mismatch._TOLERANCE
SECONDS_PER_IMAGE = 0.08


@pytest.mark.parametrize(
    ("prediction", "config"),
    [("epsilon", {}), ("v_prediction", {"num_class_embeds": 9}), ("sample", {"out_channels": 6})],
)
def test_adopted_estimate_matches_checkpoint(tmp_path, prediction, config):
    unet, scheduler = save_checkpoint(tmp_path / "pipeline", prediction, **config)
    images, labels = make_bars(24, (16, 16, 3))
    partita.adopt(tmp_path / "pipeline", images, 3 + 4 * labels, **FAST_SETTINGS).save(
        tmp_path / "ours"
    )
    denoiser = partita.load(tmp_path / "ours").denoiser
    adopted_weights = denoiser.network.unet.state_dict()
    assert all(adopted_weights[name].equal(weight) for name, weight in unet.state_dict().items())

    x, classes = (
        0.3 * torch.randn(2, 3, 16, 16, generator=rng.create_generator(0)),
        torch.tensor([1, 0]),
    )
    with torch.no_grad():
        output = unet(x, 70, 3 + 4 * classes if "num_class_embeds" in config else None).sample
    expected = scheduler.step(output[:, :3], 70, x).pred_original_sample
    output = denoiser(x, torch.tensor(70 / 499), Condition(classes))
    torch.testing.assert_close(
        output.belief(classes, Moments.MEAN).mean, expected, atol=1e-3, rtol=0
    )


def test_adopted_score_network_follows_tweedies_formula(tmp_path):
    unet, _ = save_checkpoint(tmp_path, time_embedding_type="fourier", center_input_sample=True)
    diffusers.ScoreSdeVeScheduler(sigma_max=50).save_pretrained(tmp_path / "scheduler")
    denoiser = partita.adopt(tmp_path, make_bars(24, (16, 16, 3))[0], **FAST_SETTINGS).denoiser
    noisy, sigma = torch.rand(2, 3, 16, 16, generator=rng.create_generator(0)), torch.tensor(0.3)
    with torch.no_grad():
        expected = noisy + sigma**2 * unet(noisy, sigma.expand(2)).sample
    t = denoiser.process.time_at(2 * sigma)
    output = denoiser(denoiser.process.state_of(2 * noisy - 1, t), t, Condition())
    estimate = output.estimate(torch.zeros(2).long()).mean
    torch.testing.assert_close((estimate + 1) / 2, expected, atol=1e-3, rtol=0)


def test_adopt_preserves_latent_scaling(tmp_path):
    save_checkpoint(tmp_path)
    sides = {f"{way}_block_types": [kind] * 2 for way, kind in AUTOENCODER_BLOCKS.items()}
    with rng.fork_global_rng(0):
        vqvae = diffusers.VQModel(
            block_out_channels=[8, 8], norm_num_groups=2, scaling_factor=0.5, **sides
        ).eval()
    vqvae.save_pretrained(tmp_path / "vqvae")
    model = partita.adopt(tmp_path, make_bars(24, (32, 32, 3))[0], **FAST_SETTINGS)
    assert model.sample(2, steps=2).shape == (2, 32, 32, 3)
    latents = vqvae.quantize.embedding.weight[:2, :, None, None].expand(2, 3, 16, 16).detach()
    with torch.no_grad():
        expected = 127.5 * (vqvae.decode(latents).sample.clamp(-1, 1) + 1).permute(0, 2, 3, 1)
    decoded = model.codec.decode(0.5 * latents)
    assert np.abs(decoded - expected.numpy()).mean() < 8  # the autoencoder may run in bfloat16


def test_fitted_solver_has_lower_error_than_dpm_solver(tmp_path):
    save_checkpoint(tmp_path, "sample")
    images = make_bars(24, (16, 16, 3))[0]
    model = partita.adopt(tmp_path, images, updates=1, precision="float32", quiet=True)

    def compute_last_state(name, times):
        sampler = model.create_sampler(steps=len(times), sampler=name, seed=1).sampler
        sampler.times = times
        sampler.block_size = 4
        *_, last = sampler.run_chain(sampler.create_generators(range(1)))[1]
        return last.state

    process, times = model.denoiser.process, model.create_sampler(steps=8).sampler.times
    assert (times.diff() < 0).all()
    fine_times = build_karras_grid(process, 80, *process.level(times[[0, -1]]).tolist())
    expected = compute_last_state("dpm-solver", fine_times)
    errors = {name: (compute_last_state(name, times) - expected).norm() for name in model.samplers}
    assert errors["fitted"] < errors["dpm-solver"]
    assert all(error.isfinite() for error in errors.values())


def test_adopt_rejects_mismatched_data_or_scheduler(tmp_path):
    save_checkpoint(tmp_path, num_class_embeds=2)
    with pytest.raises(PartitaError, match=r"shape \(16, 16, 3\)"):
        partita.adopt(tmp_path, make_bars(24)[0])
    with pytest.raises(PartitaError, match="own class numbers"):
        partita.adopt(tmp_path, make_bars(24, (16, 16, 3))[0], quiet=True)
    diffusers.CMStochasticIterativeScheduler().save_pretrained(tmp_path / "scheduler")
    with pytest.raises(PartitaError, match="scheduler is CMStochasticIterativeScheduler"):
        partita.adopt(tmp_path, make_bars(24)[0])


def test_pipeline_returns_images_of_requested_class(tmp_path):
    from partita.pipeline import PartitaPipeline

    quick_fit(*make_bars(40)).save(tmp_path)
    pipeline = PartitaPipeline.from_pretrained(tmp_path).to("cpu")
    options = {"batch_size": 3, "num_inference_steps": 2, "class_label": 1}
    pil_images = pipeline(generator=rng.create_generator(0), **options).images
    arrays = pipeline(generator=rng.create_generator(0), output_type="np", **options).images
    np.testing.assert_allclose(np.stack(pil_images) / 255, arrays, atol=1e-6)
    assert arrays[:, 4:].mean() > 0.7 > 0.3 > arrays[:, :4].mean()


@pytest.fixture
def bar_denoiser(monkeypatch):
    """Replace every U-Net with the denoiser of `make_bars`. A call advances a mock clock."""
    clock = SimpleNamespace(seconds=0.0)
    means = torch.tensor(make_bars(2, (16, 16, 3))[0] > 127).permute(0, 3, 1, 2) * 1.52 - 0.76

    def forward(unet, x, timesteps, labels):
        clock.seconds += SECONDS_PER_IMAGE * len(x)
        unet.conv_out(x.new_zeros(len(x), 8, 16, 16))
        alphas = diffusers.DDPMScheduler(500, beta_end=0.04).alphas_cumprod[timesteps.long()]
        logits = x.flatten(1) @ means.flatten(1).T * (alphas.sqrt() / (1 - alphas))[:, None]
        return SimpleNamespace(sample=torch.tensordot(logits.softmax(1), means, 1))

    monkeypatch.setattr(diffusers.UNet2DModel, "forward", forward)
    for module in ("adopt", "loop", "mismatch", "stages.solver"):
        timer = SimpleNamespace(monotonic=lambda: clock.seconds)
        monkeypatch.setattr(f"partita.training.{module}.time", timer)
    return clock


@pytest.mark.parametrize(("minutes", "is_fitted"), [(0.1, False), (0.5, True), (2, True)])
def test_adopt_ends_within_budget(tmp_path, bar_denoiser, minutes, is_fitted):
    save_checkpoint(tmp_path, "sample")
    model = partita.adopt(tmp_path, make_bars(24, (16, 16, 3))[0], minutes=minutes, quiet=True)
    assert 0.5 * minutes < bar_denoiser.seconds / 60 < 1.05 * minutes
    assert (model.denoiser.fitted.weights[9, 8, 0] != 1) == is_fitted


@pytest.mark.usefixtures("bar_denoiser")
def test_adopt_rejects_data_of_another_distribution(tmp_path, monkeypatch):
    monkeypatch.setattr(mismatch, "_TOLERANCE", DEFAULT_TOLERANCE)
    monkeypatch.setattr(SolverStage, "run", lambda *_: ())
    save_checkpoint(tmp_path, "sample")
    images = make_bars(60, (16, 16, 3))[0]
    partita.adopt(tmp_path, images, **FAST_SETTINGS)
    with pytest.raises(PartitaError, match=r"a Gaussian fitted to them.* --pretrained"):
        partita.adopt(tmp_path, images.swapaxes(1, 2), **FAST_SETTINGS)
    partita.adopt(tmp_path, images.swapaxes(1, 2), allow_mismatch=True, **FAST_SETTINGS)


@pytest.mark.usefixtures("bar_denoiser")
def test_adopt_saves_usable_model_on_sigterm(run, monkeypatch):
    def interrupt(stage):
        signal.raise_signal(signal.SIGTERM)
        yield stage.get_status()

    monkeypatch.setattr(HeadsStage, "run", interrupt)
    save_checkpoint("checkpoint", "sample")
    np.save("bars.npy", make_bars(24, (16, 16, 3))[0])
    assert run("adopt checkpoint --data bars.npy --out model") == 128 + signal.SIGTERM
    halves = partita.load("model").sample(8, steps=5, seed=0).reshape(8, 2, -1).mean(2)
    np.testing.assert_allclose(np.sort(halves), [[30, 220]] * 8, atol=15)
