"""A signal only asks for a stop. The loop grants it between steps, on all ranks together."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from truestep.launch.failures import STOP_SIGNALS, heeded_stop_signals

_received: list[int] = []


def install() -> None:
    for number in heeded_stop_signals():
        signal.signal(number, _note)


@contextlib.contextmanager
def deferred(*, when: bool = True) -> Iterator[None]:
    """Installs the handlers for a while, and forgets what they noted."""
    if not when or threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    install()
    try:
        yield
    finally:
        _received.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)


def received() -> int:
    """Returns the number of the first stop signal that has arrived, or 0 if none has."""
    return _received[0] if _received else 0


def _note(number: int, frame: FrameType | None) -> None:
    if number == signal.SIGINT and number in _received:  # a second Ctrl-C does not wait
        raise KeyboardInterrupt
    _received.append(number)
