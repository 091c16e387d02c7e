"""The part of the loop's state that checkpoints hold."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from truestep.checkpoint.codec import decode
from truestep.checkpoint.reader import Checkpoint
from truestep.loop.options import FitOptions, is_greater_better

FINAL_PROGRESS = "final_progress"  # a key in a finished run's record


@dataclass
class Progress:
    evaluated_step: int | None = None
    evaluation: dict[str, Any] = field(default_factory=dict)  # the latest evaluation's metrics
    evaluation_due: bool = False  # stays set if a signal prevents the evaluation, so that a resume runs it
    best_step: int | None = None
    best_evaluation: dict[str, Any] = field(default_factory=dict)
    best_path: str | None = None  # set only if the best checkpoint is in another run's folder
    skipped_in_a_row: int = 0
    skipped_in_all: int = 0
    good_step: int = 0  # the last step with a finite loss and gradient
    stopped_early: bool = False
    judged_by: dict[str, Any] | None = None  # the metric and the data, which must match to compare evaluations

    @classmethod
    def of(cls, stored: Checkpoint) -> Self:
        saved = decode(stored.state["loop"])
        return cls(**{"good_step": stored.step - saved["skipped_in_a_row"]} | saved)

    @classmethod
    def at_the_end(cls, stored: Checkpoint, record: Mapping[str, Any]) -> Self:
        """Returns a finished run's progress. After a signal, only the record may hold its last evaluation."""
        is_later = FINAL_PROGRESS in record and record["finished"]["step"] == stored.step
        return cls(**decode(record[FINAL_PROGRESS])) if is_later else cls.of(stored)

    def forget_evaluations(self, *, due: bool) -> None:
        self.evaluation_due, self.evaluated_step, self.evaluation = due, None, {}
        self.best_step, self.best_evaluation, self.best_path = None, {}, None

    def note_evaluation(
        self, step: int, metrics: dict[str, Any], options: FitOptions, notify: Callable[[str], None]
    ) -> None:
        """Records an evaluation, and marks it as the best so far if the run keeps a best checkpoint."""
        self.evaluation_due, self.evaluated_step, self.evaluation = False, step, metrics
        is_asked = options.metric_for_best_model or options.load_best_model_at_end
        if options.checkpoint_policy == "none" and not is_asked:
            return
        if not is_asked and options.best_metric not in metrics:
            notify("No checkpoint is kept as the best: evaluation gives no loss, and no metric is named.")
            return
        best, value = self.best_evaluation.get(options.best_metric), options.watched_in(metrics)
        if is_asked and options.greater_is_better is None and is_greater_better(options.best_metric) is None:
            notify(f"A greater {options.best_metric} is taken as better. If it is worse, set greater_is_better.")
        if not math.isfinite(value) or (best is not None and options.sign_of_better * (value - best) <= 0):
            return
        self.best_step, self.best_evaluation, self.best_path = step, metrics, None
