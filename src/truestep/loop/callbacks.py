"""A user's code, called between the loop's steps."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from typing_extensions import override

from truestep.data.readers.table import plural
from truestep.errors import TrialError
from truestep.loop.context import Context
from truestep.loop.options import FitOptions, is_greater_better


class Callback:
    """Every hook runs on every rank, with the same metrics."""

    def on_start(self, context: Context) -> None:
        """Runs before the first step, and after any checkpoint is loaded."""

    def on_step(self, context: Context, metrics: Mapping[str, Any]) -> None:
        """Runs after each optimizer step, and gets that step's line of metrics.jsonl."""

    def on_report(self, context: Context, metrics: Mapping[str, Any]) -> None:
        """Runs at the end of each reporting period, and gets the metrics' means over that period."""

    def on_evaluation(self, context: Context, metrics: Mapping[str, Any]) -> None:
        """Runs after each evaluation."""

    def on_checkpoint(self, context: Context, path: Path) -> None:
        """Runs once a checkpoint is complete on the disk, which can be some steps after it was taken."""

    def on_end(self, context: Context) -> None:
        """Runs when the loop ends, also after an error."""

    def state_dict(self) -> dict[str, Any]:
        """Returns state for checkpoints. The chief's state is stored, and a resume gives it to every rank."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the state that `state_dict` returned."""


class EarlyStopping(Callback):
    """Ends the run after `patience` evaluations in a row that fail to improve `metric` by more than `min_delta`.

    Without `greater_is_better`, the direction is the one that picks the best checkpoint, or follows from the name.
    """

    def __init__(
        self,
        metric: str = "eval_loss",
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        greater_is_better: bool | None = None,
    ) -> None:
        self._metric = "eval_" + metric.removeprefix("eval_")
        self._greater = is_greater_better(metric) if greater_is_better is None else greater_is_better
        self._patience, self._min_delta, self._is_stated = patience, min_delta, greater_is_better is not None
        self._best, self._misses = -math.inf, 0

    @property
    def _sign(self) -> int:
        return 1 if self._greater else -1

    def agree_with(self, options: FitOptions) -> None:
        """Takes the direction from `options`, if the watched metric also picks the best checkpoint."""
        if self._metric != options.best_metric:
            return
        if self._is_stated and self._sign != options.sign_of_better:
            raise TrialError(
                f"EarlyStopping and the best checkpoint disagree on whether a greater {self._metric} is better. "
                "Give `fit` the same greater_is_better."
            )
        self._greater = options.sign_of_better > 0

    @override
    def on_evaluation(self, context: Context, metrics: Mapping[str, Any]) -> None:
        if self._metric not in metrics:
            raise TrialError(f"EarlyStopping watches {self._metric}, but evaluation gives {', '.join(metrics)}.")
        if self._greater is None:
            context.notice(f"EarlyStopping takes a lower {self._metric} as better. If not, set greater_is_better.")
        score = self._sign * metrics[self._metric]
        if score > self._best + self._min_delta:
            self._best, self._misses = score, 0
        else:
            self._misses += 1
        if self._misses >= self._patience:
            way = "risen above" if self._greater else "fallen below"
            context.notice(
                f"Stopping early at step {context.step}: {self._metric} has not {way} "
                f"{self._sign * self._best:.4g} in the last {plural(self._misses, 'evaluation').removeprefix('1 ')}."
            )
            context.request_stop()

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "misses": self._misses, "watched": [self._metric, self._sign]}

    @override
    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("watched") in (None, [self._metric, self._sign]):
            self._best, self._misses = state["best"], state["misses"]
