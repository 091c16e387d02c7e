"""A job's examples: as its flags say, or as the run that it resumes read them."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from truestep.config.job import NO_EVALUATION_DATA, Job
from truestep.errors import UsageError
from truestep.loop.record.display import Display
from truestep.models.positions import longest_readable, resolve_max_length
from truestep.models.starting_point import StartingPoint
from truestep.tasks.prepare import PreparedData, SplitBuilder
from truestep.tasks.registry import Candidates
from truestep.tasks.survey import OnProgress

DEFAULTS = "the edition of the defaults"  # in a run's identity, unless it began before the first change to them


def split_builder(candidates: Candidates, start: StartingPoint, progress: OnProgress, **day: Any) -> SplitBuilder:
    max_length = resolve_max_length(candidates.data.max_seq_length, start.config, start.tokenizer)
    limit = None if candidates.data.max_seq_length else longest_readable(start.config, start.tokenizer)
    for task in candidates.tasks:
        task.read_model(start.config, start.revision)
    return SplitBuilder(candidates, start.tokenizer, start.config, max_length, progress, model_limit=limit, **day)


def prepare_data(
    job: Job, start: StartingPoint, day: str, resumed: Mapping[str, Any] | None, display: Display
) -> PreparedData:
    """`resumed` is the identity of the run that goes on, if one does."""
    run = job.run
    task_flags = job.task_flags | ({"former_defaults": True} if resumed and DEFAULTS not in resumed else {})

    def prepare(**flags: Any) -> PreparedData:
        with display.stages("data") as progress:
            builder = split_builder(Candidates(job.data, task_flags | flags), start, progress, day=day)
            return builder.prepare(run.do_train, job.recipe.seed, job.sources)

    def prepare_for(task: str | None) -> PreparedData:
        """A run keeps its task, also where its data is now refused, or would be taken for another's."""
        attempts: list[dict[str, Any]] = [{}, {"task": task, "resumes": True}]
        for flags in attempts if task and job.task_flags.get("task") in (None, task) else ():
            with contextlib.suppress(UsageError):
                if (found := prepare(**flags)).task.name == task:
                    return found
        return prepare()

    data = prepare_for(resumed.get("task") if resumed else None)
    if resumed and (flags := data.task.flags_to_resume(resumed, data.facts)):
        data = prepare(task=data.task.name, resumes=True, **flags)
        words = " ".join(f"--{name} {str(value).lower()}" for name, value in flags.items())
        display.notice(f"Warning: the run resumes as it began, with {words}. A new run would read this data otherwise.")
    for notice in data.notices:
        display.notice(notice)
    if data.eval is None and run.needs_evaluation:
        raise UsageError(NO_EVALUATION_DATA)
    skips_evaluation = run.do_eval is False and run.do_train and not run.asks_for_evaluations
    return dataclasses.replace(data, eval=None) if skips_evaluation else data
