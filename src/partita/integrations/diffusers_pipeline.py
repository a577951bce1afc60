"""A model of images as a diffusers pipeline."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput

from partita.data.classes import ClassName
from partita.data.images.latent_codec import LatentCodec
from partita.data.images.pixel_codec import PixelCodec
from partita.data.raw import PathLike, concatenate_batches
from partita.errors import PartitaError, prefix_errors
from partita.evaluation.pixels import scale_to_unit_interval
from partita.model import Model, load
from partita.runtime.arguments import convert_seed
from partita.runtime.hardware import select_device

_DOWNLOAD_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
# A model is one safetensors file without code, so these cannot change what is loaded.
_NO_EFFECT_KEYWORDS = ("disable_mmap", "low_cpu_mem_usage", "trust_remote_code", "use_safetensors")
_OUTPUT_TYPES = ("pil", "pt", "np", "numpy", "np.array")
_MAX_PIL_CHANNELS = 4


class PartitaPipeline(DiffusionPipeline):  # type: ignore[misc]
    """Called as `DDPMPipeline` is, and loaded from a partita model's directory or hub id.

    A diffusers keyword that cannot be honoured raises a `PartitaError` that names it.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        codec = model.codec
        if not isinstance(codec, PixelCodec | LatentCodec):
            raise PartitaError(
                f"`model` must have the modality 'image'; got {codec.space.modality!r}."
            )
        self.register_to_config()
        self.model = model
        self._pixel_codec = codec.pixels
        self._requested_dtype: torch.dtype | None = None

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: PathLike,
        *,
        dtype: torch.dtype | None = None,
        torch_dtype: torch.dtype | None = None,
        device_map: str | None = None,
        **options: Any,
    ) -> Self:
        """Load a model from its directory or hub id.

        Args:
            dtype: As in `to`. `torch_dtype` is a synonym.
            device_map: One device for the whole model. By default, the best available device.
            options: `cache_dir`, `force_download`, `local_files_only`, `revision` and `token`.
        """
        download_options = {key: options.pop(key) for key in _DOWNLOAD_KEYWORDS if key in options}
        _reject_keywords({key: options[key] for key in options if key not in _NO_EFFECT_KEYWORDS})
        if dtype and torch_dtype and dtype != torch_dtype:
            raise PartitaError(
                f"`torch_dtype` must be None or equal `dtype`, {dtype}; got {torch_dtype}."
            )
        _validate_dtype(dtype, "dtype")
        _validate_dtype(torch_dtype, "torch_dtype")
        with prefix_errors("device_map"):
            device = select_device(device_map)
        model = load(pretrained_model_name_or_path, device, **download_options)
        return cls(model).to(dtype=dtype or torch_dtype)

    def save_pretrained(
        self,
        save_directory: PathLike,
        safe_serialization: bool = True,
        *,
        push_to_hub: bool = False,
        overwrite: bool = False,
        **options: Any,
    ) -> None:
        """Save as `Model.save` does. With `push_to_hub`, `options` are those of that method."""
        _require_safetensors(safe_serialization)
        hub_keywords = ("repo_id", "commit_message", "private", "token") if push_to_hub else ()
        hub_options = {key: options.pop(key) for key in hub_keywords if key in options}
        _reject_keywords(options)
        self.model.save(save_directory, overwrite)
        if push_to_hub:
            repo_id = hub_options.pop("repo_id", None) or Path(save_directory).resolve().name
            self.push_to_hub(repo_id, overwrite=overwrite, **hub_options)

    def push_to_hub(
        self,
        repo_id: str,
        commit_message: str | None = None,
        private: bool | None = None,
        token: str | bool | None = None,
        *,
        safe_serialization: bool = True,
        overwrite: bool = False,
        **options: Any,
    ) -> str:
        """Upload as `Model.push` does: the repository is private unless `private` is False."""
        _require_safetensors(safe_serialization)
        _reject_keywords(options)
        is_public = private is False
        return self.model.push(
            repo_id, is_public, overwrite, token=token, commit_message=commit_message
        )

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.dtype

    def to(
        self,
        device: str | int | torch.device | torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        *,
        silence_dtype_warnings: bool = False,
    ) -> Self:
        """Move the model, and set the dtype in which its denoising network computes.

        `dtype` is float32 or bfloat16, and may be the only positional argument. The weights stay
        in float32. There are no dtype warnings to silence.
        """
        if isinstance(device, torch.dtype):
            if dtype is not None:
                raise PartitaError(f"`device` must be a device if `dtype` is given; got {device}.")
            return self.to(dtype=device)
        _validate_dtype(dtype, "dtype")
        if device is None and dtype is None:
            return self
        if isinstance(device, int):
            device = torch.device(device)
        # A copy, as the caller may still use the `Model` that it passed in.
        self._requested_dtype = dtype or self._requested_dtype
        self.model = self.model.copy_to(device or self.device, self._requested_dtype)
        return self

    def __call__(
        self,
        batch_size: int = 1,
        generator: torch.Generator | Sequence[torch.Generator] | None = None,
        num_inference_steps: int | None = None,
        output_type: str = "pil",
        return_dict: bool = True,
        class_label: ClassName | Sequence[ClassName] | None = None,
        guidance_scale: float = 1.0,
    ) -> Any:
        """Generate `batch_size` images.

        Args:
            generator: One for the batch, or one for each image. Image `i` is then the result of a
                call with generator `i` alone, and costs as much as that call.
            output_type: `pil`, `np` for (N, H, W, C) in [0, 1], or `pt` for (N, C, H, W) in [0, 1].
            class_label: One class, or several that are assigned to the images cyclically.
        """
        self._validate_output_type(output_type)
        if batch_size < 1:
            raise PartitaError(f"`batch_size` must be at least 1; got {batch_size}.")

        def sample_pixels(count: int, generator: torch.Generator | None, label: Any) -> np.ndarray:
            seed = convert_seed(generator or torch.default_generator)
            sampler = self.model.create_sampler(
                steps=num_inference_steps, label=label, seed=seed, guidance=guidance_scale
            )
            return np.asarray(concatenate_batches(sampler.generate_batches(count)).content)

        if isinstance(generator, Sequence):
            if len(generator) != batch_size:
                raise PartitaError(
                    f"`generator` has length {len(generator)}; expected batch_size={batch_size}."
                )
            labels = np.resize(np.array(class_label, object), batch_size)
            pairs = zip(generator, labels, strict=True)
            pixels = np.concatenate([sample_pixels(1, *pair) for pair in pairs])
        else:
            pixels = sample_pixels(batch_size, generator, class_label)

        images: Any = scale_to_unit_interval(pixels, _get_display_range(self._pixel_codec))
        if output_type == "pil":
            images = self.numpy_to_pil(images)
        elif output_type == "pt":
            images = torch.from_numpy(images).permute(0, 3, 1, 2)
        return ImagePipelineOutput(images) if return_dict else (images,)

    def _validate_output_type(self, output_type: str) -> None:
        if output_type not in _OUTPUT_TYPES:
            raise PartitaError(f"`output_type` must be 'pil', 'np' or 'pt'; got {output_type!r}.")
        channel_count = self._pixel_codec.shape[0]
        if output_type == "pil" and channel_count > _MAX_PIL_CHANNELS:
            raise PartitaError(
                f"output_type='pil' allows at most {_MAX_PIL_CHANNELS} channels, and this model "
                f"has {channel_count}. Use 'np' or 'pt'."
            )


def _get_display_range(codec: PixelCodec) -> tuple[float, float]:
    """Return black and white: a conventional range that contains the training data, or its own."""
    if codec.dtype in ("uint8", "uint16"):
        return 0, np.iinfo(codec.dtype).max
    low, high = min(codec.lows), max(codec.highs)
    for black, white in ((0, 1), (-1, 1)):
        if black <= low and high <= white:
            return black, white
    return low, high


def _validate_dtype(dtype: torch.dtype | None, parameter: str) -> None:
    if dtype not in (None, torch.float32, torch.bfloat16):
        raise PartitaError(f"`{parameter}` must be torch.float32 or torch.bfloat16; got {dtype!r}.")


def _require_safetensors(safe_serialization: bool) -> None:
    if not safe_serialization:
        raise PartitaError(
            "`safe_serialization` must be True, as models are saved as safetensors; got False."
        )


def _reject_keywords(options: Mapping[str, object]) -> None:
    """Raise for unsupported keywords. None and False, diffusers' defaults, request nothing."""
    for name, value in options.items():
        if value is not None and value is not False:
            # The value is left out, as `token` and `proxies` hold credentials.
            raise PartitaError(f"PartitaPipeline does not support `{name}` in this call. Omit it.")
