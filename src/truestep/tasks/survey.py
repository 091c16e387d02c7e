"""A pass over the rows without a tokenizer: finds bad input before the slow work, and settles the labels."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from truestep.config.job import DataSettings
from truestep.data.columns import Schema
from truestep.data.readers.sources import glue_task
from truestep.data.readers.table import Table, empty, excerpt, fold
from truestep.data.text.records import EMPTY_TEXT, Record, read_records
from truestep.errors import UsageError
from truestep.tasks.classification.labels import LabelCensus, Labels, parse_number

Progress = Callable[[str, int, int | None], None]  # the stage, how much is done, and of how much
PROGRESS_ROWS = 256


@dataclass
class Survey:
    rows: int  # usable rows, or the lines of plain text
    notes: list[str]
    characters: int = 0  # of plain text
    labels: Labels | None = None
    label_counts: dict[str, int] = field(default_factory=dict)
    decimal_comma: bool = False

    def outline(self, table: Table) -> dict[str, Any]:
        counts = self.label_counts if self.labels and self.labels.names else None
        return {"format": table.format, "rows": self.rows, "columns": table.columns, "label_counts": counts}

    def target(self, record: Record) -> float:
        """A class's index or a regression's value."""
        assert self.labels is not None and record.label is not None
        numeric = self.labels.names is None
        target = parse_number(record.label, self.decimal_comma) if numeric else self.labels.index(record.label)
        if target is None:  # the survey has refused any such label
            raise record.row.error("the file changed while it was read. Start again once it is complete.")
        return target


def survey(
    table: Table,
    schema: Schema,
    settings: DataSettings,
    *,
    limit: int | None = None,
    labels: Labels | None = None,
    known_labels: Sequence[str] | None = None,
    training: bool = True,
    progress: Progress | None = None,
) -> Survey:
    """`labels` are the training data's. Without them they are decided here, from all rows whatever the `limit`."""
    if table.documents and schema.kind == "documents":
        return _survey_text(table)
    classifying = schema.task == "classification"
    tally, census, rows = table.new_tally(), LabelCensus(table.name), 0
    records = read_records(table, schema, tally)
    stage = f"Reading {table.name}"
    used = census.counts
    for rows, record in enumerate(itertools.islice(records, None if classifying and labels is None else limit), 1):
        if record.label is not None:
            census.add(record.label, record.row)
        if rows == limit:
            used = census.counts.copy()
        if progress and rows % PROGRESS_ROWS == 0:
            progress(stage, rows, None)
    if not rows and not tally.counts:
        raise empty(table.name)
    if not rows or tally.counts[EMPTY_TEXT] == rows:
        column = " or ".join(map(excerpt, schema.inputs if rows else schema.columns[-1:]))
        raise UsageError(f"{table.name}: {column} is empty in every row. Fill it in, or name another column.")
    if progress:
        progress(stage, rows, rows)
    result = Survey(min(rows, limit or rows), table.all_notes + tally.notes())
    if classifying:
        if labels is None:
            glue = glue_task(settings)
            regression = True if glue and not glue.classes and settings.regression is None else settings.regression
            declared = table.class_names.get(str(schema.target)) or (glue.classes if glue else None)
            labels = census.decide(regression, declared, known_labels, training)
        census.check(labels)
        counts: Counter[int | None] = Counter()
        for text, count in used.items():
            counts[labels.index(text)] += count
        result.labels, result.decimal_comma = labels, census.decimal_comma
        result.label_counts = {name: counts[index] for index, name in enumerate(labels.names or ())}
        result.notes += census.notes
        if labels.names and len(counts) < len(labels.names) and training:
            result.notes.append(f"the rows in use have {len(counts):,} of {len(labels.names):,} labels.")
        if labels.names and len(labels.names) == 1:
            result.notes.append("every row has the same label, and a classifier needs two.")
        if labels.names is None and schema.kind == "labelled" and fold(record.content[0]) in ("total", "sum"):
            result.notes.append(f"{record.row.unit} {record.row.line} looks like a total, but is read as an example.")
    return result


def _survey_text(table: Table) -> Survey:
    lines = characters = 0
    for document in table.documents:
        chunk = ""
        for chunk in document():
            lines, characters = lines + chunk.count("\n"), characters + len(chunk)
        lines += not chunk.endswith("\n")
    return Survey(lines, list(table.notes), characters)
