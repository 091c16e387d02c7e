"""Settings of Python itself."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def importing(until: contextlib.ExitStack) -> Iterator[None]:
    """The libraries make a million objects that stay. The collector does not walk them, now or `until` that closes."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # or the freeze is someone else's
            gc.freeze()
            until.callback(gc.unfreeze)
        if was_enabled:
            gc.enable()
