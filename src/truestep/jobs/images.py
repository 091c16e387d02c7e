"""Whether a job reads images, and its sources with marks in their places if it does."""

import dataclasses
import functools

from truestep.data.columns import UnclearTask
from truestep.data.readers.sources import Source, Sources
from truestep.data.readers.table import Table
from truestep.data.text.image_rows import image_stamps, table_with_marks
from truestep.tasks.registry import Candidates


def with_images(candidates: Candidates, sources: Sources) -> Sources | None:
    """None if no row has an image, or if the rows are for a task that reads none and so will say that."""
    if candidates.tasks[0].has_former_defaults or not any(task.takes_images for task in candidates.tasks):
        return None
    stamps = [[image_stamps(source.open()) for source in own] for own in sources]
    if not any(map(any, stamps)):
        return None
    marked = Sources(*(list(map(_marked, *pair)) for pair in zip(sources, stamps, strict=True)))
    first = marked.train[candidates.lead(marked.train)] if marked.train else (marked.validation + marked.test)[0]
    try:
        return marked if candidates.choose(first.open())[0].takes_images else None
    except UnclearTask:
        return None


def _marked(source: Source, stamps: str | None) -> Source:
    """The images' stamps enter the cache's key, as the rows' own files do not tell that an image has changed."""
    return dataclasses.replace(source, identity=[*source.identity, stamps], open=functools.partial(_opened, source))


def _opened(source: Source) -> Table:
    return table_with_marks(source.open())
