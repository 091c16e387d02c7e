"""What a run settles before its first step: its length, and its record in the folder."""

import dataclasses
import functools
import math
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

from truestep.checkpoint.reader import Checkpoint
from truestep.config.as_json import as_json
from truestep.config.fields import local_path
from truestep.config.recipe import OPTIMIZER_FIELDS, SCHEDULE_FIELDS, Recipe
from truestep.config.units import Batch
from truestep.errors import TrialError, UsageError
from truestep.loop.final_model import model_names
from truestep.loop.options import FitOptions
from truestep.loop.record.own_files import EVAL_RESULTS, PROFILES
from truestep.loop.state import LoopState
from truestep.loop.steps.source import StepSource
from truestep.version import VERSION

_LIBRARIES = ("torch", "deepspeed", "transformers", "peft", "safetensors")


def plan_run(state: LoopState, source: StepSource, options: FitOptions, *, resumes: bool) -> float | None:
    """Fixes the batch and the length, and builds the schedulers. Returns the epochs, if steps cannot be counted."""
    needs = ("validation_period", "step_zero_validation", "metric_for_best_model", "load_best_model_at_end")
    if not source.evaluates and (name := next((name for name in needs if getattr(options, name)), None)):
        raise UsageError(f"{name} needs evaluation data, and there is none. Give some, or drop the setting.")
    state.recipe = dataclasses.replace(state.recipe, global_batch_size=source.global_batch_size)
    state.total_steps, epochs = _run_length(state, source, options)
    for name, factory in state.scheduler_factories.items():
        state.engines[name].scheduler = factory(state.engines[name].optimizer)  # type: ignore[arg-type]
    for fields, method in ((OPTIMIZER_FIELDS, "recipe_optimizer"), (SCHEDULE_FIELDS, "recipe_scheduler")):
        for field in fields:
            if field in state.recipe_fields_used or getattr(state.recipe, field) == getattr(Recipe(), field):
                continue
            if state.recipe_fields_used.isdisjoint(fields):
                raise UsageError(
                    f"The recipe sets {field}, but nothing uses it. "
                    f"Pass `context.{method}` to `context.wrap`, or drop the setting."
                )
            if not resumes:
                raise UsageError(
                    f"--{field} has no effect on {state.recipe.optim}. Drop it, and give that optimizer's own "
                    "arguments in --optim_args."
                )
    if state.recipe.label_smoothing_factor and "label_smoothing_factor" not in state.recipe_fields_used:
        raise UsageError(
            "The recipe sets label_smoothing_factor, but a trial has its own loss. Smooth the labels there."
        )
    if state.recipe.neftune_noise_alpha and "neftune_noise_alpha" not in state.recipe_fields_used:
        raise UsageError("--neftune_noise_alpha is for a language model that learns texts or answers. Drop it.")
    if state.recipe.router_aux_loss_coef and "router_aux_loss_coef" not in state.recipe_fields_used:
        raise UsageError("--router_aux_loss_coef is for a language model's tasks. In a trial, write a `window_loss`.")
    return epochs


def _run_length(state: LoopState, source: StepSource, options: FitOptions) -> tuple[int | None, float | None]:
    """Returns the run's length as (steps, None), or as (None, epochs) for a stream of unknown length."""
    if options.test_mode:
        return 1, None
    recipe = state.recipe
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


def begin(state: LoopState, source: StepSource, stored: Checkpoint | None, options: FitOptions) -> None:
    """Takes the folder over for this run, and writes the run's record there."""
    folder, asked = state.folder, options.latest_checkpoint
    record: dict[str, Any] = {
        "status": "running",
        "total_steps": state.total_steps,
        "recipe": as_json(state.recipe),
        "layout": as_json(state.layout),
        **state.description,
        "identity": source.identity(),
        "device": state.ranks.device.type,
        "resumed_from": str(Path(local_path(asked)).resolve()) if asked else None,
        "versions": {"python": platform.python_version(), "truestep": VERSION}
        | {name: metadata.version(name) for name in _LIBRARIES},
    }
    afresh = stored is None or folder.overwrite
    folder.will_write += [EVAL_RESULTS] * (source.evaluates and source.leaves_results)
    folder.will_write += [PROFILES] * options.profiling_enabled
    record["trackers"] = {} if afresh else folder.record.get("trackers", {})
    names = functools.partial(model_names, state, source.engines) if source.leaves_results else tuple
    folder.begin(record, names, state.step, afresh=afresh)
    if folder.uploads:
        folder.uploads.begin(options.save_total_limit)
