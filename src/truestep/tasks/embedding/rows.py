"""Rows of an anchor, its positive and any hard negatives, or of two texts and a score."""

import re
from collections.abc import Sequence

from truestep.data import columns
from truestep.data.columns import Schema, UnclearTask
from truestep.data.readers import names
from truestep.data.readers.table import Row, Table, Tally, excerpt, fold, listing
from truestep.data.text.records import Record, is_blank, read_texts
from truestep.errors import UsageError
from truestep.tasks.classification.labels import parse_number

ANCHORS = ("anchor", "query", "question")
POSITIVES = ("positive", "pos", "positive_passage", "positive_text")
_NEGATIVE = re.compile(r"(hard[_ ])?neg(ative)?s?([_ ]passage|[_ ]text)?[_ ]?\d*")
_SCORES = ("score", "similarity", "similarity_score", *names.SURE_LABELS)


def holds_texts(table: Table, column: str) -> bool:
    values = columns.sample(table, column)
    return any(_number(value) is None for value in values)


def choose_columns(table: Table, stated: Sequence[str], score: str | None, *, finds_marks: bool = True) -> Schema:
    score = score and columns.find_column(table, score, "score_column")
    anchor, positive = columns.named(table, ANCHORS), columns.named(table, POSITIVES)
    content = [column for column in columns.content_columns(table) if column != score]
    if stated:
        texts = [columns.find_column(table, name, "text_columns") for name in stated]
    elif anchor and positive:
        texts = [anchor, positive, *(column for column in table.columns if _NEGATIVE.fullmatch(fold(column)))]
    else:
        known = (found for pair in names.TEXT_PAIRS if len(found := columns.all_named(table, pair)) == 2)
        texts = next(known, []) or [column for column in content if holds_texts(table, column)]
        if len(texts) > 2 and table.columns[0] != "0":  # only without a header does the order say which is which
            texts = []
    if len(texts) < 2:
        raise UnclearTask(
            f"{table.name}: which of {listing(table.columns)} are the texts? Give --text_columns: the anchor's, the "
            "positive's, and any negatives'."
        )
    if score is None and len(texts) == 2 and texts != [anchor, positive]:
        numbers = [column for column in content if column not in texts and not holds_texts(table, column)]
        score = columns.named(table, _SCORES) or (numbers[0] if len(numbers) == 1 and numbers[0].isdecimal() else None)
    if score is None and len(texts) == 2 and finds_marks:
        score = _column_of_marks(table, [column for column in content if column not in texts])
    if score is not None and len(texts) > 2:
        raise UsageError(f"{table.name}: a score is for two texts, and there are {len(texts)}. Give --text_columns.")
    return Schema("related texts", tuple(texts), score)


def _column_of_marks(table: Table, others: list[str]) -> str | None:
    """A column that says yes or no of each pair. Without it, the pairs marked no would be learned as positives."""
    marks = [column for column in others if not holds_texts(table, column)]
    marks = [column for column in marks if {_number(row.values.get(column)) for row in table} - {None} == {0, 1}]
    named = [column for column in marks if fold(column) in (*_SCORES, *names.LABELS)]
    if len(found := named or marks) > 1:
        raise UnclearTask(f"{table.name}: which of {listing(found)} says whether a pair matches? Give --score_column.")
    return next(iter(found), None)


def read_row(row: Row, schema: Schema, tally: Tally) -> Record:
    """Its content has a text for each sequence."""
    texts = []
    for place, column in enumerate(schema.inputs):
        if place >= 2 and row.values.get(column) is None:
            continue
        own = [text for text in _texts_in(row, column) if text.strip()]
        if place < 2 and not own:
            raise row.error(f"{excerpt(column)} is empty. Fill it in, or remove the row.")
        if place < 2 and len(own) > 1:
            tally.add(f"with several texts in {excerpt(column)}, of which the first is used", row)
        texts += own[:1] if place < 2 else own
    if schema.target is None:
        return Record(row, [(text,) for text in texts])
    if is_blank(row, schema.target) or (score := _number(row.values.get(schema.target))) is None:
        found = excerpt(row.values.get(schema.target))
        raise row.error(f"{excerpt(schema.target)} holds {found}. Give a number that is higher for more alike texts.")
    return Record(row, [(text,) for text in texts], score)


def _texts_in(row: Row, column: str) -> list[str]:
    listed = columns.as_list(row.values.get(column))
    if listed is None or not all(isinstance(each, str) for each in listed):
        return list(read_texts(row, (column,)))
    return listed


def _number(value: object) -> float | None:
    if (text := str(value).strip().lower()) in ("true", "false"):
        return float(text == "true")
    return parse_number(text, decimal_comma="," in text)
