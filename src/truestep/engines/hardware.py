"""What this machine can do well: the precision to compute in, and where tensors go."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

from truestep.config.layout import Layout
from truestep.engines.device_traits import traits_of
from truestep.engines.internals import cpu_has
from truestep.errors import UsageError

DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def resolve_precision(layout: Layout, device: torch.device, notify: Callable[[str], None]) -> str:
    """Chooses the precision that this device computes in, as one of the keys of DTYPES."""
    asked = layout.mixed_precision
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        if asked == "bf16" and not has_bf16:
            raise UsageError("This GPU has no bf16. Use --mixed_precision fp16 or no.")
        return asked if asked != "auto" else "bf16" if has_bf16 else "no"
    if layout.tf32:
        notify("--tf32 is ignored: it is a setting of CUDA's, and this run is on the CPU.")
    if asked == "bf16" and not cpu_has("bf16"):
        notify("Warning: this CPU has no bf16 instructions, so bf16 saves memory and is slower than fp32.")
    if asked == "fp16" and not cpu_has("fp16"):
        notify("Warning: this CPU has no fp16 instructions, so the run is in fp32.")
        return "no"
    return "no" if asked == "auto" else asked


def is_out_of_memory(error: BaseException) -> bool:
    on_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


def to_device(value: Any, device: torch.device) -> Any:
    """Moves tensors, and objects with a `to` method, at any depth of mappings, lists and tuples."""
    if not traits_of(device.type).copies_batches:
        return value
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=True)
    if hasattr(value, "to"):
        return value.to(device)
    if isinstance(value, Mapping):
        moved = copy.copy(value) if isinstance(value, MutableMapping) else {}
        moved.update({key: to_device(item, device) for key, item in value.items()})
        return moved
    if isinstance(value, list | tuple):
        items = [to_device(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
