"""JSON Lines, a JSON array, or objects one after another: streamed, and with each value's own type."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from truestep.data.readers import names
from truestep.data.readers.decoding import TextFile
from truestep.data.readers.table import (
    BLANK,
    MAX_ROW_CHARACTERS,
    SAMPLE_ROWS,
    Row,
    Table,
    Tally,
    empty,
    excerpt,
    fold,
    too_long,
)
from truestep.errors import UsageError

MAX_DEPTH = 64
MAX_KEYS = 10_000
_SPACE = re.compile(r"\s*")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError(f"the key {excerpt(Counter(key for key, _ in pairs).most_common(1)[0][0])} appears twice")
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, strict=False)


def read_json(file: TextFile, form: str) -> Table:
    head = file.head().lstrip()
    first, _, rest = head.partition("\n")
    # A whole object on the first line, or a broken one with another below it.
    by_line = head.startswith("{") and (first.rstrip().endswith("}") or rest.startswith("{"))
    by_line |= form == "jsonl" and not head.startswith("[")
    by_line &= not first.rstrip().endswith(("{", "["))

    def values(tally: Tally) -> Iterator[tuple[int, Any]]:
        return _lines(file, tally) if by_line else _JsonStream(file).values()

    notes = []
    start = list(itertools.islice(values(Tally()), 2))
    wrapper = _wrapper_key(start[0][1]) if len(start) == 1 else None
    if len(start) == 1 and _holds_columns(start[0][1]):
        raise UsageError(f'{file.path} holds columns, not rows. Save one object a row (in pandas, orient="records").')
    if wrapper is not None:
        notes.append(f"the rows are the list under {excerpt(wrapper)}.")
    columns: list[str] = []
    spelling: dict[str, str] = {}

    def read(tally: Tally) -> Iterator[Row]:
        items = values(tally) if wrapper is None else enumerate(start[0][1][wrapper], 1)
        for line, value in items:
            row = Row(value, file.path, line, "line" if wrapper is None else "row")
            if not isinstance(value, dict):
                raise row.error(f'a row must be an object, such as {{"text": "..."}}, not {excerpt(value)}.')
            if not value:
                tally.add(BLANK, row)
                continue
            if not spelling.keys() >= value.keys():
                _add_columns(row, columns, spelling)
            row.values = {spelling[key]: item for key, item in value.items()}
            if len(row.values) < len(value):
                raise row.error("two keys spell one column's name, in different case or spacing. Rename one.")
            yield row

    if not sum(1 for _ in itertools.islice(read(Tally()), SAMPLE_ROWS)):
        raise empty(file.path)
    return Table(file.path, "jsonl" if by_line else "json", columns, read, notes)


def _add_columns(row: Row, columns: list[str], spelling: dict[str, str]) -> None:
    """A new key is a new column, unless it respells one that its row lacks."""
    if len(spelling) + len(row.values) > MAX_KEYS:
        raise row.error(f"the rows have over {MAX_KEYS:,} different keys, the limit. Give all rows the same keys.")
    absent = {fold(column): column for column in columns if column not in row.values}
    for key in row.values:
        if key not in spelling:
            spelling[key] = absent.pop(fold(key), key)
            if spelling[key] == key:
                columns.append(key)


def _holds_columns(value: Any) -> bool:
    """Whether a file is like {"text": ["a", "b"], "label": [0, 1]}, or the same with row numbers as keys."""
    columns = [item for key, item in value.items() if fold(key) in names.KNOWN] if isinstance(value, dict) else []
    columns = [item for item in columns if not (isinstance(item, dict) and {"role", "from"} & item.keys())]  # a turn
    cells = [list(item.values()) if isinstance(item, dict) else item for item in columns]
    return all(isinstance(c, list) for c in cells) and any(isinstance(cell, str) for c in cells for cell in c[:1])


def _wrapper_key(value: Any) -> str | None:
    """The key of the rows in a file like {"version": 1, "data": [...]}."""
    if not isinstance(value, dict) or any(fold(key) in names.KNOWN for key in value):
        return None
    lists = [key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
    return lists[0] if len(lists) == 1 and not {"role", "from"} & value[lists[0]][0].keys() else None


def _lines(file: TextFile, tally: Tally) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file.lines(), 1):
        if line.isspace():
            tally.add(BLANK, Row({}, file.path, number))
            continue
        try:
            value = parse_json(line.lstrip("\ufeff"))  # files joined by cat keep their marks
        except (ValueError, RecursionError) as error:
            raise _broken(file.path, number, error) from None
        yield number, value


def parse_json(text: str) -> Any:
    """Raises ValueError for a broken text, and RecursionError for one nested past the limit."""
    value = _DECODER.decode(text)
    _check_depth(value, text)
    return value


def _check_depth(value: Any, source: str) -> None:
    if source.count("[") + source.count("{") <= MAX_DEPTH:
        return
    level = [value]
    for _ in range(MAX_DEPTH):
        children = itertools.chain.from_iterable(item.values() if isinstance(item, dict) else item for item in level)
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise RecursionError


def _broken(path: str, line: int, error: Exception) -> UsageError:
    if isinstance(error, RecursionError):
        return UsageError(f"{path}, line {line}: the JSON is nested over {MAX_DEPTH} deep, the limit. Flatten the row.")
    cause = str(error)
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20].strip()
        cause = f"{error.msg.removesuffix(' at').removesuffix(' starting')}, near {excerpt(near)}"
    return UsageError(f"{path}, line {line}: not valid JSON ({cause}). Repair or remove it.")


class _JsonStream:
    """Feeds the standard decoder one element at a time, so that an array need not fit in memory."""

    def __init__(self, file: TextFile) -> None:
        self._path, self._chunks = file.path, file.chunks()
        self._buffer, self._position, self._line = "", 0, 1

    def values(self) -> Iterator[tuple[int, Any]]:
        if self._peek() != "[":
            while self._peek():
                yield self._line, self._value()
            return
        self._advance(self._position + 1)
        while self._peek() != "]":
            yield self._line, self._value()
            if self._peek() == ",":
                self._advance(self._position + 1)
            elif self._peek() != "]":
                raise _broken(self._path, self._line, ValueError("a comma or the closing ] is missing"))
        self._advance(self._position + 1)
        if self._peek():
            raise _broken(self._path, self._line, ValueError("more follows the array; each row must be an object"))

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _fill(self) -> bool:
        """Doubles what is unread, so that a long row is parsed only a few times."""
        unread = self._buffer[self._position :]
        more = "".join(itertools.islice(self._chunks, 1 + (len(unread) >> 16)))
        if more:
            self._buffer, self._position = unread + more, 0
        return bool(more)

    def _peek(self) -> str:
        while True:
            space = _SPACE.match(self._buffer, self._position)
            self._advance(space.end() if space else self._position)
            if self._position < len(self._buffer) or not self._fill():
                return self._buffer[self._position : self._position + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
                _check_depth(value, self._buffer[self._position : end])
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if cut_short and len(self._buffer) - self._position > MAX_ROW_CHARACTERS:
                    raise too_long(self._path, self._line, "Save the rows as JSON Lines, or as one array.") from None
                if cut_short and self._fill():
                    continue
                self._advance(error.pos)
                raise _broken(self._path, self._line, error) from None
            except (ValueError, RecursionError) as error:
                raise _broken(self._path, self._line, error) from None
            if end - self._position > MAX_ROW_CHARACTERS:
                raise too_long(self._path, self._line)
            self._advance(end)
            return value
