"""Reading a diffusers checkpoint: a `UNet2DModel`, its noise schedule and its autoencoder."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from partita.data.images.latent_codec import get_autoencoder_class
from partita.data.images.repository import Repository
from partita.errors import PartitaError, prefix_errors, require_extra
from partita.settings import AdoptedShape
from partita.training.schedulers import Noise, read_noise, select_arguments

_INDEX_PATH = "model_index.json"
# Each component's config is in its subdirectory or, in older checkpoints, at the top level.
_UNET_PATHS = ("unet/config.json", "config.json")
_SCHEDULER_PATHS = ("scheduler/scheduler_config.json", "scheduler_config.json")
_AUTOENCODER_PATHS = ("vqvae/config.json", "vae/config.json")
# These decode `latents / vqvae.config.scaling_factor`, with the class's default where the config
# has none, and ignore `shift_factor`.
_LATENT_PIPELINES = ("LDMPipeline", "AudioDiffusionPipeline")
_NORMALIZATION_KEYS = ("shift_factor", "latents_mean", "latents_std")


class Pretrained(NamedTuple):
    """A checkpoint's components.

    Attributes:
        autoencoder: A directory or `owner/name/subfolder`; None for a network of pixels.
        stride: The number of pixels along one side of a latent.
        revision: The checkpoint's commit hash; None for a local directory.
    """

    unet: Any
    noise: Noise
    autoencoder: str | None
    stride: int
    revision: str | None

    @property
    def sides(self) -> tuple[int, int] | None:
        """The (height, width) of its images in pixels, if the network's config states them."""
        height, width = np.broadcast_to(self.unet.config.sample_size or 0, 2).tolist()
        return (self.stride * height, self.stride * width) if height else None

    def describe_network(self, labels: tuple[int, ...] = ()) -> AdoptedShape:
        config = select_arguments(type(self.unet), self.unet.config)
        return AdoptedShape(config, len(self.noise.schedule.table), labels, self.noise.sigmas)


def read_checkpoint(checkpoint: object, parameter: str, action: str) -> Pretrained:
    """Read a hub id, a directory or a pipeline object. Errors name `parameter` and `action`."""
    if isinstance(checkpoint, str | os.PathLike):
        return read_pretrained(str(checkpoint), action)
    if not all(hasattr(getattr(checkpoint, n, None), "config") for n in ("unet", "scheduler")):
        raise PartitaError(
            f"`{parameter}` must be a hub id, a directory, or a diffusers pipeline with a `unet` "
            f"and a `scheduler`; got {type(checkpoint).__name__}."
        )
    return read_pipeline(checkpoint, action)


def read_pretrained(source: str, action: str = "adopt") -> Pretrained:
    """Validate the configs of a pipeline's hub id or directory, then load its network."""
    with require_extra("A diffusers checkpoint"):
        from diffusers import UNet2DModel
    with prefix_errors(f"Cannot {action} {source}"):
        repository = _open_repository(source)
        unet_path = _require_config(repository, _UNET_PATHS)
        _check_unet(repository.read_config(unet_path))
        noise = read_noise(repository.read_config(_require_config(repository, _SCHEDULER_PATHS)))
        autoencoder, stride = _read_autoencoder(repository)
        if autoencoder is not None and noise.sigmas is not None:
            raise PartitaError("It has an autoencoder; a score-SDE network must take pixels.")
        unet = repository.load_model(UNet2DModel, Path(unet_path).parent.name)
    return Pretrained(unet, noise, autoencoder, stride, repository.revision)


def read_pipeline(pipeline: Any, action: str = "adopt") -> Pretrained:
    """Read a pipeline object. A model refers to an autoencoder by name, so that must be saved."""
    unet = pipeline.unet
    with prefix_errors(f"Cannot {action} the {type(pipeline).__name__}"):
        _check_unet(_get_config(unet))
        noise = read_noise(_get_config(pipeline.scheduler))
        for component in (Path(path).parent.name for path in _AUTOENCODER_PATHS):
            if getattr(pipeline, component, None) is not None:
                repository = _find_saved_autoencoder(pipeline, component)
                return Pretrained(unet, noise, *_read_autoencoder(repository), repository.revision)
    return Pretrained(unet, noise, None, 1, None)


