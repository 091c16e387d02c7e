"""Keeps standard output for a command's one JSON object."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from truestep.config.as_json import finite_or_null


@contextlib.contextmanager
def stdout_reserved(reserved: bool = True) -> Iterator[None]:
    """Sends to standard error whatever is printed inside, also by native code and child processes."""
    if not reserved:
        yield
        return
    stdout = sys.stdout
    stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(original, 1)
        os.close(original)


def print_json(summary: dict[str, Any]) -> None:
    print(json.dumps(finite_or_null(summary), default=str), flush=True)


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def labelled(notice: str) -> str:
    return notice if notice.startswith("Warning: ") else f"Note: {notice}"
