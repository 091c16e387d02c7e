"""What every reader gives: rows that know where they came from, and notes on how they were read."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truestep.errors import UsageError

MAX_ROW_CHARACTERS = 10_000_000
SAMPLE_ROWS = 1000  # what detection looks at
SHOWN = 5  # places or names in one message


@dataclass(slots=True)
class Row:
    values: dict[str, Any]  # a JSON row holds only its own keys
    file: str
    line: int  # from 1: where the row starts, or its number in a format without lines
    unit: str = "line"
    images: Any = None  # its RowImages, once marks stand for them in `values`

    @property
    def where(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"

    def error(self, message: str) -> UsageError:
        return UsageError(f"{self.where}: {message}")


class Tally:
    """Counts the rows that something happened to, and remembers the first few."""

    def __init__(self, name_files: bool = False) -> None:
        self.counts: Counter[str] = Counter()
        self._places: defaultdict[str, list[str]] = defaultdict(list)
        self._name_files = name_files

    def add(self, what: str, row: Row) -> None:
        self.counts[what] += 1
        if self.counts[what] <= SHOWN:
            file = f"{Path(row.file).name} " if self._name_files else ""
            self._places[what].append(f"{file}{row.unit} {row.line}")

    def notes(self) -> list[str]:
        return [
            f"{plural(count, 'row')} {what} ({', '.join(self._places[what])}{', ...' if count > SHOWN else ''})."
            for what, count in self.counts.items()
        ]


@dataclass
class Table:
    """Rows that are read afresh, one at a time, on each iteration."""

    name: str
    format: str
    columns: list[str]  # for JSON, the keys seen so far
    read: Callable[[Tally], Iterator[Row]]
    notes: list[str] = field(default_factory=list)  # what was detected
    class_names: dict[str, list[str]] = field(default_factory=dict)  # by column, where the format stores them
    documents: list[Callable[[], Iterator[str]]] = field(default_factory=list)  # each plain text file, in chunks
    files: int = 1
    hint: str = ""  # how it may be misread, for the end of an error about its columns
    _tally: Tally = field(default_factory=Tally)

    def __iter__(self) -> Iterator[Row]:
        self._tally = self.new_tally()
        return self.read(self._tally)

    def new_tally(self) -> Tally:
        return Tally(name_files=self.files > 1)

    @property
    def all_notes(self) -> list[str]:
        """What was detected, and what the latest iteration has counted so far."""
        return self.notes + self._tally.notes()

    @property
    def notices(self) -> list[str]:
        return [f"{self.name}: {note}" for note in self.all_notes]


BLANK = "skipped as blank"


def fold(name: str) -> str:
    """A name without the differences that people do not mean: case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def about(name: str, note: str) -> str:
    """A note on a file, which stays a warning if it is one."""
    return f"Warning: {name}: {note.removeprefix('Warning: ')}" if note.startswith("Warning: ") else f"{name}: {note}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def excerpt(value: Any, limit: int = 60) -> str:
    """A user's value for a message: short, and with control characters spelt out."""
    text = repr(value[: limit + 1] if isinstance(value, str) else value)
    return text if len(text) <= limit else text[:limit] + "..."


def listing(values: Iterable[Any], limit: int = 20) -> str:
    items = list(values)
    return ", ".join(map(excerpt, items[:limit])) + (f" and {len(items) - limit:,} more" if len(items) > limit else "")


def empty(name: str) -> UsageError:
    return UsageError(f"{name} is empty: it has no rows. Check that it is the right file, and was written to its end.")


def too_long(file: str, line: int, remedy: str = "Split it, or check the file's format and line ends.") -> UsageError:
    return UsageError(f"{file}, line {line}: the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. {remedy}")
