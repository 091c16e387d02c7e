"""Ends a job that has stopped making progress, and shows where each rank was."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

from truestep.engines.runtime import Runtime
from truestep.loop import signals

_POLL_SECONDS = 0.5
_SHOWN_FRAMES = 12


@contextlib.contextmanager
def watching(runtime: Runtime, folder: Path, stderr: int) -> Iterator[None]:
    """The first rank to run out of patience leaves a marker, so that the others report too before the job ends."""
    marker, limit = folder / ".hung.partial", runtime.layout.ddp_timeout
    watched, done = threading.get_ident(), threading.Event()

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
            if signals.received():  # a handler cannot safely print
                runtime.notify("Stopping after this step, with a checkpoint. A second Ctrl-C stops at once.")
            if time.monotonic() - runtime.last_progress > limit or marker.exists():
                with contextlib.suppress(OSError):
                    marker.touch()
                stack = "".join(traceback.format_stack(sys._current_frames()[watched], _SHOWN_FRAMES))
                heading = f"The job made no progress for {limit} s (--ddp_timeout). Rank {runtime.ranks.rank} is at:"
                os.write(stderr, f"\n{heading}\n{stack}".encode())
                time.sleep(4 * _POLL_SECONDS)
                os._exit(1)

    runtime.note_progress()
    threading.Thread(target=watch, name="watchdog", daemon=True).start()
    try:
        yield
    finally:
        done.set()
