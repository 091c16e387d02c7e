"""The public face of the loop."""

from collections.abc import Iterator, Sequence
from typing import Any

from truestep.config.units import TrainUnit
from truestep.errors import Interrupted, TrialError
from truestep.loop import signals
from truestep.loop.callbacks import Callback
from truestep.loop.context import Context
from truestep.loop.options import FitOptions
from truestep.loop.run import Run


class Trainer:
    def __init__(self, trial: Any, context: Context, callbacks: Sequence[Callback] = ()) -> None:
        if not hasattr(trial, "_step_source") or isinstance(trial, type):
            raise TrialError(f"`Trainer` got {trial!r}. Give it an instance of a Trial or a DeepSpeedTrial.")
        self._trial, self._context, self._callbacks = trial, context, list(callbacks)

    def fit(self, max_length: TrainUnit | None = None, **options: Any) -> dict[str, Any]:
        """Trains, resuming from the folder's last checkpoint, and returns the last evaluation's metrics.

        `options` are `checkpoint_period`, `validation_period`, `reporting_period`, `checkpoint_policy`,
        `latest_checkpoint`, `step_zero_validation`, `test_mode`, `profiling_enabled`, `save_total_limit`,
        `metric_for_best_model`, `greater_is_better` and `load_best_model_at_end`.
        """
        run = self._run(FitOptions(max_length, **options))
        for _ in run.steps():
            pass
        return run.results

    def steps(self, max_length: TrainUnit | None = None, **options: Any) -> Iterator[dict[str, Any]]:
        """`fit`, as an iterator of each step's metrics. To end early and save, call `context.request_stop()`."""
        return self._run(FitOptions(max_length, **options)).steps()

    def evaluate(self) -> dict[str, Any]:
        """Evaluates the models as they are now. Loads and writes nothing."""
        source = self._trial._step_source(self._context)
        if not source.evaluates:
            raise TrialError("`evaluate` needs evaluation data. Write the trial's `eval_data`.")
        if (metrics := source.evaluate(one_batch=False)) is None:
            number = int(self._context.distributed.max([signals.received()])[0])
            raise Interrupted("The evaluation was stopped by a signal.", number)
        return metrics

    def _run(self, options: FitOptions) -> Run:
        source = self._trial._step_source(self._context)
        return Run(self._context, source, [*self._trial._callbacks(), *self._callbacks], options)
