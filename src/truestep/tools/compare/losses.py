"""A model's loss and its task's metrics on the test rows, as training evaluates them, and on resamples of those."""

import dataclasses
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TextIO

import numpy as np

from truestep.config.job import Job
from truestep.data.example import Example
from truestep.jobs.run import build_trial, open_job_context
from truestep.loop.context import state_of
from truestep.loop.options import is_greater_better
from truestep.loop.steps.evaluation import Totals, figures_of
from truestep.loop.steps.planned import PlannedSteps
from truestep.tools.compare.intervals import LEAST_ROWS, Score, resamples

_MOST_PARTS = 2000  # a larger file is resampled in interleaved parts of several rows
_LEAST_RESAMPLES, _SECONDS = 200, 10  # a slow metric, such as ROUGE, gets fewer resamples


@dataclasses.dataclass(frozen=True)
class TaskScores:
    scores: dict[str, Score]
    weights: np.ndarray  # each example's, which are its labelled tokens for a language model
    losses: np.ndarray | None  # each example's, if it has one of its own
    describe: Callable[[int], tuple[str, Any]]  # an example's text and its target


class _ScoredTogether(list[Example]):
    @property
    def lengths(self) -> list[int]:
        return [len(example.input_ids) for example in self]


def task_scores(job: Job, stream: TextIO | None) -> TaskScores:
    with open_job_context(job, stream=stream) as context:
        trial = build_trial(job, context)
        data, tokenizer, options = trial.data, trial.tokenizer, trial.step_options()
        examples: Any = data.eval
        count = min(len(examples), _MOST_PARTS)
        if options.evaluation_batch:  # the loss needs several rows at once
            count = min(max(len(examples) // options.evaluation_batch, LEAST_ROWS), max(len(examples) // 2, 1))
        parts = (
            _ScoredTogether(map(examples.__getitem__, range(first, len(examples), count))) for first in range(count)
        )
        with state_of(context).display.waiting(f"scoring {len(examples):,} examples"):
            totals = PlannedSteps(trial, state_of(context), options).evaluate_parts(parts)

        def figures(rows: Any) -> Mapping[str, float]:
            return figures_of(trial, Totals.joined([totals[row] for row in rows]), context.distributed)

        whole, drawn, started = figures(range(count)), [], time.perf_counter()
        with warnings.catch_warnings(action="ignore"):  # a resample may lack a class
            for rows in resamples(count):
                drawn.append(figures(rows))
                if len(drawn) >= _LEAST_RESAMPLES and time.perf_counter() > started + _SECONDS:
                    break
    # Against itself as the reference, the base has no rewards at all, so any model would beat it in those.
    is_relative = data.task.needs_reference(trains=False)
    scores = {
        name: Score(
            value,
            np.array([own.get(name, np.nan) for own in drawn]),
            len(examples),
            None if is_relative and name != "loss" else is_greater_better(name),
        )
        for name, value in whole.items()
        if name != "perplexity"  # it would repeat the loss's verdict
    }
    sums, weights = np.array([each.own_loss() for each in totals]).T
    losses = sums / np.maximum(weights, 1e-9) if count == len(examples) and sums.any() else None

    def describe(row: int) -> tuple[str, Any]:
        stretches = data.task.shown_text(examples[row], data.facts, tokenizer)
        return "".join(text for text, _ in stretches), data.task.shown_target(examples[row], data.facts)

    return TaskScores(scores, np.array(examples.weights), losses, describe)
