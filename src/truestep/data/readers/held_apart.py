"""Data that holds its own training, validation and test parts, in a folder's files or in a column, gives only one."""

import dataclasses
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from truestep.data.readers.table import Row, Table, Tally, excerpt, fold, listing

_PARTS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["dev", "development", "val", "valid", "validation", "eval", "evaluation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_COLUMNS = ("split", "splits", "set", "subset", "partition", "data_split", "dataset_split")
_MOST_NAMES = 12  # in such a column. One with more holds something else
# For each use, the parts that serve it, the best first.
_SERVING = {"train": ["train"], "validation": ["validation", "test"], "test": ["test", "validation"]}


def _part_in(name: str) -> str | None:
    """The last part that a file's path or a cell names, as `test` in train_data/test-0001.parquet."""
    return next((_PARTS[word] for word in reversed(re.findall("[a-z]+", fold(name))) if word in _PARTS), None)


def _parts_for(use: str, found: Collection[str | None]) -> set[str | None] | None:
    """None where there is nothing to keep apart. What names no part is for training."""
    if len(set(found) - {None}) < 2:
        return None
    return {"train", None} if use == "train" else {next(part for part in _SERVING[use] if part in found)}


def files_for(use: str, files: list[str]) -> list[str]:
    root = os.path.commonpath([Path(file).parent for file in files])
    parts = [_part_in(os.path.relpath(file, root)) for file in files]
    wanted = _parts_for(use, parts)
    return [file for file, part in zip(files, parts, strict=True) if wanted is None or part in wanted] or files


def rows_for(use: str, table: Table) -> Table:
    for column in (column for column in table.columns if fold(column) in _COLUMNS):
        parts = {name: _part_in(name) for name in {str(row.values.get(column)) for row in table}}
        wanted = _parts_for(use, parts.values()) if len(parts) <= _MOST_NAMES else None
        if wanted and (kept := {name for name in parts if parts[name] in wanted}):
            return _with_rows(table, column, kept, left_out=parts.keys() - kept)
    return table


def _with_rows(table: Table, column: str, kept: set[str], left_out: set[str]) -> Table:
    def read(tally: Tally) -> Iterator[Row]:
        return (row for row in table.read(tally) if str(row.values.get(column)) in kept)

    used = f"only the rows whose {excerpt(column)} is {listing(sorted(kept))} are used"
    note = f"{used}, and not {listing(sorted(left_out))}."
    return dataclasses.replace(table, read=read, notes=[*table.notes, note])
