"""All the state that a run needs to resume, as the bytes of one safetensors file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.optim import Optimizer

from partita.denoiser.config import ModelConfig
from partita.denoiser.denoiser import Denoiser
from partita.denoiser.migrations import Tensors
from partita.denoiser.storage import decode_model, encode_tensors
from partita.errors import PartitaError
from partita.nets.custom import CustomModule
from partita.training.state import StageState

# What a stage needs besides the model, by the prefix of its tensors' names.
type Components = Mapping[str, nn.Module | Optimizer]

_MODEL_PREFIX = "model"


@dataclass(frozen=True)
class Checkpoint:
    """The state of a run between two updates.

    Attributes:
        stage: The progress of the current stage, or `None` before the first.
        clusters: Each sample's cluster index, (N,).
        model_tensors: The denoiser's state dict.
        stage_tensors: The state of the stage's components, named `PREFIX.NAME`.
    """

    config: ModelConfig
    stage: StageState | None
    clusters: Tensor
    model_tensors: Tensors
    stage_tensors: Tensors

    @classmethod
    def capture(
        cls, denoiser: Denoiser, stage: StageState | None, clusters: Tensor, components: Components
    ) -> Self:
        """The result refers to the live tensors, so it is valid until the next update."""
        stage_tensors: Tensors = {}
        for prefix, component in components.items():
            state = component.state_dict()
            if isinstance(component, Optimizer):
                slots = state["state"].items()
                state = {f"{index}.{key}": v for index, slot in slots for key, v in slot.items()}
            stage_tensors |= _add_prefix(prefix, state)
        return cls(denoiser.config, stage, clusters, denoiser.state_dict(), stage_tensors)

    @classmethod
    def decode(cls, content: bytes) -> Self:
        try:
            tensors = safetensors.torch.load(content)
            config_json, stage_json = (tensors.pop(k).numpy().tobytes() for k in ("spec", "stage"))
            config, model_tensors = decode_model(config_json, _pop_prefixed(_MODEL_PREFIX, tensors))
            stage = msgspec.json.decode(stage_json, type=StageState | None)
            return cls(config, stage, tensors.pop("clusters"), model_tensors, tensors)
        except (SafetensorError, msgspec.MsgspecError, KeyError) as error:
            raise PartitaError(
                f"The checkpoint is corrupt ({error}). Start again, with a new --out."
            ) from None

    def encode(self) -> bytes:
        tensors = _add_prefix(_MODEL_PREFIX, self.model_tensors) | self.stage_tensors
        tensors["clusters"] = self.clusters
        for key, record in (("spec", self.config), ("stage", self.stage)):
            content = bytearray(msgspec.json.encode(record))
            tensors[key] = torch.frombuffer(content, dtype=torch.uint8)
        return encode_tensors(tensors)

    def is_finite(self) -> bool:
        tensors = (*self.model_tensors.values(), *self.stage_tensors.values())
        return all(tensor.isfinite().all() for tensor in tensors)

    def create_denoiser(self, device: torch.device, module: CustomModule | None = None) -> Denoiser:
        denoiser = Denoiser(self.config, device, module)
        denoiser.load_tensors(self.model_tensors)
        return denoiser


def restore_components(components: Components, tensors: Tensors) -> None:
    """Move `tensors` into the `components` that they were captured from."""
    for prefix, component in components.items():
        state = _pop_prefixed(prefix, tensors)
        if isinstance(component, Optimizer):
            _restore_optimizer(component, state)
        elif state:
            component.load_state_dict(state)


def _add_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _pop_prefixed(prefix: str, tensors: Tensors) -> Tensors:
    names = [name for name in tensors if name.startswith(f"{prefix}.")]
    return {name.removeprefix(f"{prefix}."): tensors.pop(name) for name in names}


def _restore_optimizer(optimizer: Optimizer, state: Tensors) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    slots: dict[int, dict[str, Any]] = {}
    for name, tensor in state.items():
        index, key = name.split(".")
        parameter = parameters[int(index)]
        # A fused optimiser iterates over a parameter and its moments with the same strides.
        if tensor.shape == parameter.shape:
            tensor = torch.empty_like(parameter).copy_(tensor)
        slots.setdefault(int(index), {})[key] = tensor
    optimizer.load_state_dict(optimizer.state_dict() | {"state": slots})
