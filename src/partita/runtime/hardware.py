"""Device selection, and the precision, memory and speed that a device offers."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from partita.errors import PartitaError

# Below this many multiplications in a layer, casting to bfloat16 costs a CPU more than it saves.
_MIN_BFLOAT16_MULTIPLICATIONS = 2**24
# About ten float32 tensors of this size fit in one core's cache.
_CHUNK_SIZE_PER_THREAD = 2**15
# Host memory is shared with other programs.
_HOST_MEMORY_BUDGET = 2**32


def select_device(name: str | torch.device | None = None) -> torch.device:
    """Return the device called `name`; by default CUDA or MPS if available, else the CPU."""
    default = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if name is None:
        return default
    available = sorted({"cpu", default.type})
    if not re.fullmatch(rf"({'|'.join(available)})(:\d+)?", str(name)):
        raise PartitaError(f"`device` must be one of {available} on this machine; got '{name}'.")
    device = torch.device(name)
    if device.type != "cpu" and device.index and device.index >= torch.accelerator.device_count():
        count = torch.accelerator.device_count()
        raise PartitaError(f"The index of `device` must be below {count}; got '{name}'.")
    return device


def has_bfloat16(device: torch.device) -> bool:
    """Whether `device` multiplies bfloat16 in hardware. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        return bool(features.get("amx_bf16") or features.get("avx512_bf16"))
    return False


def is_bfloat16_faster(device: torch.device, multiplication_count: int) -> bool:
    """Whether bfloat16 speeds up a network with `multiplication_count` in each layer."""
    return has_bfloat16(device) and multiplication_count >= _MIN_BFLOAT16_MULTIPLICATIONS


def get_memory_budget(device: torch.device) -> int:
    """Return the number of bytes that one large job may allocate on `device`."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 2
    return _HOST_MEMORY_BUDGET


@cache
def has_compiler(device: torch.device) -> bool:
    """Whether `torch.compile` works on `device`. It needs Triton or a C++ compiler."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except RuntimeError:
        return False
    return True


@contextmanager
def enable_tensor_cores(device: torch.device) -> Iterator[None]:
    """On CUDA, temporarily allow TF32 in float32 products and let cuDNN autotune its kernels."""
    if device.type != "cuda":
        yield
        return
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    previous = matmul.fp32_precision, cudnn.benchmark
    matmul.fp32_precision = "tf32"
    cudnn.benchmark = True
    try:
        yield
    finally:
        matmul.fp32_precision, cudnn.benchmark = previous


def estimate_flops(device: torch.device) -> float:
    """Estimate the sustained training speed to an order of magnitude.

    It depends on the hardware's features and not on a timing, so a seed always gives one model.
    """
    if device.type == "cpu":
        return torch.get_num_threads() * (2e11 if has_bfloat16(device) else 4e10)
    return 3e13 if device.type == "cuda" else 2e12


def get_constant(values: tuple[object, ...], device: torch.device) -> Tensor:
    """Return `values` as float32 on `device`, cached because each upload synchronises a GPU."""
    if torch.compiler.is_compiling():  # the compiled graph stores its own copy
        return torch.tensor(values, dtype=torch.float32, device=device)
    return _create_constant(values, device)


# Unbounded, because a captured CUDA graph keeps the tensor's address and not the tensor.
@cache
def _create_constant(values: tuple[object, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device=device)


def apply_in_chunks(formula: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Apply a long elementwise `formula` to chunks that fit in a CPU's cache."""
    first = tensors[0]
    if not first.is_cpu or torch.compiler.is_compiling():
        return formula(*tensors)
    chunk_size = _CHUNK_SIZE_PER_THREAD * torch.get_num_threads()
    chunks = zip(*(tensor.reshape(-1).split(chunk_size) for tensor in tensors), strict=True)
    return torch.cat([formula(*chunk) for chunk in chunks]).reshape(first.shape)
