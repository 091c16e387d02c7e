"""The launcher's own use of torch, which it imports only once the settings are known to be valid."""

import importlib
import os


def import_torch_quietly() -> None:
    """torch's store logs a native stack for each lost connection, which the launcher explains in one line."""
    is_set = "TORCH_CPP_LOG_LEVEL" in os.environ
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")  # read once, on import
    importlib.import_module("torch")
    if not is_set:
        del os.environ["TORCH_CPP_LOG_LEVEL"]  # the ranks' logs stay as they were


def count_gpus() -> int:
    import_torch_quietly()
    import torch

    return torch.cuda.device_count()
