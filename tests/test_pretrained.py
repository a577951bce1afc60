"""Reading diffusers checkpoints: schedulers, latent scaling, downloads and revisions."""

import hashlib
import json
import logging
import shutil
from functools import partial
from types import SimpleNamespace

import huggingface_hub
import msgspec
import numpy as np
import pytest
import torch
from huggingface_hub.utils import _http, httpx
from safetensors.torch import load_file, save_file

import partita
from conftest import make_bars, quick_fit
from partita import PartitaError
from partita.data.images import latent_codec
from partita.processes.schedules import interpolate
from partita.runtime import rng
from partita.training.pretrained import read_pretrained
from partita.training.schedulers import DISCRETE_SCHEDULERS, read_noise
from partita.training.stages.solver import SolverStage
from stand_ins import save_autoencoder, save_checkpoint

diffusers = pytest.importorskip("diffusers", reason="requires the `images` extra")

# diffusers' schedulers pass tensors to NumPy, which warns thousands of times.
pytestmark = pytest.mark.filterwarnings("ignore:__array:DeprecationWarning")

WEIGHTS_STEM = "diffusion_pytorch_model"
FIRST_COMMIT = "a" * 40
SECOND_COMMIT = "b" * 40
ALL_SCHEDULERS = [name for name in dir(diffusers.schedulers) if name.endswith("Scheduler")]
# The others need torchsde, run from data to noise, or take extra arguments in `step`.
STEPPABLE_SCHEDULERS = [
    name
    for name in DISCRETE_SCHEDULERS
    if not any(part in name for part in ("SDE", "Inverse", "RePaint", "CogVideoXDPM"))
]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serve `tmp_path / commit` as every repository, through a mock HTTP transport."""
    state = SimpleNamespace(head=FIRST_COMMIT, downloads=[], error=None, failing_suffix="")

    def handle_request(request):
        if state.error and request.url.path.endswith(state.failing_suffix):
            raise state.error
        match request.url.path.split("/")[1:]:
            case ["api", "models", _, _, "tree", commit]:
                root = tmp_path / commit
                entries = [
                    {"type": "file", "path": str(path.relative_to(root)), "size": 1, "oid": commit}
                    for path in root.rglob("*.*")
                ]
                return httpx.Response(200, json=entries)
            case ["api", "models", owner, name, *_]:
                return httpx.Response(200, json={"id": f"{owner}/{name}", "sha": state.head})
            case [_, _, "resolve", commit, *segments]:
                content = tmp_path.joinpath(commit, *segments).read_bytes()
                if request.method == "GET":
                    state.downloads.append("/".join(segments))
                headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
                return httpx.Response(200, headers=headers, content=content)
        return httpx.Response(404)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(_http.time, "sleep", lambda _: None)  # the backoff between retries
    transport = httpx.MockTransport(handle_request)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=transport))
    latent_codec._load_autoencoder.cache_clear()
    yield state
    huggingface_hub.set_client_factory(_http.default_client_factory)


@pytest.fixture
def adopt_without_solver(monkeypatch):
    """Skip fitting the solver, which takes most of `adopt`'s time."""
    monkeypatch.setattr(SolverStage, "run", lambda *_: ())
    options = {"updates": 1, "precision": "float32", "batch_size": 4, "quiet": True}
    return partial(partita.adopt, data=make_bars(24, (32, 32, 3))[0], **options)


def edit_config(path, remove=(), **changes):
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: config[key] for key in config if key not in remove}))


def save_latent_pipeline(directory, autoencoder_class="VQModel"):
    unet, _ = save_checkpoint(directory, in_channels=2, out_channels=2)
    autoencoder = save_autoencoder(directory / "vqvae", autoencoder_class)
    diffusers.LDMPipeline(autoencoder, unet, diffusers.DDIMScheduler()).save_pretrained(directory)


def list_weight_downloads(hub):
    return sorted(path for path in hub.downloads if WEIGHTS_STEM in path)


