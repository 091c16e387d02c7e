"""Readies a trial's optimizer and scheduler, so that they mean the same on every engine."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from truestep.engines.optim.elementwise import is_elementwise, is_parameterwise
from truestep.engines.optim.relay import OptimizerRelay
from truestep.engines.runtime import Runtime
from truestep.errors import TrialError, UsageError

OptimizerSource = Optimizer | Callable[[nn.Module], Optimizer]
_PER_GROUP = ("lrs", "_last_lr", "lambdas", "momentums")  # how torch's schedulers name such lists


def widen_trained_weights(name: str, model: nn.Module, runtime: Runtime) -> None:
    narrow = [p for p in model.parameters() if p.requires_grad and p.dtype in (torch.bfloat16, torch.float16)]
    if not narrow:
        return
    runtime.notify(f"The trained weights of {name!r} are kept in fp32, not in {narrow[0].dtype}.")
    for parameter in narrow:
        parameter.data = parameter.data.float()
    if runtime.dtype == torch.float32:  # with no autocast, the frozen weights have to match
        model.float()


def narrow_weights(model: nn.Module) -> None:
    """For a run without master weights. They become contiguous, as the relay writes to flat views of them."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and not hasattr(parameter, "quant_state"):  # which holds 4-bit codes
            parameter.data = parameter.data.to(torch.bfloat16).contiguous()
    for module in model.modules():
        if getattr(module, "running_mean", None) is not None:  # a norm's kernel takes one type for all
            module.to(torch.bfloat16)


def checked_optimizer(name: str, model: nn.Module, source: OptimizerSource) -> Optimizer:
    optimizer = source if isinstance(source, Optimizer) else source(model)
    if not isinstance(optimizer, Optimizer):
        raise TrialError(f"`wrap`'s optimizer factory returned {type(optimizer).__name__}, not a torch optimizer.")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError("LBFGS evaluates the loss many times in a step, which truestep does not do.")
    if _held_by(optimizer) - set(map(id, model.parameters())):
        raise TrialError(
            f"`wrap` got an optimizer with parameters that are not in the model {name!r}. "
            "Put all that it trains in one nn.Module, and wrap that."
        )
    return optimizer


def relay_for(optimizer: Optimizer, model: nn.Module, runtime: Runtime, *, is_sharded: bool) -> OptimizerRelay | None:
    """None where the optimizer can step the engine's own tensors."""
    name, layout = type(optimizer).__name__, runtime.layout
    if layout.master_weights and (not is_sharded or is_elementwise(optimizer)):
        return None
    if not is_parameterwise(optimizer):
        remedy = "Use --engine torch, or --zero_stage 0 in fp32." if is_sharded else ""
        remedy += "" if layout.master_weights else " Drop --master_weights false."
        raise UsageError(
            f"{name}'s update of one parameter depends on the others, so a part at a time it would take another step. "
            + remedy.strip()
        )
    if "nvme" in (layout.offload_optimizer_device, layout.offload_param_device):
        raise UsageError(f"{name} reads whole parameters, whose state cannot be on NVMe. Offload to the cpu instead.")
    return OptimizerRelay(optimizer, model, runtime.ranks, is_sharded=is_sharded)


def keep_trained_only(name: str, model: nn.Module, optimizer: Optimizer) -> list[bool]:
    """Makes the model and the optimizer agree on what trains. Returns which of the optimizer's groups are left."""
    held = _held_by(optimizer)
    # A parameter that the optimizer does not hold is frozen, so that it is in no engine's gradient norm.
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.requires_grad and id(parameter) in held)
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter.requires_grad]
    # DeepSpeed drops empty groups, and a checkpoint needs the same groups on every engine.
    kept = [bool(group["params"]) for group in optimizer.param_groups]
    optimizer.param_groups[:] = itertools.compress(optimizer.param_groups, kept)
    if not optimizer.param_groups:
        raise TrialError(f"`wrap` got an optimizer that trains nothing of {name!r}. Leave it out to freeze it.")
    return kept


def drop_groups(scheduler: Any, kept: list[bool]) -> None:
    """For a scheduler, or its state, that was built before the empty groups were dropped and has a value for each."""
    fields = scheduler if isinstance(scheduler, dict) else vars(scheduler)
    for name, values in fields.items():
        if name.endswith(_PER_GROUP) and isinstance(values, list) and len(values) == len(kept):
            values[:] = itertools.compress(values, kept)
    for part in fields.get("_schedulers", ()):
        drop_groups(part, kept)


def _held_by(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
