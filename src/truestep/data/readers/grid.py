"""From a grid of cells, a CSV file's or a sheet's, to named rows: finds the header, and checks each row's width."""

import itertools
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from truestep.config.job import Reading
from truestep.data.readers import names
from truestep.data.readers.table import BLANK, SAMPLE_ROWS, Row, Table, Tally, empty, fold, listing, plural
from truestep.errors import UsageError

GridRow = tuple[int, list[Any]]  # the line it starts on, and its cells
MAX_TITLE_ROWS = 20
SAMPLE_CHARACTERS = 4_000_000
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|\.\d+)(e[-+]?\d+)?")
_TOTAL = re.compile(r"((grand |sub-? ?)?totals?|sum|average|mean|count|summe|gesamt|totale?|totaal) ?:?")
_AMOUNT = re.compile(r"[-+$€£ ]*[\d.,' ]*\d(e[-+]?\d+)?[%$€£ ]*|=\w+\(.*\)")


def expected_names(settings: Reading) -> frozenset[str]:
    """Cells that mark a row as the header."""
    return names.KNOWN | {fold(name) for name in settings.named_columns if not name.isdecimal()}


def grid_table(path: str, form: str, records: Callable[[Tally], Iterator[GridRow]], settings: Reading) -> Table:
    sample = _sample(records(Tally()), settings.header_line or 0)
    if not sample:
        raise empty(path)
    unit = "row" if form == "xlsx" else "line"
    top = _find_header(path, sample, settings)
    notes = []
    if top is None:
        header_line, header, body = 0, [""] * _usual(len(cells) for _, cells in sample), sample
        notes.append(f"no header, so {unit} {sample[0][0]} is an example and the columns are named by position.")
    else:
        header_line, header, body = sample[top][0], list(map(_text, sample[top][1])), sample[top + 1 :]
        if top:
            title = listing((" ".join(map(_text, cells)).strip() for _, cells in sample[:top]), 3)
            notes.append(f"the header is on {unit} {header_line}; skipped the title above it: {title}.")
        elif settings.header_line is None and expected_names(settings).isdisjoint(map(fold, header)):
            notes.append(f"{unit} {header_line} is read as the header. If it is an example, give --header_line 0.")
    if form == "xlsx":  # a sheet's rows end at their last value
        header += [""] * (max(len(cells) for _, cells in sample) - len(header))
    used = [i for i, name in enumerate(header) if name or any(_text(c[i]) for _, c in body if i < len(c))]
    start, stop, width = used[0], used[-1] + 1, len(header)
    columns = _name_columns(header[start:stop], notes)

    def read(tally: Tally) -> Iterator[Row]:
        for line, cells in records(tally):
            if line <= header_line:
                continue
            if form == "xlsx":
                cells += [""] * (width - len(cells))
            row = Row(dict(zip(columns, cells[start:stop], strict=False)), path, line, unit)
            outside = (start or len(cells) > stop) and not _is_blank(cells[:start] + cells[stop:])
            if _is_blank(cells):
                tally.add(BLANK, row)
            elif form != "xlsx" and (len(cells) < stop or (outside and len(cells) != width)):
                raise row.error(
                    f"the row has {plural(len(cells), 'cell')}, but the table has {plural(stop, 'column')}. "
                    "Add what is missing, or put quotes around a cell that holds the separator or a line "
                    "break. If the file is misread, give --delimiter, --quotechar, --quoting or --header_line."
                )
            elif top is not None and _text(cells[start]) == header[start] and list(map(_text, cells)) == header:
                tally.add("skipped for repeating the header", row)
            else:
                if outside:
                    tally.add("with a value outside the table's columns, which is not used", row)
                yield row

    def without_totals(tally: Tally) -> Iterator[Row]:
        held: list[Row] = []  # a total is known only by ending the table
        for row in read(tally):
            held.append(row)
            if not _is_total(list(row.values.values()), (cells[start:stop] for line, cells in body if line < row.line)):
                yield from held
                held.clear()
        for row in held:
            tally.add("left out as the table's total", row)

    return Table(path, form, columns, read if settings.has_former_defaults else without_totals, notes)


