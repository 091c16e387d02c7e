"""The launcher's own use of torch, which it imports only once the settings are known to be valid."""

import importlib
import os

from truestep.patching import exported


def import_torch_quietly() -> None:
    """torch's store logs a native stack for each lost connection, which the launcher explains in one line."""
    # torch reads the level once, on import. The ranks do not inherit it, so their logs stay as they were.
    with exported({"TORCH_CPP_LOG_LEVEL": os.environ.get("TORCH_CPP_LOG_LEVEL", "FATAL")}):
        importlib.import_module("torch")


def count_gpus() -> int:
    import_torch_quietly()
    import torch

    return torch.cuda.device_count()
