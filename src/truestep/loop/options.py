"""The arguments of `Trainer.fit`, checked. The defaults here switch each feature off, and are not `fit`'s."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

from truestep.config.units import ShareOfRun, TrainUnit
from truestep.errors import TrialError

_LOWER = r"loss|perplexity|error|mse|mae"
_LOWER_WORDS = rf"{_LOWER}|ppl|nll|err|rmse|mape|wer|cer|ter|fid|bpb|bpc|kl|distance"
_GREATER_WORDS = (
    r"acc|accuracy|f\d|f|precision|recall|auc|auroc|pearsonr?|spearmanr?|matthews|mcc|correlation|r2|bleu|rouge\w*|em|"
    r"match|ndcg|mrr|map|iou|dice|rewards?|margins?|score"
)


def is_greater_better(metric: str) -> bool | None:
    """Guesses a metric's direction from its name. Returns None if the name does not tell."""
    name = metric.lower()
    if re.search(rf"({_LOWER})$", name):
        return False
    greater, lower = (
        bool(re.search(rf"(^|[\W_])({words})($|[\W_])", name)) for words in (_GREATER_WORDS, _LOWER_WORDS)
    )
    return None if greater == lower else greater


@dataclass(frozen=True)
class FitOptions:
    max_length: TrainUnit | None = None
    checkpoint_period: TrainUnit | None = None
    validation_period: TrainUnit | None = None
    reporting_period: TrainUnit | None = None
    checkpoint_policy: Literal["best", "all", "none"] = "none"
    latest_checkpoint: str | os.PathLike[str] | None = None
    step_zero_validation: bool = False
    test_mode: bool = False
    profiling_enabled: bool = False
    save_total_limit: int | None = None
    metric_for_best_model: str | None = None
    greater_is_better: bool | None = None
    load_best_model_at_end: bool = False

    def __post_init__(self) -> None:
        for name in ("max_length", "checkpoint_period", "validation_period", "reporting_period"):
            if not isinstance(value := getattr(self, name), TrainUnit | None):
                raise TrialError(f"`fit` got {name}={value!r}. Give Batch(n) or Epoch(n).")
        if self.max_length is not None and not (isinstance(n := self.max_length.value, int) and n >= 1):
            raise TrialError(f"`fit` got max_length={self.max_length}. Give one positive count, such as Batch(100).")
        if self.checkpoint_policy not in ("best", "all", "none"):
            raise TrialError(f"`fit` got checkpoint_policy={self.checkpoint_policy!r}. Give 'best', 'all' or 'none'.")
        if self.save_total_limit is not None and self.save_total_limit < 1:
            raise TrialError(f"`fit` got save_total_limit={self.save_total_limit}. Give 1 or more, or None.")

    def for_length(self, total_steps: int | None) -> Self:
        shares = {name: value for name, value in vars(self).items() if isinstance(value, ShareOfRun)}
        return replace(self, **{name: share.of(total_steps or 1) for name, share in shares.items()})  # type: ignore[arg-type]

    @property
    def best_metric(self) -> str:
        return "eval_" + (self.metric_for_best_model or "loss").removeprefix("eval_")

    def watched_in(self, metrics: Mapping[str, float]) -> float:
        if (name := self.best_metric) not in metrics:
            raise TrialError(f"metric_for_best_model is {name}, but evaluation gives {', '.join(metrics)}. Name one.")
        return metrics[name]

    @property
    def sign_of_better(self) -> int:
        greater = self.greater_is_better
        return 1 if (is_greater_better(self.best_metric) is not False if greater is None else greater) else -1
