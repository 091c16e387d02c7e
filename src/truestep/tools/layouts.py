"""Variations on a job's layout, for the tools that try several."""

import dataclasses
from typing import Any

from truestep.config.job import Job
from truestep.config.layout import Layout


def with_layout(job: Job, **changes: Any) -> Job:
    """The same recipe on another layout: a global batch that the first layout implied is kept."""
    batch = job.recipe.global_batch_size or job.layout.implied_batch_size
    recipe = dataclasses.replace(job.recipe, global_batch_size=batch)
    return dataclasses.replace(job, recipe=recipe, layout=dataclasses.replace(job.layout, **changes))


def as_flags(layout: Layout, *names: str) -> str:
    values = {name: getattr(layout, name) for name in names}
    return " ".join(f"--{name} {str(value).lower()}" for name, value in values.items() if value is not None)
