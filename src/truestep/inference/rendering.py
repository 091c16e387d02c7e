"""An input row and its results, as a line of JSONL or CSV."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from truestep.config.as_json import finite_or_null
from truestep.errors import UsageError

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@]")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")


def is_csv(output: Path) -> bool:
    if output.suffix.lower() not in (".csv", ".jsonl", ".ndjson"):
        raise UsageError(f"--output_file {output} does not tell its format. End the name with .jsonl or .csv.")
    return output.suffix.lower() == ".csv"


class Renderer:
    def __init__(
        self, output: Path, columns: Sequence[str], results: Sequence[str], notify: Callable[[str], None]
    ) -> None:
        self._is_csv, self._results = is_csv(output), results
        self._names = {column: column for column in columns}
        for column in set(columns) & set(results):
            while self._names[column] in (*columns, *results):
                self._names[column] = f"input_{self._names[column]}"
            notify(f"The input's own column {column!r} is written as {self._names[column]!r}.")

    @property
    def header(self) -> str:
        return _csv_line([*self._names.values(), *self._results]) if self._is_csv else ""

    def line(self, row: Mapping[str, Any], results: Sequence[Any]) -> str:
        if self._is_csv:
            return _csv_line([*map(row.get, self._names), *results])
        values = {self._names[column]: value for column, value in row.items()}
        return _json(values | dict(zip(self._results, results, strict=True))) + "\n"


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=str, allow_nan=False)
    except ValueError:
        return json.dumps(finite_or_null(value), ensure_ascii=False, default=str)


def _csv_line(values: Iterable[Any]) -> str:
    line = io.StringIO()
    # All quoted, or a spreadsheet that also splits at semicolons would find a new cell inside a text.
    csv.writer(line, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow(map(_cell, values))
    return line.getvalue()


def _cell(value: Any) -> str:
    if (value := finite_or_null(value)) is None:
        return ""
    text = _json(value) if isinstance(value, dict | list | bool) else str(value)
    is_formula = _FORMULA.match(unicodedata.normalize("NFKC", text)) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text
