"""A mistake that only some ranks can see is raised on all of them."""

import contextlib
from collections.abc import Iterator

from truestep.engines.ranks import Ranks
from truestep.errors import TrialError, UsageError


@contextlib.contextmanager
def failing_together(ranks: Ranks) -> Iterator[None]:
    """For a block that holds no collective."""
    problem = None
    try:
        yield
    except UsageError as error:
        problem = str(error)
    if problem := next(filter(None, ranks.allgather(problem)), None):
        raise TrialError(problem)
