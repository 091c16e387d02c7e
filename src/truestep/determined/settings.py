"""How `init`'s and `fit`'s settings bear on a `DeepSpeedTrial`, whose engines have their own config."""

import dataclasses
import json
from typing import Any

from truestep.config.layout import Layout
from truestep.config.recipe import Recipe
from truestep.config.units import Epoch
from truestep.determined.context import DeepSpeedTrialContext, trial_state_of
from truestep.errors import TrialError
from truestep.loop.options import FitOptions

_LAYOUT_FIELDS_USED = ("num_processes", "ddp_timeout", "tf32")
_RECIPE_FIELDS_UNUSED = ("max_grad_norm", "shuffle")  # the loop checks the optimizer's and the schedule's


def refuse_unused(context: DeepSpeedTrialContext) -> None:
    own = trial_state_of(context)
    if own.loop.trained_engines:
        raise TrialError(
            "`wrap` was given an optimizer in a DeepSpeedTrial. Use `deepspeed.initialize` and `wrap_model_engine`."
        )
    unused = [name for name in _RECIPE_FIELDS_UNUSED if getattr(context.recipe, name) != getattr(Recipe(), name)]
    if not own.loop.engines:  # a frozen model from `wrap` does use the layout
        given, default = dataclasses.asdict(own.experiment.layout or Layout()), dataclasses.asdict(Layout())
        unused += [name for name in given if name not in _LAYOUT_FIELDS_USED and given[name] != default[name]]
    if unused:
        raise TrialError(
            f"`init` got {unused[0]}, which a DeepSpeedTrial does not use. "
            "Set it in the config for `deepspeed.initialize`, or on the DataLoader."
        )
    if context.layout.engine != "torch" or context.layout.gradient_accumulation_steps not in (None, 1):
        context.notice("The trial's engines follow their own DeepSpeed config, and not the launcher's settings.")
    if context.recipe.global_batch_size not in (None, size := context.get_global_batch_size()):
        raise TrialError(
            f"`init` got global_batch_size={context.recipe.global_batch_size}, and the engine's is {size}. "
            "Set it in DeepSpeed's config alone."
        )


def complete_options(options: FitOptions, context: DeepSpeedTrialContext, *, evaluates: bool) -> FitOptions:
    own = trial_state_of(context)
    units = (options.max_length, options.checkpoint_period, options.validation_period, options.reporting_period)
    counts_epochs = any(isinstance(unit, Epoch) for unit in units) or context.recipe.num_train_epochs
    if counts_epochs and own.steps_per_epoch is None:
        raise TrialError("`fit` cannot count epochs of a loader without a length. Use Batch(n), or add a `__len__`.")
    if options.profiling_enabled and own.profiler is not None:
        raise TrialError("`fit` got profiling_enabled after `set_profiler`, and torch runs one profiler. Keep one.")
    searcher = (own.experiment.exp_conf or {}).get("searcher") or {}
    if options.metric_for_best_model or not searcher.get("metric") or not evaluates:
        return options
    return dataclasses.replace(
        options, metric_for_best_model=searcher["metric"], greater_is_better=not searcher.get("smaller_is_better", True)
    )


def describe(context: DeepSpeedTrialContext) -> dict[str, Any]:
    """Returns the trial's hyperparameters and engines, as entries for run.json."""
    own = trial_state_of(context)
    engines = {name: engine.describe() for name, engine in own.engines.items()}
    record = {"hparams": own.experiment.hparams, "deepspeed_engines": engines}
    return json.loads(json.dumps(record, default=repr, skipkeys=True))
