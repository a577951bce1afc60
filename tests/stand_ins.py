"""Tiny networks with random weights in place of pretrained ones, and a directory for the hub."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch

from partita.runtime import rng


def import_optional(name):
    return pytest.importorskip(name, reason="requires the `images` extra")


def save_checkpoint(directory, prediction="epsilon", **config):
    diffusers = import_optional("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    small = {"block_out_channels": [8], "layers_per_block": 1, "norm_num_groups": 2}
    with rng.fork_global_rng(0):
        unet = diffusers.UNet2DModel(16, add_attention=False, **blocks | small | config).eval()
    scheduler = diffusers.DDPMScheduler(500, prediction_type=prediction, beta_end=0.04)
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(directory)
    return unet, scheduler


def save_autoencoder(directory, kind="AutoencoderKL"):
    with rng.fork_global_rng(0):
        autoencoder = getattr(import_optional("diffusers"), kind)(
            block_out_channels=(8, 8),
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            norm_num_groups=4,
            latent_channels=2,
        ).eval()
        if kind == "VQModel":
            torch.nn.init.normal_(autoencoder.quantize.embedding.weight, std=0.3)
    autoencoder.save_pretrained(directory)
    return autoencoder


def save_features(directory):
    transformers = import_optional("transformers")
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=112
    )
    with rng.fork_global_rng(0):
        transformers.Dinov2Model(config).save_pretrained(directory)
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 112}, crop_size=112)
    processor.save_pretrained(directory)


def use_local_hub(monkeypatch, directory):
    """Mock the hub with one repository in `directory`, and return its mutable state."""
    repository = SimpleNamespace(private=None, commits=[], downloads=[])

    class RepoUrl(str):
        repo_id: str

    class Hub:
        def __init__(self, token):
            self.token = token

        def create_repo(self, repo_id, private, exist_ok):
            if repository.private is None:  # an existing repository keeps its visibility
                repository.private = private
            url = RepoUrl(f"https://hub.invalid/{repo_id}")
            url.repo_id = repo_id
            return url

        def model_info(self, repo_id):
            return repository

        def file_exists(self, repo_id, filename):
            return (directory / filename).exists()

        def upload_folder(self, repo_id, folder_path, commit_message):
            shutil.copytree(folder_path, directory, dirs_exist_ok=True)
            repository.commits.append((repo_id, commit_message, self.token))

    def download_snapshot(repo_id, allow_patterns, **options):
        repository.downloads.append(options)
        return directory

    monkeypatch.setattr(huggingface_hub, "HfApi", Hub)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    return repository
