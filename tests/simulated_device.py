"""A CUDA or MPS device simulated on the CPU: the arithmetic is the CPU's, the rules the device's.

A storage carries a flag while it is on the device. Whatever the real device would reject raises
`DeviceError` at the offending call.
"""

import re
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import resources
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from partita.runtime import hardware, rng

CPU = torch.device("cpu")
# These accept host indices into a device tensor.
INDEXING_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The host waits for the results of these, which is an error during a CUDA graph capture.
SYNCHRONIZING_OPERATORS = {"_local_scalar_dense", "nonzero", "equal", "bincount", "_unique2"}
# These build a tensor from host data, without passing it through the dispatcher.
CONSTRUCTORS = {"tensor", "as_tensor", "new_tensor"}


class DeviceError(AssertionError):
    pass


class DeviceGenerator(torch.Generator):
    pass


def list_tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def is_on_device(tensor):
    return hasattr(tensor.untyped_storage(), "is_simulated")


@cache
def list_operators_without_mps():
    """From the installed PyTorch's own table of kernels."""
    path = resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    blocks = re.sub("#.*", "", path.read_text()).split("\n- func: ")[1:]
    declarations = {block.split("(")[0]: block for block in blocks}
    missing = set()
    for name, block in declarations.items():
        delegate = re.search(r"structured_delegate: (\S+)", block)
        kernels = block + (declarations[delegate[1]] if delegate else "")
        if "dispatch:" in kernels and not re.search(r"\b(MPS|Composite\w+)\b", kernels):
            missing.add(name)
    # The simulation itself makes attention select its CPU kernel.
    return {name for name in missing if "for_cpu" not in name}


class SimulatedDevice(TorchFunctionMode):
    """Translates `device=` arguments and transfers, and reports the device of flagged tensors."""

    def __init__(self, device_type):
        super().__init__()
        self.device = torch.device(device_type, 0)
        self.operator_count = 0
        self.is_capturing = False
        # Where the current call puts its result: "device", "host", or None to follow its inputs.
        self.destination = None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__":
            return self.get_attribute(function, args[0])
        if name in ("to", "cpu"):
            return self.transfer(*args, *[CPU] * (name == "cpu"), **kwargs)
        if name == "_parse_to":
            return function(*args, **kwargs)
        uses_device = any(map(is_on_device, list_tensors(args, kwargs)))
        if uses_device and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise DeviceError("a device tensor cannot be converted to NumPy")
        if kwargs.get("device") is not None:
            uses_device = torch.device(kwargs["device"]).type == self.device.type
            kwargs["device"] = CPU
        for value in (*args, *kwargs.values()):
            is_generator = isinstance(value, torch.Generator)
            if is_generator and (type(value) is DeviceGenerator) != uses_device:
                raise DeviceError(f"{name} got a generator of another device")
        if uses_device and name in CONSTRUCTORS:
            return self.transfer(function(*args, **kwargs).clone(), self.device)
        with patch_attribute(self, "destination", "device" if uses_device else None):
            result = function(*args, **kwargs)
        if uses_device and name == "__deepcopy__":
            self.mark(result)
        return result

    def get_attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", None)
        if name in ("device", "is_cpu") and is_on_device(tensor):
            return self.device if name == "device" else False
        return getter(tensor)

    def transfer(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = self.device if is_on_device(args[0]) else CPU, args[0].dtype
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        from_device = is_on_device(tensor)
        to_device = from_device if device is None else device.type == self.device.type
        if from_device != to_device:
            self.require_no_capture("a transfer")
            if non_blocking and self.device.type == "mps":
                raise DeviceError("MPS may run a non-blocking transfer after its source is freed")
        with patch_attribute(self, "destination", "upload" if to_device else "host"):
            return tensor.to(
                dtype=dtype or tensor.dtype,
                copy=copy or from_device != to_device,
                memory_format=memory_format or torch.preserve_format,
            )

    def mark(self, result):
        for tensor in list_tensors(result):
            if self.device.type == "mps" and tensor.dtype == torch.float64:
                raise DeviceError("MPS has no float64")
            tensor.untyped_storage().is_simulated = True

    def require_no_capture(self, action):
        if self.is_capturing:
            raise DeviceError(f"{action} makes the host wait during a CUDA graph capture")

    def capture_graph(self, module, arguments, **_):
        """Like the real capture, this warms up first. It leaves the module uncaptured."""
        for is_capturing in (False, True):
            with patch_attribute(self, "is_capturing", is_capturing):
                parameters = list(module.parameters())
                torch.autograd.grad(module(*arguments), parameters, allow_unused=True)
        return module


class OperatorRules(TorchDispatchMode):
    """Checks each operator, those of the backward pass too, and flags its results."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            result = operator(*args, **kwargs or {})
            if self.runs_on_device(operator.name().removeprefix("aten::"), args, kwargs):
                self.device.operator_count += 1
                self.device.mark(result)
            return result

    def runs_on_device(self, overload, args, kwargs):
        name, device = overload.split(".")[0], self.device
        if device.destination == "host" or name in ("copy_", "set_", "lift_fresh"):
            return False
        if device.destination == "upload":
            return True
        if name in INDEXING_OPERATORS and is_on_device(args[0]):
            args = args[0], args[2:]
        tensors = list_tensors(args, kwargs)
        if not (any(map(is_on_device, tensors)) if tensors else device.destination):
            return False
        if any(tensor.ndim and not is_on_device(tensor) for tensor in tensors):
            raise DeviceError(f"{name} got both host and device tensors")
        if device.device.type == "mps" and overload in list_operators_without_mps():
            raise DeviceError(f"{overload} has no MPS kernel")
        if name in SYNCHRONIZING_OPERATORS:
            device.require_no_capture(name)
        return True


@contextmanager
def patch_attribute(owner, name, value):
    """`patch.object`, without its cost on every tensor operation."""
    previous = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous)


@contextmanager
def simulate_device(device_type, memory_bytes=2**34):
    """Make `device_type` the machine's accelerator."""
    device, autocast, fork_rng = SimulatedDevice(device_type), torch.autocast, torch.random.fork_rng
    device_module = SimpleNamespace(
        get_rng_state=lambda device: torch.get_rng_state(),
        set_rng_state=lambda state, device: torch.set_rng_state(state),
    )
    properties = SimpleNamespace(total_memory=memory_bytes)

    def create_generator(device="cpu"):
        return torch.Generator() if torch.device(device) == CPU else DeviceGenerator()

    replacements = [
        (torch.accelerator, "current_accelerator", lambda **_: torch.device(device_type)),
        (torch.cuda, "is_bf16_supported", lambda **_: True),
        (torch.cuda, "get_device_properties", lambda _: properties),
        (torch.cuda, "make_graphed_callables", device.capture_graph),
        (torch.random, "fork_rng", lambda *_, **__: fork_rng([], device_type="cpu")),
        (torch, "get_device_module", lambda _: device_module),
        (torch, "autocast", lambda _, *args, **kwargs: autocast("cpu", *args, **kwargs)),
        (torch.optim.Optimizer, "_accelerator_graph_capture_health_check", lambda _: None),
        (rng, "Generator", create_generator),
    ]
    with ExitStack() as stack:
        for owner, name, value in replacements:
            stack.enter_context(patch.object(owner, name, value))
        stack.callback(hardware._create_constant.cache_clear)
        stack.enter_context(OperatorRules(device))
        yield stack.enter_context(device)