@pytest.mark.parametrize("class_name", STEPPABLE_SCHEDULERS)
def test_schedule_matches_network_inputs_of_scheduler(class_name):
    """Sample a point mass with the exact denoiser: the implied noise must stay standard normal."""
    table = torch.tensor(read_noise({"_class_name": class_name}).schedule.table)
    scheduler = getattr(diffusers, class_name)()
    scheduler.set_timesteps(100)
    with rng.fork_global_rng(0):
        sample = torch.randn(1, 1, 64, 64) * scheduler.init_noise_sigma
        # Solvers' discretization error dominates at the lowest noise levels.
        for timestep in scheduler.timesteps[scheduler.timesteps > 100]:
            alpha = interpolate(table, timestep.float() / (len(table) - 1)).sigmoid()
            network_input = scheduler.scale_model_input(sample, timestep)
            noise = (network_input - alpha.sqrt() * 0.5) / (1 - alpha).sqrt()
            assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 1), abs=0.1)
            options = {}
            if class_name == "UnCLIPScheduler":  # its default assumes consecutive timesteps
                options["prev_timestep"] = scheduler.timesteps[scheduler.timesteps < timestep][0]
            sample = scheduler.step(noise, timestep, sample, **options).prev_sample


@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        *((name, {}) for name in DISCRETE_SCHEDULERS if name != "DPMSolverSDEScheduler"),
        ("HeunDiscreteScheduler", {"beta_schedule": "exp"}),
        ("EulerDiscreteScheduler", {"rescale_betas_zero_snr": True}),
        ("EulerDiscreteScheduler", {"timestep_type": "continuous"}),
    ],
)
def test_read_noise_uses_table_of_own_class(class_name, config):
    noise = read_noise({"_class_name": class_name} | config)
    expected = getattr(diffusers, class_name)(**config).alphas_cumprod.double().logit(1e-9)
    assert noise.schedule.table == tuple(expected.tolist())
    assert noise.target == "noise"


def test_read_noise_does_not_need_torchsde():
    table = read_noise({"_class_name": "DPMSolverSDEScheduler"}).schedule.table
    expected = (1 - torch.linspace(0.00085, 0.012, 1000)).cumprod(0).double().logit()
    assert table == tuple(expected.tolist())


def test_read_noise_ignores_keys_of_other_classes():
    config = {"_class_name": "PNDMScheduler"}
    other_keys = {"rescale_betas_zero_snr": True, "use_flow_sigmas": True}
    assert read_noise(config | other_keys) == read_noise(config)


def test_read_noise_rejects_all_other_scheduler_classes():
    rejected = set(ALL_SCHEDULERS) - {*DISCRETE_SCHEDULERS, "ScoreSdeVeScheduler"}
    assert {"IPNDMScheduler", "LCMScheduler", "TCDScheduler", "EDMEulerScheduler"} < rejected
    for class_name in rejected:
        with pytest.raises(PartitaError, match=f"scheduler is {class_name}; expected one of"):
            read_noise({"_class_name": class_name, "trained_betas": None})


@pytest.mark.parametrize(
    ("class_name", "key", "value"),
    [
        ("EulerDiscreteScheduler", "timestep_type", "continuous"),
        ("EulerDiscreteScheduler", "interpolation_type", "log_linear"),
        ("UniPCMultistepScheduler", "use_flow_sigmas", True),
        ("DPMSolverMultistepScheduler", "prediction_type", "flow_prediction"),
    ],
)
def test_read_noise_rejects_options_that_change_schedule(class_name, key, value):
    with pytest.raises(PartitaError, match=f"`{key}` = {value!r}; expected"):
        read_noise({"_class_name": class_name, "prediction_type": "v_prediction"} | {key: value})