def _is_total(cells: list[Any], above: Iterator[list[Any]]) -> bool:
    """A word such as Total, and beside it only numbers. If they all occur above too, they may be a text's labels."""
    filled = ((position, text) for position, cell in enumerate(cells) if (text := _text(cell)))
    if len(word := next(filled, (0, ""))[1]) > 30 or not _TOTAL.fullmatch(fold(word)):
        return False
    numbers = set(filled)
    seen = {(position, _text(cell)) for row in above for position, cell in enumerate(row)}
    return all(_AMOUNT.fullmatch(fold(text)) for _, text in numbers) and bool(seen) and not numbers <= seen


def _text(cell: Any) -> str:
    return str(cell).strip()


def _is_blank(cells: list[Any]) -> bool:
    return not any(map(_text, cells))


def _usual(counts: Iterator[int]) -> int:
    return Counter(counts).most_common(1)[0][0]


def _sample(records: Iterator[GridRow], header_line: int) -> list[GridRow]:
    sample, size = [], 0
    for line, cells in itertools.islice((r for r in records if not _is_blank(r[1])), SAMPLE_ROWS + header_line):
        sample.append((line, cells))
        size += sum(len(_text(cell)) for cell in cells)
        if size > SAMPLE_CHARACTERS and len(sample) > 2:
            break
    return sample


def _name_columns(header: list[str], notes: list[str]) -> list[str]:
    columns: dict[str, None] = {}
    for position, given in enumerate(header):
        name = given or str(position)
        while name in columns:
            name = f"{name}.{position}"
        if given and name != given:
            notes.append(f"two columns are named {given!r}; the later one is called {name!r} here.")
        columns[name] = None
    return list(columns)


def _find_header(path: str, sample: list[GridRow], settings: Reading) -> int | None:
    """The header's index in the sample."""
    if settings.header_line is not None:
        lines = [line for line, _ in sample]
        if settings.header_line and settings.header_line not in lines:
            raise UsageError(f"{path}: no row starts on line {settings.header_line}. Correct --header_line.")
        return lines.index(settings.header_line) if settings.header_line else None

    rows = [[fold(_text(cell)[:200]) for cell in cells] for _, cells in sample]
    filled = [sum(map(bool, row)) for row in rows]
    usual = max(Counter(filled).items(), key=lambda item: (item[1], item[0]))[0]
    expected = expected_names(settings)
    known = [len(expected.intersection(row)) for row in rows[:MAX_TITLE_ROWS]]
    for index, count in enumerate(known):
        if count >= 2:
            return index
    if known[0] == filled[0] == 1 and len(rows[0]) >= usual:
        return 0  # the only column, or the only one with a name

    # A title has fewer cells than the table. A header may lack one name: that of an index column.
    first = next(
        i for i, count in enumerate(filled) if count >= usual or (1 < count == usual - 1 and len(rows[i]) >= usual)
    )
    verdict = _is_header(rows[first], rows[first + 1 :], expected) if first < MAX_TITLE_ROWS else False
    by_position = settings.named_columns and all(map(str.isdecimal, settings.named_columns))
    if verdict is None and not by_position:
        line, cells = sample[first]
        raise UsageError(
            f"{path}, line {line}: cannot tell whether {listing(cells, 4)} are column names or an example. "
            f"Give --header_line {line} if they are names, or --header_line 0 if the file has no header."
        )
    return first if verdict else None


def _is_header(top: list[str], below: list[list[str]], expected: frozenset[str]) -> bool | None:
    """Whether a row differs from those below it as names differ from values. None if nothing tells."""
    as_names = as_values = numbers_below = as_long = False
    for position, cell in enumerate(top):
        column = [row[position] for row in below if position < len(row) and row[position]]
        if not cell or not column:
            continue
        numeric = all(_NUMBER.fullmatch(value) for value in column)
        if _NUMBER.fullmatch(cell) and not numeric and top == [str(i) for i in range(len(top))]:
            return True  # what pandas writes for columns without names
        recurs = any(row[position : position + 1] == [cell] and row != top for row in below)
        as_values |= recurs or (numeric and bool(_NUMBER.fullmatch(cell)))
        few_kinds = len(column) >= 4 and len(set(column)) * 2 <= len(column)
        words, usual_words = len(cell.split()), statistics.median(len(value.split()) for value in column)
        numbers_below |= numeric
        as_long |= words >= 3 and usual_words >= 3
        as_names |= few_kinds or (words == 1 and usual_words >= 3)
    if as_values:
        return False
    if expected.intersection(top):
        return True
    if any(len(cell) > 60 or len(cell.split()) > 4 or cell.endswith((".", "!")) for cell in top):
        return False
    return True if numbers_below or (as_names and not as_long) else None
