"""Parquet files and Excel workbooks."""

import contextlib
import dataclasses
import itertools
import json
import warnings
from collections.abc import Iterator
from typing import Any

from truestep.config.job import Reading
from truestep.data.readers.decoding import CHUNK, open_bytes
from truestep.data.readers.grid import GridRow, grid_table
from truestep.data.readers.held_apart import names_for
from truestep.data.readers.internals import merged_downwards
from truestep.data.readers.table import SAMPLE_ROWS, Row, Table, Tally, fold, listing
from truestep.errors import UsageError


@contextlib.contextmanager
def _reading(path: str, kind: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # a damaged file fails anywhere in these parsers, with any type
        raise UsageError(f"{path} is not a readable {kind} ({error}). Save or copy it again.") from None


def read_parquet(path: str) -> Table:
    from pyarrow import parquet

    def read(tally: Tally) -> Iterator[Row]:
        with open_bytes(path) as content, _reading(path, "Parquet file"):
            batches = parquet.ParquetFile(content, buffer_size=CHUNK, pre_buffer=False).iter_batches(batch_size=256)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, values in enumerate(rows, 1):
                yield Row(values, path, number, "row")

    with open_bytes(path) as content, _reading(path, "Parquet file"):
        schema = parquet.ParquetFile(content).schema_arrow
        # The datasets library keeps a ClassLabel's names here, also those of a list's items.
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    kinds = {name: kind[0] if isinstance(kind, list) else kind.get("feature", kind) for name, kind in features.items()}
    classes = {name: kind["names"] for name, kind in kinds.items() if "names" in kind}
    return Table(path, "parquet", schema.names, read, class_names=classes)


@contextlib.contextmanager
def _workbook(path: str) -> Iterator[Any]:
    import openpyxl

    with open_bytes(path) as content, _reading(path, "xlsx workbook"):
        with warnings.catch_warnings(action="ignore"):  # about styles, which do not matter here
            book = openpyxl.load_workbook(content, read_only=True, data_only=True)
        with contextlib.closing(book):
            yield book


def _cells(sheet: Any) -> Iterator[GridRow]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some writers state them wrongly, which would cut rows off
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        yield number, [unescape(cell) if isinstance(cell, str) else "" if cell is None else cell for cell in cells]


def _unmerged(rows: Iterator[GridRow], merged: dict[tuple[int, int], int]) -> Iterator[GridRow]:
    """A file has a merged cell's value only in its first row, and it holds for each row with a value of its own."""
    spans: dict[int, tuple[int, Any]] = {}  # by column: the last row, and the value
    for number, cells in rows:
        if any(cell != "" for cell in cells):
            for column, (last, value) in spans.items():
                if number <= last:
                    cells.extend([""] * (column - len(cells)))
                    cells[column - 1] = value
        spans |= {n: (merged[number, n], cell) for n, cell in enumerate(cells, 1) if (number, n) in merged}
        yield number, cells


def _read_sheet(path: str, book: Any, name: str, settings: Reading) -> Table:
    merged = {} if settings.has_former_defaults else merged_downwards(book[name])

    def records(tally: Tally) -> Iterator[GridRow]:
        with _workbook(path) as again:
            yield from _unmerged(_cells(again[name]), merged) if merged else _cells(again[name])

    return grid_table(path, "xlsx", records, settings)


def read_workbook(path: str, settings: Reading) -> Table:
    def filled_rows(sheet: Any) -> tuple[bool, bool]:
        sample = itertools.islice(_cells(sheet), SAMPLE_ROWS)
        counts = [count for _, cells in sample if (count := sum(cell != "" for cell in cells))]
        return sum(count > 1 for count in counts) > 1, len(counts) > 1

    with _workbook(path) as book:
        sheets = [sheet.title for sheet in book.worksheets]
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"] or book.worksheets
        if (stated := settings.sheet_name) and stated not in sheets:
            raise UsageError(f"{path} has no sheet {stated!r}. Give --sheet_name one of {listing(sheets)}.")
        filled = {} if stated else {sheet.title: filled_rows(sheet) for sheet in visible}
        names = [name for name in filled if filled[name] == max(filled.values())] or [str(stated)]
        if settings.has_former_defaults:
            names = names[:1]
        elif settings.use:  # a sheet named train comes before one that only names no part, such as a legend
            names = sorted(names_for(settings.use, path, names), key=lambda name: fold(name) != "train")
        first, *others = names
        tables = {first: (table := _read_sheet(path, book, first, settings))}
        for name in others:
            with contextlib.suppress(UsageError):  # a sheet without a clear header is not one more of the table's
                other = _read_sheet(path, book, name, settings)
                if sorted(map(fold, other.columns)) == sorted(map(fold, table.columns)):
                    tables[name] = other
    if len(sheets) > 1 and not stated:
        which = f"only the sheet {listing(tables)}" if len(tables) == 1 else f"the sheets {listing(tables)}"
        table.notes.insert(0, f"read {which} of {listing(sheets)}. --sheet_name picks another.")

    def read(tally: Tally) -> Iterator[Row]:
        spelling = {fold(column): column for column in table.columns}
        for name, own in tables.items():
            for row in own.read(tally):
                values = {spelling[fold(column)]: value for column, value in row.values.items()}
                yield Row(values, path, row.line, f"sheet {name!r}, row")

    return dataclasses.replace(table, read=read) if len(tables) > 1 else table
