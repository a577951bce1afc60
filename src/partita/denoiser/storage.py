"""A model on disk: a JSON config and safetensors. Loading one executes no stored code."""

from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch.nn.functional import pad

from partita.data.images.latent_codec import LatentCodec
from partita.denoiser.config import ModelConfig
from partita.denoiser.denoiser import Denoiser
from partita.denoiser.migrations import Tensors, migrate
from partita.errors import PartitaError, prefix_errors
from partita.nets.custom import CustomModule
from partita.runtime.files import write_atomically

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
MODEL_FILES = (CONFIG_FILE, WEIGHTS_FILE)

# What decoding and using a wrong value of the config can raise. msgspec's errors are `ValueError`s.
_INVALID_VALUE_ERRORS = (ArithmeticError, LookupError, TypeError, ValueError)
_RESTORE_ADVICE = f"Restore {CONFIG_FILE} and {WEIGHTS_FILE} as they were saved, or train again."


def save_denoiser(denoiser: Denoiser, directory: Path, overwrite: bool) -> None:
    if not overwrite and any((directory / name).exists() for name in MODEL_FILES):
        raise PartitaError(
            f"{directory} already contains a model. Pass overwrite=True to replace it."
        )
    with (
        write_atomically(directory / CONFIG_FILE, overwrite) as config_path,
        write_atomically(directory / WEIGHTS_FILE, overwrite) as weights_path,
    ):
        config_path.write_bytes(msgspec.json.encode(denoiser.config))
        weights_path.write_bytes(encode_tensors(denoiser.state_dict()))


def encode_tensors(tensors: Tensors) -> bytes:
    """Encode as safetensors, which rejects tied weights unless each is a copy."""
    return save({name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()})


def decode_model(config_json: bytes, tensors: Tensors) -> tuple[ModelConfig, Tensors]:
    """Decode a config of any released format, and migrate it together with its state dict.

    Raises:
        msgspec.MsgspecError: If `config_json` does not match its format.
    """
    try:
        config, tensors = migrate(msgspec.json.decode(config_json), tensors)
    except (KeyError, TypeError) as error:
        raise msgspec.ValidationError(f"missing or invalid field ({error})") from error
    return msgspec.convert(config, ModelConfig), tensors


def load_denoiser(
    directory: Path, device: torch.device, module: CustomModule | None = None
) -> Denoiser:
    for name in MODEL_FILES:
        if not (directory / name).is_file():
            raise PartitaError(f"{directory} is not a model: it has no {name}.")
    try:
        with prefix_errors(directory):
            config_json = (directory / CONFIG_FILE).read_bytes()
            config, tensors = decode_model(config_json, load_file(directory / WEIGHTS_FILE))
            _exercise_config(config)
            denoiser = Denoiser(config, device, module)
    except PartitaError:
        raise
    except (SafetensorError, *_INVALID_VALUE_ERRORS) as error:
        raise PartitaError(
            f"{directory} is corrupt, or not a partita model ({type(error).__name__}: {error}). "
            f"{_RESTORE_ADVICE}"
        ) from error
    try:
        denoiser.load_tensors(tensors)
    except RuntimeError as error:
        raise PartitaError(
            f"In {directory}, {CONFIG_FILE} does not match the tensors of {WEIGHTS_FILE}. "
            f"{_RESTORE_ADVICE}"
        ) from error
    return denoiser


def _exercise_config(config: ModelConfig) -> None:
    """Use the values that a type cannot validate, so that a wrong one fails before sampling."""
    config.to_settings()
    try:
        config.process.build_process(config.space, torch.device("cpu"))
        if not isinstance(config.codec, LatentCodec):  # its autoencoder is loaded on first use
            x, vocabulary = torch.zeros(1, *config.space.shape), config.space.vocabulary
            config.codec.decode(x if vocabulary is None else pad(x, (0, len(vocabulary.columns))))
    except RuntimeError as error:  # elsewhere, this type may mean that a device is out of memory
        raise ValueError(error) from error
