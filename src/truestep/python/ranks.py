"""Runs a call on ranks of its own: python -m truestep.python.ranks FOLDER.

They are fresh processes that get the call by value. So they never import the caller's script, and know its classes
all the same. What the chief shows goes back through a file, since a notebook does not show what a child prints.
"""

import contextlib
import io
import json
import os
import pickle
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
from typing_extensions import override

from truestep.config.job import Job
from truestep.errors import UsageError, Wording, in_wording
from truestep.launch.environment import read_placement
from truestep.launch.failures import report
from truestep.launch.ranks import supervise

_CALL, _SHOWN, _RESULT = "call", "shown", "result"


def run_on_ranks(
    job: Job, notices: list[str], callbacks: Sequence[Any], wording: Wording, variables: Mapping[str, str]
) -> dict[str, Any]:
    """The run's summary. Each callback gets the attributes that the chief's copy has changed."""
    from truestep.loop.record.display import Display

    display = Display(sys.stdout)
    paths = {"PYTHONPATH": os.pathsep.join(os.fspath(path) or "." for path in sys.path)}
    with tempfile.TemporaryDirectory(prefix="truestep-") as name:  # private to this user, so its pickles are ours
        folder = Path(name)
        with (folder / _CALL).open("wb") as file:
            pickle.dump((wording, notices, display.has_bar), file)
            for what, value in (("The data", job), ("A callback", list(callbacks))):
                try:
                    cloudpickle.dump(value, file)
                except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
                    raise UsageError(
                        f"{what} cannot be sent to the run's processes: {error}. "
                        "Leave that out of it. A callback can open what it needs in `on_start`."
                    ) from error
        with _showing(folder / _SHOWN, display):
            command, ranks = [sys.executable, "-P", "-m", __name__, name], job.layout.num_processes or 1
            cause = supervise(command, ranks, max_restarts=job.run.max_restarts, variables=paths | dict(variables))
        summary, attributes = pickle.loads((folder / _RESULT).read_bytes()) if (folder / _RESULT).exists() else ({}, [])
    for callback, theirs in zip(callbacks, attributes, strict=False):
        for name, value in theirs.items():
            _update(callback, name, pickle.loads(value))
    if cause:
        raise cause.as_error()
    return summary


def _update(callback: Any, name: str, value: Any) -> None:
    """A list or a dict in place, since the caller may hold it too."""
    own = vars(callback).get(name)
    if type(own) is type(value) is list:
        own[:] = value
    elif type(own) is type(value) is dict:
        own.clear()
        own.update(value)
    else:
        vars(callback)[name] = value


@contextlib.contextmanager
def _showing(path: Path, display: Any) -> Iterator[None]:
    ended = threading.Event()

    def follow() -> None:
        with path.open(encoding="utf-8") as file, display.mirroring() as draw:
            rest, is_last = "", False
            while not is_last:
                is_last = ended.wait(0.1)
                *lines, rest = (rest + file.read()).split("\n")
                for event in map(json.loads, lines):
                    sys.stdout.write(event) if isinstance(event, str) else draw(event)
                sys.stdout.flush()

    path.touch()
    (thread := threading.Thread(target=follow, name="display")).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


class _Relay(io.TextIOBase):
    """The chief's standard output."""

    def __init__(self, path: Path, has_bar: bool) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
        self.draw_bar = self._send if has_bar else None

    @override
    def write(self, text: str) -> int:
        self._send(text)
        return len(text)

    def _send(self, event: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk must not keep the run from saving on another
            os.write(self._descriptor, f"{json.dumps(event)}\n".encode())


def _attributes(callback: Any, before: Mapping[str, bytes]) -> dict[str, bytes]:
    """Those that have changed, by plain pickle: a class that came back by value would replace the caller's own."""
    found = {}
    for name, value in vars(callback).items():
        with contextlib.suppress(Exception):  # any object's __reduce__ may refuse
            found[name] = pickle.dumps(value)
    return {name: value for name, value in found.items() if value != before.get(name)}


def _serve(folder: Path) -> int:
    placement = read_placement()
    is_chief, summary, callbacks = placement is None or placement.rank == 0, {}, []
    try:
        from truestep.loop import signals

        signals.install()  # before the slow imports, so that a signal during them only asks for a stop
        from truestep.jobs.train import train

        with (folder / _CALL).open("rb") as file:
            (wording, notices, has_bar), job, callbacks = (pickle.load(file) for _ in range(3))
        stream: Any = _Relay(folder / _SHOWN, has_bar) if is_chief else None
        at_first = [_attributes(callback, {}) for callback in callbacks]
        try:
            with in_wording(wording):
                summary = train(job, notices, quiet=False, callbacks=callbacks, stream=stream)
        finally:
            if is_chief:
                (folder / f"{_RESULT}.draft").write_bytes(
                    pickle.dumps((summary, list(map(_attributes, callbacks, at_first))))
                )
                (folder / f"{_RESULT}.draft").replace(folder / _RESULT)
    except (Exception, KeyboardInterrupt) as error:
        return report(error)
    return 0


if __name__ == "__main__":
    sys.exit(_serve(Path(sys.argv[1])))
