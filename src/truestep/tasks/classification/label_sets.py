"""Several labels in a row: a list, a cell such as `4,27`, a vector of 0 and 1, or a 0/1 column for each label."""

import ast
import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from typing_extensions import override

from truestep.data.columns import Schema, content_columns
from truestep.data.readers.table import SAMPLE_ROWS, Row, Table, Tally, excerpt, fold, listing
from truestep.errors import UsageError
from truestep.tasks.classification.labels import parse_number, spelt

SEPARATORS = "|;,"  # the first that occurs is taken, since a label may well hold a later one
_MARKS = dict.fromkeys(("1", "true", "yes"), True) | dict.fromkeys(("0", "false", "no"), False)
_BRACKETED = re.compile(r"\[.*\]|\{.*\}|\(.*,.*\)|\(\)", re.DOTALL)
_ITEM = re.compile(r"""(?:np\.str_\()?('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\)?|([^,\s][^,]*)""")
_ROLE = "label "  # with a number, the key of a label's column in a schema's extras


class LabelColumns(Schema):
    """The schema of a table with a column of 0 and 1 for each label. It has no target column."""

    @classmethod
    def of(cls, inputs: Schema, labels: Sequence[str]) -> Self:
        roles = {f"{_ROLE}{number}": column for number, column in enumerate(labels)}
        return cls(inputs.kind, inputs.inputs, None, inputs.extras | roles)

    @property
    @override
    def columns(self) -> tuple[str, ...]:
        return (*self.inputs, *label_columns(self))

    @override
    def describe(self, task: str, table: Table) -> str:
        unused = [column for column in table.columns if column not in (*self.inputs, *self.extras.values())]
        used = f"{task} from {listing(self.inputs)} to the 0/1 columns {listing(label_columns(self))}"
        return used + (f"; not used: {listing(unused)}." if unused else ".")


def label_columns(schema: Schema) -> list[str]:
    return [column for role, column in schema.extras.items() if role.startswith(_ROLE)]


def marked_columns(table: Table) -> tuple[list[str], bool]:
    """The columns whose first rows hold 0 and 1, and whether one of those rows has several 1s.

    A few other cells do not rule a column out, so that they are reported, and no label is lost to a slip.
    """
    found, rows, odd = content_columns(table), [], Counter[str]()
    with contextlib.suppress(UsageError):  # a bad row is the survey's to report, if it is among those in use
        for row in itertools.islice(table, SAMPLE_ROWS):
            rows.append(marks := {column: _mark(row.values.get(column)) for column in found})
            odd.update(column for column, mark in marks.items() if mark and mark not in _MARKS)
            if len(found := [column for column in found if odd[column] <= 5 + len(rows) / 5]) < 2:
                return [], False
    found = [column for column in found if sum(marks[column] in _MARKS for marks in rows) > 4 * odd[column]]
    return found, any(sum(_MARKS.get(marks[column], 0) for column in found) > 1 for marks in rows)


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)  # pandas writes NaN for a missing value


def _mark(value: Any) -> str:
    text = "" if _is_missing(value) else fold(spelt(value) or "")
    return text if text in _MARKS or (number := parse_number(text)) not in (0, 1) else f"{number:.0f}"  # as for 1.000


def is_list(value: Any) -> bool:
    """Whether a cell is a list, also as pandas, NumPy or a database writes one. `[spam]` may be one label."""
    if isinstance(value, str) and _BRACKETED.fullmatch(text := value.strip()):
        return text[0] == "[" and bool(re.fullmatch(r"""\s*(['"].*['"]|-?\d[\d.,\s]*[,\s]\s*[\d.]+|)\s*""", text[1:-1]))
    return isinstance(value, list)


