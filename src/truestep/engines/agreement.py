"""An error that only some ranks can see is raised on all of them, so that none is left waiting."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from truestep.engines.ranks import Ranks
from truestep.errors import TruestepError

T = TypeVar("T")


@contextlib.contextmanager
def failing_together(ranks: Ranks | None) -> Iterator[None]:
    """For a block that holds no collective. Every rank raises the first rank's deliberate error."""
    error = None
    try:
        yield
    except TruestepError as caught:
        error = caught
    if first := next(filter(None, ranks.allgather(error) if ranks else [error]), None):
        raise first


def on_chief(ranks: Ranks, action: Callable[[], T]) -> T | None:
    """The chief's result, and None elsewhere."""
    with failing_together(ranks):
        return action() if ranks.is_chief else None
