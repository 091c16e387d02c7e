"""Sends what libraries print, from Python or from C++, to a log file."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO


class UnfailingStream:
    """A closed terminal or pipe must not keep a run from saving, so from then on its output is dropped."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def say(message: str) -> None:
    """Prints a line to standard error, which may be gone after a SIGHUP."""
    print(message, file=UnfailingStream(sys.stderr))


class CapturedOutput:
    """Collects the process's output in a temporary file until the run's folder may be written."""

    def __init__(self, stdout: TextIO, stderr: TextIO, log: TextIO) -> None:
        self.stdout, self.stderr = stdout, stderr  # the user's
        self._log = log
        _redirect(log.fileno(), log.fileno())

    def move_to(self, path: Path) -> None:
        flush_streams()
        with path.open("a", encoding="utf-8") as log:
            self._log.seek(0)
            shutil.copyfileobj(self._log, log)
            log.flush()
            _redirect(log.fileno(), log.fileno())


@contextlib.contextmanager
def capturing_output() -> Iterator[CapturedOutput]:
    with (
        os.fdopen(os.dup(1), "w", errors="backslashreplace") as stdout,
        os.fdopen(os.dup(2), "w", errors="backslashreplace") as stderr,
        tempfile.TemporaryFile("a+", encoding="utf-8", errors="replace") as log,
    ):
        try:
            yield CapturedOutput(stdout, stderr, log)
        finally:
            _redirect(stdout.fileno(), stderr.fileno())


def _redirect(stdout: int, stderr: int) -> None:
    flush_streams()
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):  # a full disk must not hide the error that says so
            stream.flush()
