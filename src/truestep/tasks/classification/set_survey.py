"""The pass over rows that may have several labels each."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence

from truestep.data.columns import Schema
from truestep.data.readers.table import Table, Tally, excerpt, plural
from truestep.data.text.records import Record, read_input
from truestep.errors import UsageError
from truestep.tasks.base import Task
from truestep.tasks.classification.doubts import (
    mismatch_of_placeholders,
    mismatch_of_repeats,
    mismatch_of_texts,
    missing_marks,
    placeholder_warnings,
)
from truestep.tasks.classification.label_sets import SetReader
from truestep.tasks.classification.labels import MULTI_LABEL, PROBLEM_TYPE, LabelCensus, Labels, known_labels
from truestep.tasks.survey import Scan, Survey, count_rows


def survey_sets(task: Task, scan: Scan, separator: str | None) -> Survey:
    """The training data decides the labels, from all its rows whatever the limit."""
    facts, known = scan.training_facts, scan.config and known_labels(scan.config)
    is_models = getattr(scan.config, "problem_type", None) == PROBLEM_TYPE
    names = facts["names"] if facts else known if is_models else None
    separator = separator or (facts and facts["separator"]) or None
    reader = SetReader.of(scan.table, scan.schema, separator, names, scan.limit if facts else None)
    census, used, sizes = LabelCensus(scan.table.name), Counter[str](), Counter[int]()
    repeating: list[Sequence[str]] = []

    def see(number: int, record: Record) -> None:
        own = dict.fromkeys(record.target)
        for text in own:
            census.add(text, record.row)
        if 0 < number <= (scan.limit or number):
            used.update(own.keys())
        sizes[min(len(record.target), 2)] += 1
        if len(own) < len(record.target):
            repeating.append(repeating[0] if repeating else record.target)

    survey = count_rows(scan, functools.partial(_records, task, reader), see, past_limit=facts is None)
    for other in scan.others:
        theirs = SetReader.of(other.table, other.schema, separator or reader.separator, reader.declared or names)
        for record in _records(task, theirs, other.table, other.schema, other.table.new_tally()):
            see(0, record)
    if not census.counts and facts is None:
        raise UsageError(f"{scan.table.name}: no row has any label. Check --label_column.")
    labels = Labels.of(facts) if facts else census.decide(False, reader.declared, known, scan.training)
    census.check(labels)
    own = {"decimal_comma": False, MULTI_LABEL: True, "separator": reader.separator}
    survey.facts = dataclasses.asdict(labels) | own
    survey.shown = {"label_counts": labels.totals(used)}
    if facts is None:
        if not task.settings.asks_for_sets:
            mismatch = mismatch_of_repeats(len(repeating), sizes[2], repeating[0] if repeating else ())
            survey.notes += task.refuse_unless_named(scan.table, mismatch or mismatch_of_texts(census.counts))
        if scan.training and not (reader.declared or names or task.has_former_defaults):
            survey.notes += task.refuse_unless_named(scan.table, mismatch_of_placeholders(census.counts))
        survey.shown |= {"regression": False, MULTI_LABEL: True}
        survey.notes += [*census.notes, *_notes(reader, census, sizes)]
    return survey


def _records(task: Task, reader: SetReader, table: Table, schema: Schema, tally: Tally) -> Iterator[Record]:
    is_missing, skips_marks = missing_marks(table, schema.target), schema.target and not task.has_former_defaults
    for row in table:
        if (labels := reader.read(row, tally)) is None or (skips_marks and labels and all(map(is_missing, labels))):
            tally.add("skipped for having no label", row)
            continue
        if not labels:
            tally.add("kept with none of the labels", row)
        yield Record(row, read_input(row, schema, tally), labels)


def _notes(reader: SetReader, census: LabelCensus, sizes: Counter[int]) -> Iterator[str]:
    yield from [] if reader.declared else placeholder_warnings(census, "For no labels, empty the cell")
    if not sizes[2]:
        yield "Warning: no row has several labels. If cells list them, give --label_separator."
    between = f", with {excerpt(reader.separator)} between them" if reader.separator else ""
    form = ", as vectors of 0 and 1" if reader.places else between
    yield f"multi-label: {sizes[2]:,} of {plural(sizes.total(), 'row')} have several labels{form}."
