"""A job's examples: as its flags say, or as the run that it resumes read them."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from truestep.config.job import NO_EVALUATION_DATA, Job
from truestep.errors import UsageError
from truestep.jobs.migrations import resumed_data
from truestep.jobs.prepare import PreparedData, SplitBuilder
from truestep.loop.record.display import Display
from truestep.models.loading import sees_images
from truestep.models.positions import longest_readable, resolve_max_length
from truestep.models.starting_point import StartingPoint
from truestep.tasks.registry import Candidates
from truestep.tasks.survey import OnProgress


def split_builder(candidates: Candidates, start: StartingPoint, progress: OnProgress, **day: Any) -> SplitBuilder:
    max_length = resolve_max_length(candidates.data.max_seq_length, start.config, start.tokenizer)
    limit = None if candidates.data.max_seq_length else longest_readable(start.config, start.tokenizer)
    for task in candidates.tasks:
        task.read_model(start.config, start.revision)
    images = functools.partial(start.image_format, candidates.data.max_pixels)
    options: dict[str, Any] = {"model_limit": limit, "image_format": images if sees_images(start.config) else None}
    return SplitBuilder(candidates, start.tokenizer, start.config, max_length, progress, **options, **day)


def prepare_data(
    job: Job, start: StartingPoint, day: str, resumed: Mapping[str, Any] | None, display: Display
) -> PreparedData:
    """Tokenizes the job's data. `resumed` is the stored run's identity on a resume, and otherwise None."""
    run = job.run

    def prepare(**flags: Any) -> PreparedData:
        with display.stages("data") as progress:
            candidates = Candidates(job.data, job.task_flags | flags, is_trls=job.is_trls)
            builder = split_builder(candidates, start, progress, day=day)
            return builder.prepare(run.do_train, job.recipe.seed, job.sources)

    data = resumed_data(prepare, job, resumed, display.notice) if resumed else prepare()
    for notice in data.notices:
        display.notice(notice)
    if data.eval is None and run.needs_evaluation:
        raise UsageError(NO_EVALUATION_DATA)
    skips_evaluation = run.do_eval is False and run.do_train and not run.asks_for_evaluations
    return dataclasses.replace(data, eval=None) if skips_evaluation else data
