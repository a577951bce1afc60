"""The behaviour that all commands share: no repeated options, `~`, and out-of-memory messages."""

import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from typer.core import TyperCommand, TyperOption

from partita.errors import PartitaError

# Only CUDA's caching allocator raises `torch.OutOfMemoryError`. The CPU allocator, MPS and the CUDA
# runtime raise a `RuntimeError` with one of these messages.
_HOST_FAILURE = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory")
_DEVICE_FAILURE = re.compile(
    r"MPS backend out of memory|Invalid buffer size: |CUDA error: out of memory|_ALLOC_FAILED"
)

_BATCH_REMEDIES = {
    "train": "--set micro_batch=N, with N below the batch size",
    "adopt": "--set batch_size=N, with a small N",
    "distill": "--set batch_size=N, with a small N",
}
_DATA_REMEDIES = {
    "train": "--set size=N to shrink a directory of images",
    "inspect": "--set size=N to shrink a directory of images",
    "evaluate": "a smaller -n for a model, or --set size=N to shrink a directory of images",
    "sample": "a smaller -n",
    "power": "smaller --sample-sizes",
    "chains": "a smaller --steps",
}


class Command(TyperCommand):
    """The class of every subcommand. `ctx` is `Any`, as Typer does not export its type."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Reject a repeated option, of which Typer would keep only the last value."""
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(occurrences).items():
            is_single_valued = isinstance(parameter, TyperOption) and not (
                parameter.multiple or parameter.is_flag
            )
            if is_single_valued and count > 1:
                raise PartitaError(f"{parameter.opts[0]} takes one value; got it {count} times.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        from partita.runtime.files import expand_path

        # A shell expands neither `--out=~/x` nor a quoted path.
        for name, value in ctx.params.items():
            if isinstance(value, Path):
                ctx.params[name] = expand_path(value)
        try:
            return super().invoke(ctx)
        except (MemoryError, RuntimeError) as error:
            message = _describe_memory_error(error, ctx.info_name)
            if message is None:
                raise
            raise PartitaError(message) from error


def _describe_memory_error(error: Exception, command: str) -> str | None:
    """Return the cause and the remedies for `command`, or `None` if memory is not the cause."""
    torch = sys.modules.get("torch")  # if it was never imported, it did not raise
    is_torch_error = torch is not None and isinstance(error, torch.OutOfMemoryError)
    batch_remedy = _BATCH_REMEDIES.get(command)
    data_remedy = _DATA_REMEDIES.get(command)
    if isinstance(error, MemoryError):  # from NumPy or pandas, which hold the data
        location, remedies = "host", [data_remedy]
    elif _HOST_FAILURE.search(str(error)):
        location, remedies = "host", [batch_remedy, data_remedy]
    elif is_torch_error or _DEVICE_FAILURE.search(str(error)):
        location, remedies = "device", [batch_remedy, "--device cpu"]
    else:
        return None
    advice = "; or ".join(filter(None, remedies)) or "fewer or smaller samples"
    return f"Out of {location} memory. Use {advice}."
