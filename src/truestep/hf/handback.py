"""The way back to transformers' Trainer: a checkpoint that it continues rightly, and a stop for those it cannot."""

import math
from pathlib import Path
from typing import Any

import torch
from typing_extensions import override

from truestep.checkpoint.codec import decode
from truestep.checkpoint.reader import Checkpoint, StoredEngine
from truestep.engines.state import Piece
from truestep.errors import UsageError
from truestep.hf.steps import TRAINER_STATE

_OPTIMIZER, _SCHEDULER = "optimizer.pt", "scheduler.pt"


class _Notice:
    """Fails to load, with this text in the error. torch's safe loader allows few calls, and a device's is one."""

    @override
    def __reduce__(self) -> Any:
        return torch.device, (
            "This checkpoint is truestep's. For transformers' Trainer, convert it: "
            "truestep export CHECKPOINT --format trainer --output_dir FOLDER",
        )


def keep_trainer_out(checkpoint: Path) -> None:
    """Without these files transformers would resume from the weights alone, and say nothing."""
    for name in (_OPTIMIZER, _SCHEDULER):
        torch.save(_Notice(), checkpoint / name)


def write_trainer_state(checkpoint: Checkpoint, folder: Path) -> None:
    """Adds the optimizer, the schedule and the history to a model's folder, as one process or DDP would save them."""
    if (kept := checkpoint.state["callbacks"].get("TrainerStateKeeper")) is None:
        raise UsageError(
            f"No Trainer script wrote {checkpoint.path}, so none would take the same examples after it. "
            "Export its model, and start a new run from that."
        )
    kept, stored = decode(kept), checkpoint.engine("model")
    if "groups" not in kept:
        raise UsageError(f"{checkpoint.path} does not list its parameter groups. Resume it, and export its next one.")
    is_held = list(map(bool, kept["groups"]))
    names = [name for group in kept["groups"] for name in group]
    numbers = {name: number for number, name in enumerate(names)}
    options = _with_empty_groups(decode(stored.entry["groups"]), is_held)
    groups = [
        own | {"params": list(map(numbers.get, group))} for own, group in zip(options, kept["groups"], strict=True)
    ]
    moments = {numbers[name]: own for name in names if name in stored.tensors and (own := _moments(stored, name))}
    torch.save({"state": moments, "param_groups": groups}, folder / _OPTIMIZER)
    schedule = {
        name: _with_empty_groups(value, is_held) if isinstance(value, list) and len(value) == sum(is_held) else value
        for name, value in decode(stored.entry["scheduler_state"]).items()
    }
    torch.save(schedule, folder / _SCHEDULER)
    (folder / TRAINER_STATE).write_text(kept["state"], encoding="utf-8")


def _with_empty_groups(values: list[Any], is_held: list[bool]) -> list[Any]:
    """Engines drop the groups that hold no parameter, so any other group's value will do for one."""
    own = iter(values)
    return [next(own) if held else values[0] for held in is_held]


def _moments(stored: StoredEngine, name: str) -> dict[str, Any]:
    moments: dict[str, Any] = {}
    for kind, entry in stored.optimizer_state(name).items():
        dtype = getattr(torch, entry.get("dtype", "float32"))
        if "value" in entry:
            moments[kind] = torch.tensor(entry["value"], dtype=dtype) if "dtype" in entry else entry["value"]
        else:
            shape = entry.get("shape", stored.tensors[name]["shape"])
            stored.read_into(Piece(name, kind, 0, flat := torch.empty(math.prod(shape), dtype=dtype)))
            moments[kind] = flat.view(shape)
    return moments
