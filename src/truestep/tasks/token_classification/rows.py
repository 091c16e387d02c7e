"""Which columns hold words and tags, and their cells, checked."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from truestep.data import columns
from truestep.data.columns import as_list
from truestep.data.readers import names
from truestep.data.readers.conll import SPAN_TAG, are_spans
from truestep.data.readers.table import Row, Table, excerpt, plural
from truestep.data.text.records import read_texts
from truestep.errors import UsageError

_WORD_COLUMNS = (*names.WORDS, *names.TEXTS)


def _lists(table: Table, column: str) -> list[list[Any]]:
    """The first rows' cells, if they are lists."""
    found = list(map(as_list, columns.sample(table, column)))
    return [own for own in found if own] if found and found[0] is not None else []


def word_column(table: Table, stated: Sequence[str]) -> str | None:
    """The column of words: the stated one, or one whose cells are lists of words."""
    if len(stated) > 1:
        raise UsageError("Tags are for one of --text_columns, not a pair. Give one, or another --task.")
    if stated:
        return columns.find_column(table, stated[0], "text_columns")
    for column in columns.all_named(table, _WORD_COLUMNS) + table.columns * (table.format == "conll"):
        words = [word for own in _lists(table, column) for word in own]
        if not any(isinstance(word, str) and word for word in words):
            continue
        is_other = table.format == "conll" and (are_spans(set(words)) or all(map(str.isdecimal, words)))
        if not is_other or len(table.columns) == 1:
            return column
    return None


def tag_column(table: Table, stated: str | None, words: str) -> str | None:
    """The column of tags: the stated one, one with a usual name, or a CoNLL file's last that marks entities."""
    if stated is not None:
        return columns.find_column(table, stated, "label_column")
    if named := [column for column in columns.all_named(table, names.TAGS) if column != words]:
        return named[0]
    others = [column for column in table.columns if column != words and table.format == "conll"]
    spans = [column for column in others if all(map(SPAN_TAG.fullmatch, itertools.chain(*_lists(table, column))))]
    return next(reversed(spans or others), None)


def pair_up(table: Table, words: str, tags: str) -> bool:
    """Whether most of the first rows have a list of tags that is as long as their list of words."""
    lengths = zip(*(map(len, _lists(table, column)) for column in (words, tags)), strict=False)
    same = [own == other for own, other in lengths]
    return 2 * sum(same) > len(same)


def read_words(row: Row, column: str) -> tuple[str, ...]:
    """A cell's words or tags, from a list, or from a text with spaces between them."""
    value = row.values.get(column)
    if (items := as_list(value)) is None:
        items = read_texts(row, (column,))[0].split()
    if not all(isinstance(item, str | int | float) and item == item for item in items):
        raise row.error(f"{excerpt(column)} holds {excerpt(value)}. Give a list of texts or numbers, with no null.")
    texts = tuple(map(str, items))
    read_texts(dataclasses.replace(row, values={column: "".join(texts)}), (column,))  # this refuses a broken character
    return texts


def read_tags(row: Row, column: str, words: int, declared: Sequence[str] | None) -> list[str]:
    """Reads one tag for each word. `declared` are the names that the file has for its numbered tags."""
    tags = [tag.strip() for tag in read_words(row, column)]
    if len(tags) != words or not all(tags):
        raise row.error(
            f"{excerpt(column)} has {plural(sum(map(bool, tags)), 'tag')} for {plural(words, 'word')}. "
            "Give one for each word."
        )
    if not declared:
        return tags
    if unknown := [tag for tag in tags if not (tag.isdecimal() and int(tag) < len(declared))]:
        raise row.error(f"the tag {unknown[0]} is none of the file's {len(declared)} classes. Correct it.")
    return [declared[int(tag)] for tag in tags]
