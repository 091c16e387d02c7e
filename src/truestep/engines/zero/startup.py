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
from typing_extensions import override

from truestep.config.layout import Layout
from truestep.engines.hardware import is_out_of_memory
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
    internals.forget_shard_groups()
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
    except Exception as error:  # if the shards were not the cause, building it whole raises it again
        if is_out_of_memory(error):
            raise
        return None
    return None if uses.seen else model


def gathered(parameters: Iterable[nn.Parameter]) -> AbstractContextManager[Any]:
    """Makes ZeRO-3 parameters whole for a moment. What the chief writes to them is kept."""
    return deepspeed.zero.GatheredParameters(list(parameters), modifier_rank=0)


class _ShardedUses(TorchFunctionMode):
    """A finished module's weights are empty tensors: what is written to them is lost, and what is read is wrong."""

    HARMLESS = frozenset(["requires_grad_", "numel", "is_floating_point", "to", "float", "detach"])
    # Libraries know what these are worth on a shard, and a user's code does not.
    MISLEADING = frozenset(["size", "dim", "ndimension", "shape __get__", "ndim __get__", "data __set__"])
    seen = False

    @override
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        empty = [each for each in tensors if each.shape == (0,)]
        is_attribute = name in ("__get__", "__set__") and len(empty) == len(tensors)
        use = f"{getattr(function.__self__, '__name__', '')} {name}" if is_attribute else name
        if empty and use in self.MISLEADING:
            self.seen |= (
                not _callers()[0][0].startswith(("deepspeed", "transformers.", "peft.", "accelerate."))
                and _LOADER not in _callers()
            )
        elif empty and not is_attribute and name not in self.HARMLESS:
            callers = _callers()  # DeepSpeed and transformers' loader gather what they write
            self.seen |= not callers[0][0].startswith("deepspeed") and _LOADER not in callers
            if name.endswith("_") and not name.endswith("__") and tensors[0] is empty[0]:
                return empty[0]
        return function(*args, **kwargs)


_LOADER = ("transformers.modeling_utils", "from_pretrained")


def _callers() -> list[tuple[str, str]]:
    """Modules and functions from the innermost on, without torch's."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    callers = [(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in frames]
    return [caller for caller in callers if not caller[0].startswith(("torch", __name__))]
