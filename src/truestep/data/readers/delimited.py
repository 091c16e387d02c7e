"""CSV and TSV: detects the separator and the meaning of quotes, and leaves the parsing to the csv module."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from truestep.config.job import Reading
from truestep.data.readers.decoding import TextFile
from truestep.data.readers.grid import MAX_TITLE_ROWS, GridRow, expected_names, grid_table
from truestep.data.readers.label_lines import is_marked, may_be_label_lines, read_label_lines
from truestep.data.readers.quotes import SINGLE_QUOTES, enclosed_in, has_single_quotes, stated_quote
from truestep.data.readers.table import MAX_ROW_CHARACTERS, Row, Table, Tally, fold, too_long
from truestep.errors import UsageError

DELIMITERS = "\t;,|"  # the earlier wins a tie: a file with semicolons may have a decimal comma in every row


def read_delimited(file: TextFile, form: str, settings: Reading) -> Table:
    if settings.delimiter != " " or settings.quoting or settings.quotechar:
        return _read_cells(file, form, settings)
    # Between spaces, only the whole file tells a table from lines of a label and a text.
    may_be_lines = may_be_label_lines(file, settings)
    try:
        table = _read_cells(file, form, settings)
        for _ in table:
            pass
    except UsageError as error:
        if may_be_lines:
            return read_label_lines(file, settings)
        raise UsageError(f"{error} To be read as `LABEL text`, each line must start with its label.") from None
    has_names = settings.named_columns or not all(map(str.isdecimal, table.columns))
    cells_are_words = len(table.columns) > 2 and (is_marked(file.head()) or not has_names)
    return read_label_lines(file, settings) if may_be_lines and cells_are_words else table


def _read_cells(file: TextFile, form: str, settings: Reading) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS + 1))
    head, quote = file.head(), stated_quote(settings)
    usual = "\t" if form == "tsv" else ","
    hint = re.match(r"sep=(.)[\r\n]", head)  # Excel's
    delimiter = _stated(settings.delimiter) or (hint[1] if hint else _find_delimiter(head, usual, quote, settings))
    if delimiter == quote:
        raise UsageError(f"{file.path}: {quote!r} cannot both separate and enclose cells. Correct --quotechar.")
    notes = [] if delimiter == usual or settings.delimiter else [f"the cells are separated by {delimiter!r}."]

    quoting = True if settings.quotechar else settings.quoting
    if quoting is None:
        quoting, note = _find_quoting(file, delimiter, head) if delimiter in "\t|" else (True, None)
        notes += [note] if note else []
    bare = enclosed_in(quote).sub("x", head) if quoting else head
    padded = delimiter not in " \t" and delimiter + " " in bare and not re.search(re.escape(delimiter) + r"\S", bare)
    if padded and bare.lstrip().partition("\n")[0].count(delimiter):
        notes.append("the space after each separator is not part of the cell.")
    else:
        padded = False
    dialect = {
        "delimiter": delimiter,
        "quotechar": quote,
        "quoting": csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        "skipinitialspace": padded,
    }
    form = "tsv" if delimiter == "\t" else "csv"
    is_stated = settings.quotechar or settings.quoting is False
    # Separators inside single quotes can hide the true one, and leave a single column.
    edges = delimiter if delimiter in bare.lstrip().partition("\n")[0] else DELIMITERS
    advice = ""
    if not is_stated and has_single_quotes(bare, edges):
        notes.append(SINGLE_QUOTES)
        advice = f" Also, {SINGLE_QUOTES}"
    try:
        table = grid_table(file.path, form, lambda tally: _records(file, dialect, tally, bool(hint)), settings)
    except UsageError as error:
        raise UsageError(f"{error}{advice}") from None
    table.notes[:0], table.hint = notes, advice
    return table


def _stated(delimiter: str | None) -> str | None:
    if delimiter in ("tab", "\\t"):
        return "\t"
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise UsageError(f"--delimiter cannot be {delimiter!r}. Give one character, such as ';', or the word tab.")
    return delimiter


def _records(file: TextFile, dialect: dict[str, Any], tally: Tally, skip_first: bool = False) -> Iterator[GridRow]:
    start, size, last = 1, 0, ""
    quote = dialect.get("quotechar", '"')
    name = "a double quote" if quote == '"' else f"the quote {quote}"

    def lines() -> Iterator[str]:
        nonlocal size, last
        for last in file.lines():
            size += len(last)
            if size > MAX_ROW_CHARACTERS:
                raise too_long(file.path, start, f"Look for {name} that is never closed.")
            yield last

    reader = csv.reader(lines(), strict=True, **dialect)
    try:
        for cells in reader:
            if reader.line_num > start:
                tally.add("with a line break inside quotes", Row({}, file.path, start))
                if last.endswith("\r\n") and any("\r\n" in cell for cell in cells):
                    cells = [cell.replace("\r\n", "\n") for cell in cells]
                    tally.add("with such a break read as LF, not CRLF", Row({}, file.path, start))
            if not (skip_first and start == 1):
                yield start, cells
            start, size = reader.line_num + 1, 0
    except csv.Error as error:
        raise UsageError(
            f"{file.path}, line {start}: a cell opens with {name} but does not close with one ({error}). "
            f"Close it and write quotes inside it as {quote * 2}, or give --quoting false if quotes are plain text "
            "here, or --quotechar if another mark encloses cells."
        ) from None


def _split(head: str, delimiter: str, quote: str | None) -> list[list[str]]:
    reader = csv.reader(io.StringIO(head, newline=""), delimiter=delimiter, quotechar=quote)
    return list(itertools.islice((cells for cells in reader if any(map(str.strip, cells))), 200))


def _find_delimiter(head: str, usual: str, quote: str, settings: Reading) -> str:
    """The one that lays bare a header, or else cuts most rows into the same number of cells."""
    expected = expected_names(settings)

    def merit(delimiter: str, quoting: bool) -> tuple[bool, float]:
        rows = _split(head, delimiter, quote if quoting and quote != delimiter else None)
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        share = max(widths.values(), default=0) / max(len(rows), 1)
        named = any(
            len(expected.intersection(fold(cell[:200]) for cell in cells)) >= (2 if index else 1) and len(cells) > 1
            for index, cells in enumerate(rows[:MAX_TITLE_ROWS])
        )
        return named, share

    if fold(head.lstrip()[:200].partition("\n")[0]).strip(quote) in expected:
        return usual  # a single column
    merits = {d: max(merit(d, quoting) for quoting in ((True, False) if d in "\t|" else (True,))) for d in DELIMITERS}
    best = max(merits, key=merits.__getitem__)
    return best if merits[best] > (False, 0.5) else usual


def _find_quoting(file: TextFile, delimiter: str, head: str) -> tuple[bool, str | None]:
    """Some programs quote a TSV's cells and others write them raw. Only the whole file tells which."""
    as_text = False, "double quotes are kept as text. If they enclose cells, give --quoting true."
    as_quotes = True, "double quotes around cells are removed. If they are text, give --quoting false."
    widths = Counter(len(cells) for cells in _split(head, delimiter, quote=None) if len(cells) > 1)
    width = max(widths, key=widths.__getitem__, default=1)
    opens = spans = stray = needed = False
    lines, quoted, enclosed = 0, Counter[int](), enclosed_in('"')
    for line in file.lines():
        lines += not line.isspace()
        if '"' not in line:
            continue
        cells = line.rstrip("\r\n").split(delimiter)
        spans |= len(cells) != width
        for position, cell in enumerate(cells):
            opens |= cell.startswith('"')
            if enclosed.fullmatch(cell):
                quoted[position] += 1
                needed |= '"' in cell[1:-1] or "," in cell  # Excel quotes a comma even between tabs
            elif '"' in cell:
                stray = True
    if not opens:
        return False, None
    if spans or (stray and width == 1):  # a cell may hold the separator or a line break
        return as_quotes if _parses_as_quoted(file, delimiter) else as_text
    whole_column = any(count >= max(lines - 1, 2) for count in quoted.values())
    return as_quotes if not stray and (needed or whole_column) else as_text


def _parses_as_quoted(file: TextFile, delimiter: str) -> bool:
    try:
        for _ in _records(file, {"delimiter": delimiter}, Tally()):
            pass
    except UsageError:
        return False
    return True
