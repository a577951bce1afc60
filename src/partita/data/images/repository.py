"""Configs and weights in diffusers' layout, from a local directory or one commit on the hub."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Self

import torch

from partita.errors import PartitaError

_WEIGHTS_STEM = "diffusion_pytorch_model"
# In order of preference. diffusers unpickles `.bin` files with `weights_only=True`.
_VARIANTS = (None, "fp16", "bf16")
_EXTENSIONS = ("safetensors", "bin")


@dataclass(frozen=True)
class Repository:
    """`directory` holds the files of `source`. `revision` is the commit hash, or None if local."""

    source: str
    directory: Path
    revision: str | None = None

    @classmethod
    def download(cls, hub_id: str, config_paths: list[str], revision: str | None = None) -> Self:
        """Download those of `config_paths` that exist at `revision`, by default the latest."""
        directory = _download_files(hub_id, config_paths, revision)
        return cls(hub_id, directory, directory.name)  # snapshots are named by commit hash

    def has_file(self, path: str) -> bool:
        return (self.directory / path).is_file()

    def read_config(self, path: str) -> dict[str, Any]:
        try:
            config = json.loads((self.directory / path).read_bytes())
        except FileNotFoundError as error:
            raise PartitaError(f"{path} does not exist.") from error
        except (OSError, ValueError) as error:
            raise PartitaError(f"Cannot read {path} as JSON: {error}.") from error
        if not isinstance(config, dict):
            raise PartitaError(f"{path} holds a {type(config).__name__}; expected a JSON object.")
        return config

    def load_model(self, model_class: Any, subdirectory: str) -> Any:
        """Load the model in `subdirectory` as float32, downloading one copy of its weights."""
        variant, extension = self._fetch_weights(subdirectory)
        try:
            with _silence_libraries():
                model, loading_info = model_class.from_pretrained(
                    self.directory / subdirectory,
                    variant=variant,
                    use_safetensors=extension == "safetensors",
                    dtype=torch.float32,
                    low_cpu_mem_usage=False,
                    output_loading_info=True,
                )
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise PartitaError(
                f"Cannot load the {model_class.__name__}: {_summarize_error(error)}."
            ) from error
        # diffusers only warns about these, and leaves them uninitialised.
        if missing_keys := sorted(loading_info["missing_keys"]):
            raise PartitaError(
                f"The {model_class.__name__}'s weights lack {len(missing_keys)} of the tensors "
                f"that its config.json requires, such as {missing_keys[0]}."
            )
        return model

    def _fetch_weights(self, subdirectory: str) -> tuple[str | None, str]:
        """Return the variant and extension of the preferred weights, which are then on disk."""
        for variant, extension in product(_VARIANTS, _EXTENSIONS):
            suffix = f".{variant}" if variant else ""
            filenames = [
                f"{_WEIGHTS_STEM}{suffix}.{extension}",
                f"{_WEIGHTS_STEM}{suffix}-*[0-9].{extension}",  # shards
                f"{_WEIGHTS_STEM}.{extension}.index{suffix}.json",
            ]
            patterns = [Path(subdirectory, filename).as_posix() for filename in filenames]
            if self.revision is not None:
                _download_files(self.source, patterns, self.revision)
            if any(any((self.directory / subdirectory).glob(name)) for name in filenames):
                return variant, extension
        raise PartitaError(
            f"Found no {Path(subdirectory, _WEIGHTS_STEM).as_posix()}.safetensors or .bin, "
            "and no fp16 or bf16 variant."
        )


@contextmanager
def _silence_libraries() -> Iterator[None]:
    """Suppress the warnings and progress bars of diffusers and huggingface_hub, temporarily."""
    from diffusers.utils import logging as diffusers_logging
    from huggingface_hub.utils import logging as hub_logging
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with ExitStack() as stack:
        for library_logging in (diffusers_logging, hub_logging):
            stack.callback(library_logging.set_verbosity, library_logging.get_verbosity())
            library_logging.set_verbosity(library_logging.ERROR)
        if diffusers_logging.is_progress_bar_enabled():
            stack.callback(diffusers_logging.enable_progress_bar)
            diffusers_logging.disable_progress_bar()
        stack.enter_context(disable_progress_bars())
        yield


def _download_files(hub_id: str, patterns: list[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import XetDownloadError
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    try:
        with _silence_libraries():
            return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns))
    # httpx's transport errors are not OSErrors, and hf_xet's are RuntimeErrors.
    except (OSError, ValueError, RuntimeError, httpx.HTTPError, XetDownloadError) as error:
        raise PartitaError(
            f"No such directory, and the download of revision {revision or 'main'} from the hub "
            f"failed: {_summarize_error(error)}. Check the name, the connection and "
            "`hf auth login`."
        ) from error


def _summarize_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".: ") or type(error).__name__
