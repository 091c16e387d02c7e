"""The comparison as a page, with the rows that got worse first."""

from typing import Any

import numpy as np

from truestep.tasks.rollouts.rollout import text_of
from truestep.tools.compare.comparison import ComparedModels, ModelResults
from truestep.tools.compare.intervals import BETTER, WORSE, overall
from truestep.tools.report.page import filled

_SHOWN_ROWS = 300
_SHOWN_CHARACTERS = 3000


def page_of(comparison: ComparedModels, test_file: str) -> str:
    (base, *runs), questions = comparison.models, comparison.questions
    total = len(questions) or (0 if base.task is None or base.task.losses is None else len(base.task.losses))
    # For each run and row: the change in its answer's scores, and then that in its loss.
    changes = [(_gains(base, run, total), np.nan_to_num(_losses(base, total) - _losses(run, total))) for run in runs]
    order = sorted(range(total), key=lambda row: min((scores[row], loss[row]) for scores, loss in changes))

    def shown(row: int) -> dict[str, Any]:
        if questions:
            prompt, expected = questions[row].prompt, questions[row].expected
            text, target = text_of(prompt), text_of([expected]) if expected else None
        else:
            text, target = base.task.describe(row)  # type: ignore[union-attr]
        gains = [0, *(scores[row] if questions else np.round(loss[row], 3) for scores, loss in changes)]
        cells = [_cell(model, row, total, gain) for model, gain in zip(comparison.models, gains, strict=True)]
        text = text if len(text) <= _SHOWN_CHARACTERS else f"...{text[-_SHOWN_CHARACTERS:]}"
        return {"number": row + 1, "text": text, "expected": "" if target is None else str(target), "cells": cells}

    return filled(
        "comparison.html",
        names=[model.name for model in comparison.models],
        runs=[{"verdict": overall(run.differences), "differences": run.differences} for run in runs],
        rows=list(map(shown, order[:_SHOWN_ROWS])),
        total=total,
        asks=bool(questions),
        notices=comparison.notices,
        test_file=test_file,
    )


def _gains(base: ModelResults, run: ModelResults, total: int) -> np.ndarray:
    """For each row, the scores that rose less those that fell."""
    return sum((np.nan_to_num(np.sign(run.by_row[name] - own)) for name, own in base.by_row.items()), np.zeros(total))


def _losses(model: ModelResults, total: int) -> np.ndarray:
    """NaN unless each row is one example with a loss of its own."""
    losses = model.task.losses if model.task else None
    return losses if losses is not None and len(losses) == total else np.full(total, np.nan)


def _cell(model: ModelResults, row: int, total: int, gain: float) -> dict[str, Any]:
    scores = {"loss": _losses(model, total)[row]} | {name: own[row] for name, own in model.by_row.items()}
    return {
        "text": model.answers[row].text if model.answers else "",
        "scores": {name: value for name, value in scores.items() if not np.isnan(value)},
        "verdict": BETTER if gain > 0 else WORSE if gain < 0 else None,
    }