@pytest.mark.parametrize(
    ("autoencoder_class", "changes"),
    [
        ("VQModel", {"remove": ["scaling_factor"]}),
        ("AutoencoderKL", {"scaling_factor": 0.5, "shift_factor": 0.7}),
    ],
)
def test_adopted_codec_decodes_as_ldm_pipeline(
    tmp_path, monkeypatch, adopt_without_solver, autoencoder_class, changes
):
    monkeypatch.setattr(latent_codec, "has_bfloat16", lambda _: False)
    save_latent_pipeline(tmp_path, autoencoder_class)
    edit_config(tmp_path / "vqvae/config.json", **changes)
    model = adopt_without_solver(tmp_path)

    pipeline = diffusers.LDMPipeline.from_pretrained(tmp_path, low_cpu_mem_usage=False)
    latents = 0.1 * torch.randn(2, 2, 16, 16, generator=rng.create_generator(0))
    pipeline.scheduler.step = lambda *_: SimpleNamespace(prev_sample=latents)
    expected = 255 * pipeline(batch_size=2, num_inference_steps=1, output_type="np").images
    np.testing.assert_allclose(model.codec.decode(latents), expected, atol=0.51)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"remove": ["scaling_factor"]}, "has no `scaling_factor`"),
        ({"shift_factor": 0.7}, "`shift_factor` = 0.7"),
        ({"latents_std": [2, 2]}, r"`latents_std` = \[2, 2\]"),
    ],
)
def test_unknown_pipeline_requires_explicit_scaling(tmp_path, changes, message):
    save_latent_pipeline(tmp_path, "AutoencoderKL")
    edit_config(tmp_path / "model_index.json", _class_name="CustomPipeline")
    edit_config(tmp_path / "vqvae/config.json", **changes)
    with pytest.raises(PartitaError, match=message):
        read_pretrained(str(tmp_path))


@pytest.mark.parametrize(
    ("path", "changes", "message"),
    [
        ("unet/config.json", {"_class_name": "UNet2DConditionModel"}, "is UNet2DConditionModel"),
        ("unet/config.json", {"in_channels": 4}, "conditioned on an image"),
        ("vqvae/config.json", {"_class_name": "AutoencoderTiny"}, "is AutoencoderTiny"),
        ("scheduler/scheduler_config.json", {"_class_name": "IPNDMScheduler"}, "is IPNDM"),
        ("scheduler/scheduler_config.json", {"beta_schedule": "cubic"}, "cubic is not"),
        ("scheduler/scheduler_config.json", {"_class_name": "ScoreSdeVeScheduler"}, "take pixels"),
    ],
)
def test_configs_are_validated_before_weights_download(tmp_path, hub, path, changes, message):
    save_latent_pipeline(tmp_path / FIRST_COMMIT)
    edit_config(tmp_path / FIRST_COMMIT / path, **changes)
    with pytest.raises(PartitaError, match=f"Cannot adopt owner/name: .*{message}"):
        read_pretrained("owner/name")
    assert list_weight_downloads(hub) == []


@pytest.mark.parametrize("subdirectory", ["unet/", ""])
@pytest.mark.parametrize(
    "suffixes",
    [
        ["safetensors", "bin", "fp16.safetensors"],
        ["bin", "fp16.safetensors"],
        ["fp16.safetensors", "fp16.bin"],
        ["fp16.bin"],
    ],
)
def test_only_preferred_weights_are_downloaded(tmp_path, hub, subdirectory, suffixes):
    root = tmp_path / FIRST_COMMIT
    unet, _ = save_checkpoint(root)
    shutil.rmtree(root / "unet")
    unet.half().save_config(root / subdirectory)
    for suffix in suffixes:
        save_weights = torch.save if suffix.endswith("bin") else save_file
        save_weights(unet.state_dict(), root / f"{subdirectory}{WEIGHTS_STEM}.{suffix}")
    loaded = read_pretrained("owner/name").unet
    assert list_weight_downloads(hub) == [f"{subdirectory}{WEIGHTS_STEM}.{suffixes[0]}"]
    torch.testing.assert_close(loaded.state_dict(), unet.float().state_dict(), atol=0, rtol=0)


