"""Images to the latents of a diffusers autoencoder, KL or VQ, and back."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import field
from msgspec.structs import replace
from torch import Tensor

from partita.data.images.pixel_codec import PixelCodec
from partita.data.images.repository import Repository
from partita.data.space import Space, create_image_space
from partita.errors import PartitaError, prefix_errors, require_extra
from partita.runtime.hardware import has_bfloat16
from partita.runtime.rng import GeneratorLike
from partita.settings import Record

_PIXELS_PER_BATCH = 2**17
_AUTOENCODER_CLASSES = ("AutoencoderKL", "VQModel")
# A pipeline's samples can exceed the range of the few images that its codec is fitted to.
_PIPELINE_BOUND_FACTOR = 2


class LatentCodec(Record, frozen=True, tag="latents"):
    """Standardises an autoencoder's latents: x = (encoder(image) − `mean`) / `std`.

    Attributes:
        pixels: The codec of the autoencoder's input and output.
        autoencoder: A hub id or a directory. A saved model has this reference, not the weights.
        shape: That of one latent, (C, H, W).
        mean: The mean of each latent channel.
        std: The standard deviation of the centred latents, over all channels.
        bound: Every value of `x` lies within ±`bound`.
        revision: The autoencoder's commit hash on the hub. It is None for a local directory;
            with a hub id, None means the latest commit.
    """

    pixels: PixelCodec
    autoencoder: str
    shape: tuple[int, int, int]
    mean: list[float]
    std: float = field(name="spread")
    bound: float
    revision: str | None = None

    @classmethod
    def fit(
        cls,
        pixels: PixelCodec,
        compact: Tensor,
        autoencoder: str,
        device: torch.device,
        revision: str | None = None,
    ) -> tuple[LatentCodec, Tensor]:
        """Encode every image once, so that training never runs the autoencoder.

        Args:
            pixels: The codec of the images.
            compact: The images as `pixels.encode` takes them, (N, H, W, C).
            autoencoder: A hub id or a directory.
            device: The device that runs the autoencoder.
            revision: A revision on the hub, by default the latest.

        Returns:
            The codec, and the standardised latents as float16 on the CPU, (N, *`shape`).
        """
        name = str(Path(autoencoder).resolve()) if Path(autoencoder).is_dir() else autoencoder
        with _open_autoencoder(name, revision) as (repository, _):
            revision = repository.revision
        model = _load_autoencoder(name, revision, device)
        in_channels = model.config.in_channels
        stride = 2 ** (len(model.config.block_out_channels) - 1)
        channel_count, height, width = pixels.shape
        if channel_count not in (1, in_channels) or height % stride or width % stride:
            raise PartitaError(
                f"The autoencoder {autoencoder} requires {in_channels}-channel images whose sides "
                f"are multiples of {stride}; got {pixels.describe()[0]}. Resize the images."
            )

        def encode_batch(batch: Tensor) -> Tensor:
            x = pixels.encode(batch.to(device)).expand(-1, in_channels, -1, -1)
            output = _run_inference(model.encode, x)
            latents = output.latents if "latents" in output else output.latent_dist.mode()
            return latents.float().cpu()

        latents = torch.cat([encode_batch(batch) for batch in _split_batches(compact, pixels)])
        mean = latents.mean((0, 2, 3))
        latents = latents - mean[:, None, None]
        std = float(latents.std())
        latents = (latents / std).half()
        shape = latents.shape[1], latents.shape[2], latents.shape[3]
        bound = float(latents.abs().max())
        return cls(pixels, name, shape, mean.tolist(), std, bound, revision), latents

    def convert_to_pipeline_units(self, latents: Tensor) -> tuple[LatentCodec, Tensor]:
        """Return the codec and `latents` as a pipeline's network takes them: scaled, uncentred."""
        model = _load_autoencoder(self.autoencoder, self.revision, torch.device("cpu"))
        scale = model.config.scaling_factor
        latents = (latents * self.std + torch.tensor(self.mean)[:, None, None]) * scale
        bound = _PIPELINE_BOUND_FACTOR * float(latents.abs().max())
        return replace(self, mean=[0.0] * len(self.mean), std=1 / scale, bound=bound), latents

    @property
    def space(self) -> Space:
        return create_image_space(self.shape, self.bound, has_pixels=False)

    def describe(self) -> list[str]:
        size = "×".join(map(str, self.shape))
        return [*self.pixels.describe(), f"{size} latents of {self.autoencoder}"]

    def encode(self, compact: Tensor, generator: GeneratorLike = None) -> Tensor:
        """Convert stored latents, (B, *`shape`), to float32. `generator` is unused."""
        return compact.float()

    def decode(self, x: Tensor, class_names: np.ndarray | None = None) -> np.ndarray:
        """Map `x`, (B, *`shape`), to images, (B, H, W, C)."""
        model = _load_autoencoder(self.autoencoder, self.revision, x.device)
        latents = x * self.std + x.new_tensor(self.mean)[:, None, None]
        batches = _split_batches(latents, self.pixels)
        images = torch.cat([_run_inference(model.decode, batch).sample for batch in batches])
        images = images.float()
        if self.pixels.shape[0] == 1:
            images = images.mean(1, keepdim=True)
        return self.pixels.decode(images)


def _split_batches(samples: Tensor, pixels: PixelCodec) -> tuple[Tensor, ...]:
    _, height, width = pixels.shape
    return samples.split(max(1, _PIXELS_PER_BATCH // (height * width)))


def _run_inference(method: Any, x: Tensor) -> Any:
    with torch.no_grad(), torch.autocast(x.device.type, torch.bfloat16, has_bfloat16(x.device)):
        return method(x.contiguous(memory_format=torch.channels_last))


def get_autoencoder_class(config: dict[str, Any]) -> Any:
    """Return the diffusers class that `config`, the content of a config.json, names."""
    import diffusers

    if (class_name := config.get("_class_name")) not in _AUTOENCODER_CLASSES:
        raise PartitaError(
            f"The autoencoder is {class_name}; expected {' or '.join(_AUTOENCODER_CLASSES)}."
        )
    return getattr(diffusers, class_name)


@contextmanager
def _open_autoencoder(name: str, revision: str | None) -> Iterator[tuple[Repository, str]]:
    """Yield the repository and the subdirectory of `name`, and prefix errors with `name`."""
    with require_extra("Latent space"):
        import diffusers  # noqa: F401
    with prefix_errors(f"Cannot load the autoencoder {name}"):
        if revision is None and (Path(name).is_dir() or Path(name).is_absolute()):
            yield Repository(name, Path(name)), ""
        else:
            # A pipeline on the hub keeps its autoencoder in a subdirectory: owner/name/vae.
            segments = name.split("/")
            hub_id, subdirectory = "/".join(segments[:2]), "/".join(segments[2:])
            config_path = Path(subdirectory, "config.json").as_posix()
            yield Repository.download(hub_id, [config_path], revision), subdirectory


@cache
def _load_autoencoder(name: str, revision: str | None, device: torch.device) -> Any:
    with _open_autoencoder(name, revision) as (repository, subdirectory):
        config = repository.read_config(Path(subdirectory, "config.json").as_posix())
        model = repository.load_model(get_autoencoder_class(config), subdirectory)
    return model.to(device, memory_format=torch.channels_last)