@dataclass(frozen=True)
class SetReader:
    """How one table writes its rows' labels."""

    schema: Schema
    separator: str | None = None
    class_names: Sequence[str] | None = None  # the names that integer labels stand for
    places: Sequence[str] | None = None  # the labels of a vector's places, where cells are vectors
    whole: frozenset[str] = frozenset()  # labels that are known to hold the separator

    @classmethod
    def of(
        cls, table: Table, schema: Schema, separator: str | None, known: Sequence[str] | None, limit: int | None = None
    ) -> Self:
        """`known` are the labels of the training data or of a multi-label model."""
        if (column := schema.target) is None:
            return cls(schema)
        whole, declared = frozenset(map(fold, known or ())), table.class_names.get(column)

        def rows() -> Iterator[Row]:
            return itertools.islice(table, limit)

        cells = (cell for row in rows() if isinstance(cell := row.values.get(column), str) and fold(cell) not in whole)
        own = cls(schema, separator or _separator(cells), None, None, whole)
        width = _vector_width(own._items(row) for row in rows())
        if width == 2 and len(known or ()) > 2 and {"0", "1"} <= whole:  # a few rows, with just those two labels
            width = None
        names = next((each for each in (declared, known) if each and len(each) == width), None)
        places = names or (list(map(str, range(width))) if width else None)
        return cls(schema, own.separator, None if places else declared, places, whole)

    @property
    def declared(self) -> Sequence[str] | None:
        """All labels in their order, where the table tells them."""
        return label_columns(self.schema) or self.places or self.class_names

    def read(self, row: Row, tally: Tally) -> tuple[str, ...] | None:
        """The row's labels, or None if it is unlabelled, which is not the same as having none of them."""
        if columns := label_columns(self.schema):
            return self._of_columns(row, columns, tally)
        if (items := self._items(row)) is None:
            return None
        if self.places:
            items = [name for name, item in zip(self.places, items, strict=False) if _MARKS[item]]
        elif len(items) > len(set(items)) and set(items) <= {"0", "1"}:
            raise row.error(
                f"the label {excerpt(row.values[str(self.schema.target)])} is a vector of 0 and 1, but not every row "
                "has one of that length. Give each row the same number of places."
            )
        return tuple(items)

    def _of_columns(self, row: Row, columns: list[str], tally: Tally) -> tuple[str, ...] | None:
        if all(_is_missing(row.values.get(column)) for column in columns):
            return None
        marks = {column: _mark(row.values.get(column)) for column in columns}
        if odd := next((column for column, mark in marks.items() if mark and mark not in _MARKS), None):
            raise row.error(
                f"{excerpt(odd)} is {excerpt(row.values[odd])}, and a label's column holds 0 or 1. "
                "Correct it, or name the labels' columns with --label_columns."
            )
        if "" in marks.values():
            tally.add("with an empty label column, which is read as 0", row)
        return tuple(column for column, mark in marks.items() if _MARKS.get(mark))

    def _items(self, row: Row) -> list[str] | None:
        cell = row.values.get(str(self.schema.target))
        if _is_missing(cell):
            return None
        items = self._split(cell.strip()) if isinstance(cell, str) else cell if isinstance(cell, list) else [cell]
        for item in items:
            if isinstance(item, list | dict | bytes) or (isinstance(item, float) and not item.is_integer()):
                raise row.error(
                    f"{excerpt(item)} is among the labels, which are names or whole numbers. Correct it. "
                    "If a spreadsheet took a cell such as 4,27 for a number, save that column as text."
                )
        return [text for item in items if not _is_missing(item) and (text := spelt(item, row, self.class_names))]

    def _split(self, cell: str) -> list[Any]:
        if fold(cell) in self.whole:
            return [cell]
        if not _BRACKETED.fullmatch(cell):
            return cell.split(None if self.separator == " " else self.separator) if self.separator else [cell]
        inner = cell[1:-1]
        if re.fullmatch(r"[-\d.,\s]*", inner):  # NumPy writes no commas
            return [_literal(word) for word in re.split(r"[,\s]+", inner) if word]
        if self.separator and self.separator in inner and not re.search("[,'\"]", inner):
            return inner.split(self.separator)
        return [_literal(quoted) if quoted else bare for quoted, bare in _ITEM.findall(inner)]


def _literal(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text


def _separator(cells: Iterable[str]) -> str | None:
    found: set[str] = set()
    for cell in cells:
        if not is_list(cell):
            found.update(each for each in SEPARATORS if each in cell)
            found.update(" " * bool(re.fullmatch(r"\d+( +\d+)+", cell.strip())))
    return next((each for each in f"{SEPARATORS} " if each in found), None)


def _vector_width(rows: Iterable[list[str] | None]) -> int | None:
    widths = set()
    for items in filter(None, rows):
        widths.add(len(items))
        if len(widths) > 1 or len(items) < 2 or not set(items) <= {"0", "1", "true", "false"}:
            return None
    return widths.pop() if widths else None
