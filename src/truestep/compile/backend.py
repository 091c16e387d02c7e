"""Which Dynamo backend a name means here."""

import os
import shutil
from collections.abc import Callable
from typing import Any

import torch

from truestep.errors import UsageError


def resolve_backend(asked: str, device: torch.device, notify: Callable[[str], None]) -> str | None:
    """The backend for `--compile`, or None for eager."""
    if asked == "off":
        return None
    backend = "inductor" if asked == "auto" else asked
    known = torch.compiler.list_backends(exclude_tags=()) if backend != "inductor" else [backend]
    if backend == "nvfuser" and backend not in known:
        notify("No nvfuser backend is registered. Using its successor, AOT Autograd with Inductor.")
        backend = "inductor"
    elif backend not in known:
        raise UsageError(f"--compile cannot be {asked!r}. Choose auto, off, or one of: {', '.join(known)}.")
    variable, default = ("CXX", "g++") if device.type == "cpu" else ("CC", "gcc")
    program = os.environ.get(variable, default)
    if backend == "inductor" and not shutil.which(program):
        kind = "C++" if device.type == "cpu" else "C"
        cause = f"Inductor needs a {kind} compiler, and {program!r} was not found"
        if asked != "auto":
            raise UsageError(f"{cause}. Install one (apt install g++), name it in {variable}, or use --compile off.")
        notify(f"Not compiling: {cause}.")
        return None
    return backend


def without_cuda_graphs(options: dict[str, Any]) -> dict[str, Any]:
    """`torch.compile`'s arguments, with each way to ask for CUDA graphs replaced by its plain twin."""
    twins = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs", "cudagraphs": "aot_eager"}
    plain = options | {name: twins[options[name]] for name in ("mode", "backend") if options.get(name) in twins}
    if (options.get("options") or {}).get("triton.cudagraphs"):
        plain["options"] = options["options"] | {"triton.cudagraphs": False}
    return plain
