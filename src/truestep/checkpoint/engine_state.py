"""Moves one engine's state out to a checkpoint, and in from one that any layout wrote."""

import dataclasses
from collections.abc import Container, Iterator
from typing import Any, Protocol

import torch
from torch import nn

from truestep.checkpoint.codec import decode, encode
from truestep.checkpoint.reader import StoredEngine
from truestep.engines import state
from truestep.engines.state import WEIGHT, Piece, Shard, Stored
from truestep.errors import UsageError

# These choose a kernel for the hardware, and are no part of what is learned.
LOCAL_OPTIONS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")


class Saveable(Protocol):
    name: str
    model: nn.Module
    parameters: dict[str, nn.Parameter]  # the ones that this rank has a share of
    optimizer: torch.optim.Optimizer | None
    scheduler: Any
    loss_scaler: Any
    shards_stay_valid: bool
    replica: tuple[int, int]  # this rank's place among those that have the same parameters, and their number

    def shards(self, *, writing: bool = False) -> Iterator[Shard]: ...


def is_adapter(model: nn.Module) -> bool:
    """An adapter's frozen base model is loaded from its own source again, so checkpoints leave it out."""
    is_wrapped = hasattr(model, "get_base_model")  # by peft. transformers' `add_adapter` works in place
    return hasattr(model, "peft_config") and (is_wrapped or getattr(model, "_hf_peft_config_loaded", False))


def base_of(model: Any) -> Any:
    """The model inside peft's wrapper, if it has one. Its adapters work in place."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def stored_shards(engine: Saveable, *, writing: bool = False) -> Iterator[Shard]:
    """The engine's. Where a relay steps the optimizer, the state is in shards of its own."""
    relay = getattr(engine, "relay", None)
    for shard in engine.shards(writing=writing):
        yield shard if relay is None else dataclasses.replace(shard, state=None)
    yield from () if relay is None else relay.shards()


def describe(engine: Saveable) -> dict[str, Any]:
    """An engine's entry in state.json. `collect` adds the optimizer's state to each tensor."""
    assert engine.optimizer is not None
    groups = [{k: v for k, v in group.items() if k not in LOCAL_OPTIONS} for group in engine.optimizer.param_groups]
    scheduler = engine.scheduler and engine.scheduler.state_dict()
    return {
        "tensors": _describe_tensors(engine),
        "aliases": state.aliases(engine.model),
        "adapter": is_adapter(engine.model),
        "optimizer": type(engine.optimizer).__name__,
        "groups": encode(groups, "the optimizer"),
        "scheduler": engine.scheduler and type(engine.scheduler).__name__,
        "scheduler_state": encode(scheduler, "the scheduler"),
        "loss_scaler": engine.loss_scaler and engine.loss_scaler.state(),
    }


def collect(engine: Saveable, description: dict[str, Any]) -> Iterator[list[Piece]]:
    """This rank's pieces, a shard at a time. They are views of the live tensors."""
    tensors = description["tensors"]
    for shard in stored_shards(engine):
        if all(span.name in tensors for span in shard.spans):
            optimizer_state = encode(state.describe_state(shard), "the optimizer")
            for span in shard.spans if shard.state is not None else ():
                tensors[span.name]["optimizer_state"] = optimizer_state
            yield list(state.pieces_to_save(shard, *engine.replica))
    if engine.replica[0] == 0:  # copied, because the next forward pass may change a buffer
        buffers = state.buffers(engine.model).items()
        yield [Piece(name, WEIGHT, 0, buffer.flatten().clone()) for name, buffer in buffers if name in tensors]


def merge(descriptions: list[dict[str, Any]]) -> dict[str, Any]:
    """One description from all ranks'. Pipeline stages have different tensors, and a rank may hold none of one."""
    merged: dict[str, Any] = descriptions[0] | {"tensors": {}, "aliases": {}}
    for description in descriptions:
        merged["aliases"].update(description["aliases"])
        for name, entry in description["tensors"].items():
            merged["tensors"].setdefault(name, {}).update(entry)
    return merged


def check_fit(
    engine: Saveable, stored: StoredEngine, *, whole_model: bool = True, error: type[UsageError] = UsageError
) -> None:
    """Refuses a checkpoint of another model or optimizer. A pipeline stage is not the `whole_model`."""
    own, theirs = _describe_tensors(engine), stored.tensors
    problems = [f"it has no {name}" for name in own if name not in theirs]
    problems += [f"the model has no {name}" for name in theirs if name not in own and whole_model]
    problems += [
        f"{name} has {key}={theirs[name][key]} there, and {entry[key]} here"
        for name, entry in own.items()
        for key in ("shape", "trained")
        if name in theirs and theirs[name][key] != entry[key]
    ]
    assert engine.optimizer is not None
    kinds = {
        "optimizer": (stored.entry["optimizer"], type(engine.optimizer).__name__),
        "scheduler": (stored.entry["scheduler"], engine.scheduler and type(engine.scheduler).__name__),
        "number of parameter groups": (len(stored.entry["groups"]), len(engine.optimizer.param_groups)),
    }
    problems += [f"its {what} is {old}, and here it is {new}" for what, (old, new) in kinds.items() if old != new]
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise error(
            f"The checkpoint does not fit {engine.name!r}: {'; '.join(problems[:3])}{more}. "
            "Build it as the stored run did, or start afresh in another folder."
        )


def load_tensors(engine: Saveable, stored: Stored, names: Container[str]) -> None:
    """The weights, optimizer state and buffers that are among the stored `names`."""
    for shard in stored_shards(engine, writing=True):
        if all(span.name in names for span in shard.spans):
            state.load_shard(shard, stored)
    for name, buffer in state.buffers(engine.model).items():
        if name in names:
            state.load_shard(state.whole(name, buffer), stored)


def restore(engine: Saveable, stored: StoredEngine) -> None:
    load_tensors(engine, stored, stored.tensors)
    assert engine.optimizer is not None
    groups = engine.optimizer.param_groups
    for group, options in zip(groups, decode(stored.entry["groups"]), strict=True):
        group.update(options)
    if (scheduler := engine.scheduler) is not None:
        scheduler.load_state_dict(decode(stored.entry["scheduler_state"]))
        if isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):  # its function changes when a run is lengthened
            for group, base, factor in zip(groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True):
                group["lr"] = base * factor(scheduler.last_epoch)
    if engine.loss_scaler and stored.entry["loss_scaler"]:
        engine.loss_scaler.restore(stored.entry["loss_scaler"])


def _describe_tensors(engine: Saveable) -> dict[str, dict[str, Any]]:
    tensors: dict[str, torch.Tensor] = {**engine.parameters, **state.buffers(engine.model)}
    held = {id(parameter) for parameter in getattr(engine, "trained", ())}  # some of which may be frozen for now
    trained = {name: tensor.requires_grad or id(tensor) in held for name, tensor in tensors.items()}
    return {
        name: {"shape": list(state.full_shape(tensor)), "trained": trained[name]}
        for name, tensor in tensors.items()
        if trained[name] or not is_adapter(engine.model)
    }
