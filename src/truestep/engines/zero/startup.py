"""Readies DeepSpeed for a process group that already runs, and builds models straight into ZeRO-3 shards."""

import importlib
import inspect
import os
import traceback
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
    """`factory()`, each module partitioned as soon as it is made. None if it needs a weight after that."""
    # A factory may import it, and its first import fails while zero.Init stands in for Tensor.__new__.
    importlib.import_module("torch._dynamo")
    uses = _ShardedUses()
    try:
        with internals.building_on_the_cpu(construction_config(layout)), internals.keeping_class_decorators(), uses:
            model = factory()
    except Exception:
        if not uses.seen:
            raise
    return None if uses.seen else model


def gathered(parameters: Iterable[nn.Parameter]) -> AbstractContextManager[Any]:
    """Makes ZeRO-3 parameters whole for a moment. What the chief writes to them is kept."""
    return deepspeed.zero.GatheredParameters(list(parameters), modifier_rank=0)


class _ShardedUses(TorchFunctionMode):
    """A finished module's weights are empty tensors: what is written to them is lost, and what is read is wrong."""

    HARMLESS = frozenset(["requires_grad_", "numel", "is_floating_point", "to", "float", "detach", "size", "dim"])
    seen = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        empty = [each for each in tensors if each.shape == (0,)]
        # Of `w.data = value`, only a value of some size is a write.
        is_harmless = name in self.HARMLESS or name == "__get__" or (name == "__set__" and len(empty) == len(tensors))
        if not empty or is_harmless:
            return function(*args, **kwargs)
        self.seen |= not _called_by_a_library_that_gathers()
        is_fill = name.endswith("_") and not name.endswith("__") and tensors[0] is empty[0]
        return empty[0] if is_fill else function(*args, **kwargs)


def _called_by_a_library_that_gathers() -> bool:
    """DeepSpeed itself, or transformers' loader."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    callers = [(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in frames]
    innermost = next(module for module, _ in callers if not module.startswith(("torch", __name__)))
    return innermost.startswith("deepspeed") or ("transformers.modeling_utils", "from_pretrained") in callers
