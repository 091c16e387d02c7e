"""The public face of the loop."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from truestep.config.units import Batch, TrainUnit
from truestep.errors import Interrupted, TrialError
from truestep.loop import signals
from truestep.loop.callbacks import Callback
from truestep.loop.context import Context
from truestep.loop.options import FitOptions
from truestep.loop.run import Run
from truestep.loop.steps.planned import step_source


class Trainer:
    def __init__(self, trial: Any, context: Context, callbacks: Sequence[Callback] = ()) -> None:
        if step_source.dispatch(type(trial)) is step_source.dispatch(object):
            raise TrialError(f"`Trainer` got {trial!r}. Give it an instance of a Trial or a DeepSpeedTrial.")
        self._trial, self._context, self._callbacks = trial, context, list(callbacks)

    def fit(
        self,
        max_length: TrainUnit | None = None,
        *,
        checkpoint_period: TrainUnit | None = None,
        validation_period: TrainUnit | None = None,
        reporting_period: TrainUnit = Batch(100),
        checkpoint_policy: Literal["best", "all", "none"] = "best",
        latest_checkpoint: str | os.PathLike[str] | None = None,
        step_zero_validation: bool = False,
        test_mode: bool = False,
        profiling_enabled: bool = False,
        save_total_limit: int | None = None,
        metric_for_best_model: str | None = None,
        greater_is_better: bool | None = None,
        load_best_model_at_end: bool = False,
    ) -> dict[str, Any]:
        """Trains, resuming from the folder's last checkpoint, and returns the last evaluation's metrics.

        `max_length` is the total, by default the recipe's. `checkpoint_policy` says which evaluations are saved.
        """
        run = self._run(locals())
        for _ in run.steps():
            pass
        return run.results

    def steps(
        self,
        max_length: TrainUnit | None = None,
        *,
        checkpoint_period: TrainUnit | None = None,
        validation_period: TrainUnit | None = None,
        reporting_period: TrainUnit = Batch(100),
        checkpoint_policy: Literal["best", "all", "none"] = "best",
        latest_checkpoint: str | os.PathLike[str] | None = None,
        step_zero_validation: bool = False,
        test_mode: bool = False,
        profiling_enabled: bool = False,
        save_total_limit: int | None = None,
        metric_for_best_model: str | None = None,
        greater_is_better: bool | None = None,
        load_best_model_at_end: bool = False,
    ) -> Iterator[dict[str, Any]]:
        """`fit`, as an iterator of each step's metrics. To end early and save, call `context.request_stop()`."""
        return self._run(locals()).steps()

    def evaluate(self) -> dict[str, Any]:
        """Evaluates the models as they are now. Loads and writes nothing."""
        source = step_source(self._trial, self._context)
        if not source.evaluates:
            raise TrialError("`evaluate` needs evaluation data. Write the trial's `eval_data`.")
        if (metrics := source.evaluate(one_batch=False)) is None:
            number = int(self._context.distributed.max([signals.received()])[0])
            raise Interrupted("The evaluation was stopped by a signal.", number)
        return metrics

    def _run(self, arguments: dict[str, Any]) -> Run:
        options = FitOptions(**{name: arguments[name] for name in FitOptions.__annotations__})
        source = step_source(self._trial, self._context)
        return Run(self._context, source, [*source.callbacks, *self._callbacks], options)
