"""Readies DeepSpeed for a process group that already runs, and builds models straight into ZeRO-3 shards."""

import importlib
import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import deepspeed
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from truestep.config.layout import Layout
from truestep.engines.zero import internals
from truestep.engines.zero.config import deepspeed_config
from truestep.launch.environment import put_scripts_on_path


def prepare_deepspeed() -> None:
    put_scripts_on_path()
    internals.skip_shared_memory_op()
    # DeepSpeed calls these by their old names, which is nothing that a user can mend.
    old_names = r"`torch\.distributed\.(all_gather_into|reduce_scatter)_tensor` is deprecated"
    warnings.filterwarnings("ignore", old_names, FutureWarning)


def start_deepspeed() -> None:
    prepare_deepspeed()
    os.environ.setdefault("LOCAL_RANK", "0")
    deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)


def construction_config(layout: Layout) -> dict[str, Any]:
    """The config for `zero.Init`. Models are built in fp32, so that master weights start unrounded."""
    config = deepspeed_config(layout)
    if layout.offload_param_device != "nvme":  # files on NVMe keep the dtype they were made in
        config["bf16"]["enabled"] = config["fp16"]["enabled"] = False
    return config


def build_sharded(factory: Callable[[], nn.Module], layout: Layout) -> nn.Module | None:
    """`factory()`, each module partitioned as soon as it is made. None if that lost some of its initial values."""
    # A factory may import it, and its first import fails while zero.Init stands in for Tensor.__new__.
    importlib.import_module("torch._dynamo")
    with (
        internals.building_on_the_cpu(construction_config(layout)),
        internals.keeping_class_decorators(),
        _LostWrites() as writes,
    ):
        model = factory()
    is_pretrained = bool(getattr(model, "name_or_path", None))  # its loader gathers what it writes
    return None if writes.seen and not is_pretrained else model


def gathered(parameters: Iterable[nn.Parameter]) -> AbstractContextManager[Any]:
    """Makes ZeRO-3 parameters whole for a moment. What the chief writes to them is kept."""
    return deepspeed.zero.GatheredParameters(list(parameters), modifier_rank=0)


class _LostWrites(TorchFunctionMode):
    """A parent that initialises its child's weights finds them partitioned, and writes to an empty tensor."""

    FILLS = frozenset(
        ["uniform_", "normal_", "constant_", "kaiming_uniform_", "zero_", "fill_", "copy_", "mul_", "div_", "add_"]
    )
    seen = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if getattr(function, "__name__", "") in self.FILLS and isinstance(target, torch.Tensor) and not target.numel():
            self.seen = True
            return target
        return function(*args, **kwargs)