def _get_config(component: Any) -> dict[str, Any]:
    return {**component.config, "_class_name": type(component).__name__}


def _find_saved_autoencoder(pipeline: Any, component: str) -> Repository:
    """Return the repository that `pipeline` was loaded from, if that has the same autoencoder."""
    autoencoder = getattr(pipeline, component)
    if pipeline.name_or_path:
        repository = _open_repository(str(pipeline.name_or_path))
        saved = repository.load_model(type(autoencoder), component)
        tensors, saved_tensors = autoencoder.state_dict(), saved.state_dict()
        if saved.config.scaling_factor == autoencoder.config.scaling_factor and all(
            name in saved_tensors and torch.equal(saved_tensors[name].to(tensor), tensor)
            for name, tensor in tensors.items()
        ):
            return repository
    raise PartitaError(
        f"Its `{component}` is not that of a saved pipeline, and a model stores only an "
        f"autoencoder's location. Call `save_pretrained`, and pass that directory."
    )


def _open_repository(source: str) -> Repository:
    if Path(source).is_dir():
        return Repository(source, Path(source))
    config_paths = [_INDEX_PATH, *_UNET_PATHS, *_SCHEDULER_PATHS, *_AUTOENCODER_PATHS]
    return Repository.download(source, config_paths)


def _require_config(repository: Repository, paths: tuple[str, ...]) -> str:
    """Return the first of `paths` that exists."""
    for path in paths:
        if repository.has_file(path):
            return path
    raise PartitaError(
        f"It has no {' or '.join(paths)}; expected a diffusers pipeline with a UNet2DModel."
    )


def _check_unet(config: dict[str, Any]) -> None:
    if (class_name := config.get("_class_name")) != "UNet2DModel":
        raise PartitaError(f"The network is {class_name}; expected UNet2DModel.")
    in_channels = config.get("in_channels", 3)
    out_channels = config.get("out_channels", 3)
    if out_channels < in_channels:
        raise PartitaError(
            f"The network has `in_channels` = {in_channels} and `out_channels` = {out_channels}, "
            "so it is conditioned on an image; expected `out_channels` >= `in_channels`."
        )


def _read_autoencoder(repository: Repository) -> tuple[str | None, int]:
    """Return the autoencoder's name and stride, if its latents' scaling is known."""
    index = repository.read_config(_INDEX_PATH) if repository.has_file(_INDEX_PATH) else {}
    pipeline_name = index.get("_class_name")
    # An absent optional component is [null, null] in the index.
    uses_vqvae = pipeline_name in _LATENT_PIPELINES and any(index.get("vqvae", ()))
    if uses_vqvae:
        path = _AUTOENCODER_PATHS[0]
    elif any(map(repository.has_file, _AUTOENCODER_PATHS)):
        path = _require_config(repository, _AUTOENCODER_PATHS)
    else:
        return None, 1
    config = repository.read_config(path)
    get_autoencoder_class(config)  # raises before any weights are downloaded
    if not uses_vqvae:
        _check_explicit_scaling(config, path, pipeline_name)
    level_count = len(config.get("block_out_channels", [64]))
    return f"{repository.source}/{Path(path).parent.name}", 2 ** (level_count - 1)


def _check_explicit_scaling(config: dict[str, Any], path: str, pipeline_name: str | None) -> None:
    """Without a known pipeline's code to follow, the config must leave no doubt."""
    context = (
        f"the pipeline in {_INDEX_PATH} is {pipeline_name}, not "
        f"{' or '.join(_LATENT_PIPELINES)} with that autoencoder"
    )
    if config.get("scaling_factor") is None:
        raise PartitaError(
            f"{path} has no `scaling_factor`, and {context}. "
            "Set it to the factor that the training latents were multiplied by."
        )
    for key in _NORMALIZATION_KEYS:
        if config.get(key):
            raise PartitaError(
                f"{path} has `{key}` = {config[key]}, and {context}, so it is unknown whether "
                "the training latents used it; expected null."
            )
