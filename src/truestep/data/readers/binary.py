"""Parquet files and Excel workbooks."""

import contextlib
import itertools
import json
import warnings
from collections.abc import Iterator
from typing import Any

from truestep.config.job import Reading
from truestep.data.readers.decoding import CHUNK, open_bytes
from truestep.data.readers.grid import GridRow, grid_table
from truestep.data.readers.table import SAMPLE_ROWS, Row, Table, Tally, excerpt, listing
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


def read_workbook(path: str, settings: Reading) -> Table:
    def filled_rows(sheet: Any) -> tuple[bool, bool]:
        sample = itertools.islice(_cells(sheet), SAMPLE_ROWS)
        counts = [count for _, cells in sample if (count := sum(cell != "" for cell in cells))]
        return sum(count > 1 for count in counts) > 1, len(counts) > 1

    with _workbook(path) as book:
        sheets = [sheet.title for sheet in book.worksheets]
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"] or book.worksheets
        name = settings.sheet_name or max(visible, key=filled_rows).title
    if name not in sheets:
        raise UsageError(f"{path} has no sheet {name!r}. Give --sheet_name one of {listing(sheets)}.")

    def records(tally: Tally) -> Iterator[GridRow]:
        with _workbook(path) as book:
            yield from _cells(book[name])

    table = grid_table(path, "xlsx", records, settings)
    if len(sheets) > 1 and not settings.sheet_name:
        table.notes.insert(0, f"read only the sheet {excerpt(name)} of {listing(sheets)}. --sheet_name picks another.")
    return table
