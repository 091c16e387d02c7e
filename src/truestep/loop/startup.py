"""What a run settles before its first step: its length, and its record in the folder."""

import math
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

from truestep.checkpoint import format
from truestep.checkpoint.reader import Checkpoint
from truestep.config.as_json import as_json
from truestep.config.units import Batch
from truestep.errors import TrialError
from truestep.loop.context import Context
from truestep.loop.options import FitOptions
from truestep.loop.steps.source import StepSource
from truestep.version import VERSION

_LIBRARIES = ("torch", "deepspeed", "transformers", "peft", "safetensors")


def run_length(context: Context, source: StepSource, options: FitOptions) -> tuple[int | None, float | None]:
    """In steps, or where only a stream's end can tell, in epochs."""
    if options.test_mode:
        return 1, None
    recipe = context.recipe
    steps, epochs = recipe.max_steps, recipe.num_train_epochs
    if (length := options.max_length) is not None:
        if steps or epochs:
            raise TrialError("Both `fit`'s max_length and the recipe give the run's length. Keep one of them.")
        assert isinstance(length.value, int)
        steps, epochs = (length.value, None) if isinstance(length, Batch) else (None, length.value)
    if steps:
        return steps, None
    if not epochs:
        raise TrialError("`fit` has no max_length. Give one, such as max_length=Epoch(3) or Batch(1000).")
    if source.steps_per_epoch is not None:
        return math.ceil(round(epochs * source.steps_per_epoch, 6)), None
    if epochs % 1:
        raise TrialError("A stream's length is unknown, so it has no part of an epoch. Give whole epochs, or steps.")
    return None, epochs


def begin(context: Context, source: StepSource, stored: Checkpoint | None, options: FitOptions) -> None:
    """Takes over the folder. Checkpoints past the one resumed, damaged or from an abandoned future, are ignored."""
    folder, asked = context._folder, options.latest_checkpoint
    record: dict[str, Any] = {
        "status": "running",
        "total_steps": context.total_steps,
        "recipe": as_json(context.recipe),
        "layout": as_json(context.layout),
        **context._description,
        "identity": source.identity(),
        "device": context.device.type,
        "resumed_from": str(Path(asked).resolve()) if asked else None,
        "versions": {"python": platform.python_version(), "truestep": VERSION}
        | {name: metadata.version(name) for name in _LIBRARIES},
    }
    afresh = stored is None or folder.overwrite
    folder.begin(record | {"trackers": {} if afresh else folder.record.get("trackers", {})}, afresh=afresh)

    def set_aside_later() -> list[str]:
        later = [path for step, path in format.list_checkpoints(folder.path).items() if step > context.step]
        return [f"{path.name} is now {folder.set_aside(path)}" for path in later]

    if moved := folder.on_chief(set_aside_later):
        context.notice(f"{'; '.join(moved)}. Delete what you do not need.")