def test_adopt_loads_sharded_fp16_pipeline_silently(
    tmp_path, hub, capfd, caplog, monkeypatch, adopt_without_solver
):
    root = tmp_path / FIRST_COMMIT
    save_latent_pipeline(tmp_path / "float32")
    pipeline = diffusers.LDMPipeline.from_pretrained(tmp_path / "float32", dtype=torch.float16)
    pipeline.save_pretrained(root, variant="fp16", max_shard_size="20KB")
    for path in root.glob("*/*config.json"):
        edit_config(path, obsolete_option=1)
    for library in ("diffusers", "huggingface_hub"):
        monkeypatch.setattr(logging.getLogger(library), "propagate", True)
    capfd.readouterr()
    caplog.clear()

    model = adopt_without_solver("owner/name")
    model.save(tmp_path / "model")
    partita.load(tmp_path / "model")
    assert (*capfd.readouterr(), caplog.messages) == ("", "", [])
    codec = model.codec
    assert (codec.autoencoder, codec.revision) == ("owner/name/vqvae", FIRST_COMMIT)
    assert diffusers.logging.get_verbosity() == logging.WARNING
    assert diffusers.logging.is_progress_bar_enabled()


def test_missing_tensor_is_an_error(tmp_path):
    save_checkpoint(tmp_path)
    path = tmp_path / f"unet/{WEIGHTS_STEM}.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(path).items()}
    del weights["conv_in.bias"]
    save_file(weights, path)
    with pytest.raises(PartitaError, match=r"lack 1 of the tensors .* conv_in\.bias"):
        read_pretrained(str(tmp_path))
    path.unlink()
    with pytest.raises(PartitaError, match=f"Found no unet/{WEIGHTS_STEM}.safetensors"):
        read_pretrained(str(tmp_path))


def test_upstream_commit_does_not_change_saved_model(tmp_path, hub):
    autoencoder = save_autoencoder(tmp_path / FIRST_COMMIT)
    model = quick_fit(make_bars(24)[0], autoencoder="owner/name")
    model.save(tmp_path / "model")
    expected = model.sample(2, steps=2, seed=0)

    torch.nn.init.constant_(autoencoder.decoder.conv_out.bias, 100)
    autoencoder.save_pretrained(tmp_path / SECOND_COMMIT)
    hub.head = SECOND_COMMIT
    shutil.rmtree(tmp_path / "cache")
    for error in (None, httpx.ConnectError("refused")):  # downloaded again, then cached
        hub.error = error
        latent_codec._load_autoencoder.cache_clear()
        samples = partita.load(tmp_path / "model").sample(2, steps=2, seed=0)
        np.testing.assert_array_equal(samples, expected)

    # A codec saved without `revision` follows the latest commit, which decodes to saturation.
    hub.error = None
    fields = msgspec.json.decode(msgspec.json.encode(model.codec))
    assert fields.pop("revision") == FIRST_COMMIT
    unpinned = msgspec.convert(fields, latent_codec.LatentCodec)
    assert (unpinned.decode(torch.zeros(1, 2, 4, 4)) == 249).all()


@pytest.mark.parametrize("failing_suffix", ["", ".safetensors"])
@pytest.mark.parametrize("error_class", [httpx.ConnectError, httpx.ProxyError, httpx.ReadTimeout])
def test_connection_error_raises_partita_error(tmp_path, hub, error_class, failing_suffix):
    save_latent_pipeline(tmp_path / FIRST_COMMIT)
    hub.error = error_class("failed")
    hub.failing_suffix = failing_suffix
    with pytest.raises(PartitaError, match=r"Cannot adopt owner/name: .* the connection"):
        read_pretrained("owner/name")
    with pytest.raises(PartitaError, match=r"autoencoder owner/name/vqvae: .* the connection"):
        quick_fit(make_bars(24)[0], autoencoder="owner/name/vqvae")
