"""An error that only some ranks can see is raised on all of them, so that none is left waiting."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from truestep.engines.ranks import Ranks
from truestep.errors import TruestepError

T = TypeVar("T")


@contextlib.contextmanager
def failing_together(ranks: Ranks | None) -> Iterator[None]:
    """If any rank raises a TruestepError in the block, all raise the first. The block must hold no collective."""
    error = None
    try:
        yield
    except TruestepError as caught:
        error = caught
    if first := next(filter(None, ranks.allgather(error) if ranks else [error]), None):
        first.on_all_ranks = ranks is not None
        raise first


def on_chief(ranks: Ranks, action: Callable[[], T]) -> T | None:
    """Runs `action` on the chief, and returns its result there and None elsewhere. All ranks raise its error."""
    with failing_together(ranks):
        return action() if ranks.is_chief else None
