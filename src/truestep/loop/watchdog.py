"""Ends a job that has stopped making progress, and shows where each rank was."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator

from typing_extensions import override

from truestep.loop import signals
from truestep.loop.hooks import Hook, Metrics

_POLL_SECONDS = 0.5
_SHOWN_FRAMES = 12


class Watchdog(Hook):
    """The first rank to run out of patience leaves a marker, so that the others report too before the job ends."""

    @contextlib.contextmanager
    @override
    def active(self) -> Iterator[None]:
        done = threading.Event()
        self.state.runtime.note_progress()
        threading.Thread(target=self._watch, args=(threading.get_ident(), done), name="watchdog", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    @override
    def after_step(self, metrics: Metrics) -> None:
        self.state.runtime.note_progress()

    def _watch(self, watched: int, done: threading.Event) -> None:
        state, limit, marker = self.state, self.state.layout.ddp_timeout, self.state.folder.path / ".hung.partial"
        while not done.wait(_POLL_SECONDS):
            if signals.received():  # announced here, as a signal handler cannot safely print
                state.notice("Stopping after this step, with a checkpoint. A second Ctrl-C stops at once.")
            if time.monotonic() - state.runtime.last_progress > limit or marker.exists():
                with contextlib.suppress(OSError):
                    marker.touch()
                stack = "".join(traceback.format_stack(sys._current_frames()[watched], _SHOWN_FRAMES))
                heading = f"The job made no progress for {limit} s (--ddp_timeout). Rank {state.ranks.rank} is at:"
                os.write(state.stderr, f"\n{heading}\n{stack}".encode())
                time.sleep(4 * _POLL_SECONDS)
                os._exit(1)
