"""DeepSpeed's inference engine, for its tensor parallelism."""

import contextlib
import io

import deepspeed
import torch
from torch import nn

from truestep.engines.zero.startup import start_deepspeed


def split_across_ranks(model: nn.Module, size: int, dtype: torch.dtype) -> nn.Module:
    """Leaves each rank its share of every linear layer, on its device. The model is changed in place."""
    start_deepspeed()
    # The default grain of 64 would leave a rank of a narrow model with nothing.
    width = getattr(model.config, "hidden_size", 0)
    options = {"tp_size": size, "tp_grain_size": 64 if width >= 64 * size else 1}
    with contextlib.redirect_stdout(io.StringIO()):  # it prints its plan
        return deepspeed.init_inference(model, dtype=dtype, tensor_parallel=options).module
