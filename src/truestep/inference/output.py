"""The output file. It only ever grows, by whole rows in input order, and a stopped job goes on where it was.

Each row is first appended to a journal beside it, as soon as it is finished. Going on replays the journal, and
checks the output against it. The journal is removed when the job is complete.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from truestep.errors import TruestepError, UsageError


class Result(NamedTuple):
    row: int
    line: str
    value: Any = 0.0  # what metrics need of it: a number, or a few in a list


def journal_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.unfinished")


def refuse_existing(output: Path) -> None:
    is_blank = output.is_file() and not output.stat().st_size
    if os.path.lexists(output) and not is_blank and not journal_of(output).exists():
        raise UsageError(f"{output} exists, and truestep never replaces an output. Name a new file, or remove it.")


class Output:
    def __init__(self, path: Path, header: str, identity: dict[str, Any]) -> None:
        """Opens the output, or resumes it if `identity`, which is all that decides the rows, is unchanged."""
        self.path = path
        self.values: list[Any] = []  # what metrics need of each row that is written
        self.waiting: dict[int, Result] = {}  # finished, but an earlier row is not yet
        refuse_existing(path)
        with contextlib.ExitStack() as files:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                self._journal = files.enter_context(journal_of(path).open("a+b"))
                self._lock()
                self._file = files.enter_context(path.open("a+b"))
            except OSError as error:
                raise UsageError(f"Cannot write {path}: {error.strerror}. Name another --output_file.") from None
            with self._writing():
                self._replay(header, json.loads(json.dumps(identity)))
            self._files = files.pop_all()

    def add(self, results: list[Result]) -> None:
        with self._writing():
            self._record(results)
            self._file.write(b"".join(self._in_order(results)))
            self._file.flush()

    def close(self, *, complete: bool) -> None:
        with self._writing(), self._files:
            if complete:
                os.fsync(self._file.fileno())
                journal_of(self.path).unlink()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another job is writing {self.path}. Wait for it, or name another file.") from None
        except OSError:  # some network filesystems have no locks
            pass

    def _replay(self, header: str, identity: dict[str, Any]) -> None:
        self._journal.seek(0)
        self._file.seek(0)
        entries = self._entries()
        stored = next(entries, None)
        if stored != identity and not self.path.stat().st_size:  # nothing is written, so this job may start afresh
            self._journal.truncate(0)
            self._record([identity])
            entries = iter(())
        elif stored != identity:
            changed = [name for name in identity if not isinstance(stored, dict) or stored.get(name) != identity[name]]
            raise UsageError(
                f"{self.path} is the start of another job: the {' and the '.join(changed)} changed. "
                "Run that job's command to finish it, or name a new file."
            )
        self._confirm(_encode(header))
        for entry in entries:
            self._confirm(b"".join(self._in_order([Result(*entry)])))
        if self._file.read(1):
            raise self._edited()
        self._file.flush()

    def _entries(self) -> Iterator[Any]:
        """The journal's entries. A last line that a kill has cut short is removed from it."""
        while line := self._journal.readline():
            if not line.endswith(b"\n"):
                self._journal.truncate(self._journal.tell() - len(line))
                return
            try:
                yield json.loads(line)
            except ValueError:
                raise UsageError(f"{journal_of(self.path)} is damaged. Name a new --output_file.") from None

    def _confirm(self, expected: bytes) -> None:
        found = self._file.read(len(expected))
        if not expected.startswith(found):
            raise self._edited()
        if missing := expected[len(found) :]:
            self._file.write(missing)

    def _edited(self) -> UsageError:
        return UsageError(f"{self.path} was changed after its job stopped. Move it away, and it is written again.")

    def _record(self, entries: Iterable[Any]) -> None:
        self._journal.write("".join(json.dumps(entry) + "\n" for entry in entries).encode())
        self._journal.flush()

    def _in_order(self, results: list[Result]) -> Iterator[bytes]:
        self.waiting.update((result.row, result) for result in results)
        while result := self.waiting.pop(len(self.values), None):
            self.values.append(result.value)
            yield _encode(result.line)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Its rows are kept, and the same command resumes."
            raise TruestepError(f"Could not write {self.path}: {error.strerror}. {remedy}") from None


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a column that is only passed on may hold half a character
