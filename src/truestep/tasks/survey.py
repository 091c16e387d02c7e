"""A pass over the rows without a tokenizer."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from truestep.data.columns import Schema
from truestep.data.readers.table import Table, Tally, empty, excerpt
from truestep.data.text.records import EMPTY_TEXT, Record
from truestep.errors import UsageError

T = TypeVar("T")
OnProgress = Callable[[str, int, int | None], None]  # the stage, how much is done, and of how much
_PROGRESS_ROWS = 256


@dataclass(frozen=True)
class Scan:
    """One split, about to be read."""

    table: Table
    schema: Schema
    limit: int | None  # the most examples to use
    training: bool
    training_facts: dict[str, Any] | None = None  # the training survey's facts, if this split follows it
    config: Any = None  # the model's config, if a model is named
    progress: OnProgress | None = None
    others: Sequence["Scan"] = ()  # the other training files, for a task that surveys them together

    def counted(self, stage: str, items: Iterable[T], total: int | None, size: Any = None) -> Iterator[T]:
        """Yields the items and shows the progress, to which each adds `size(item)`, or else 1."""
        done = 0
        for item in items:
            done += size(item) if size else 1
            if self.progress and (size or done % _PROGRESS_ROWS == 0):
                self.progress(f"{stage} {self.table.name}", done, total)
            yield item
        if self.progress:
            self.progress(f"{stage} {self.table.name}", done, total or done)


@dataclass
class Survey:
    rows: int  # usable rows, or the lines of plain text
    notes: list[str]
    records: Callable[[], Iterable[Record]] = list
    facts: dict[str, Any] = field(default_factory=dict)  # JSON that the task's trial and evaluation data get
    shown: dict[str, Any] = field(default_factory=dict)  # further figures for `truestep data`

    def outline(self, table: Table) -> dict[str, Any]:
        return {"format": table.format, "rows": self.rows, "columns": table.columns, "label_counts": None} | self.shown


def count_rows(
    scan: Scan,
    read: Callable[[Table, Schema, Tally], Iterator[Record]],
    see: Callable[[int, Record], None] | None = None,
    *,
    past_limit: bool = False,
) -> Survey:
    """Counts the usable rows, and refuses a table without any. `see` gets each record and its number from 1."""
    table, schema, rows = scan.table, scan.schema, 0
    records = itertools.islice(read(table, schema, tally := table.new_tally()), None if past_limit else scan.limit)
    for rows, record in enumerate(scan.counted("Reading", records, None), 1):
        if see:
            see(rows, record)
    if not rows and not tally.counts:
        raise empty(table.name)
    if not rows or tally.counts[EMPTY_TEXT] == rows:
        column = " or ".join(map(excerpt, schema.inputs if rows else schema.columns[-1:]))
        raise UsageError(f"{table.name}: {column} is empty in every row. Fill it in, or name another column.")
    rows = min(rows, scan.limit or rows)

    def again() -> Iterator[Record]:
        return scan.counted("Tokenizing", itertools.islice(read(table, schema, table.new_tally()), scan.limit), rows)

    return Survey(rows, table.all_notes + tally.notes(), again)
