"""Data that holds its own training, validation and test parts, in a folder's files or in a column, gives only one."""

import dataclasses
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from truestep.data.readers.files import named_format
from truestep.data.readers.table import Row, Table, Tally, excerpt, fold, listing
from truestep.errors import UsageError

_PARTS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["dev", "development", "val", "valid", "validation", "eval", "evaluation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_COLUMNS = ("split", "splits", "set", "subset", "partition", "data_split", "dataset_split")
_MOST_NAMES = 12  # in such a column. One with more holds something else
# For each use, the parts that serve it, the best first.
_SERVING = {"train": ["train"], "validation": ["validation", "test"], "test": ["test", "validation"]}


def _part_in(name: str) -> str:
    """The last part that a file's path or a cell names, as `test` in train_data/test-0001.parquet. Else training."""
    return next((_PARTS[word] for word in reversed(re.findall("[a-z]+", fold(name))) if word in _PARTS), "train")


def _part_for(use: str, found: Collection[str], name: str) -> str | None:
    """None where there is nothing to keep apart."""
    if len(set(found)) < 2:
        return None
    if part := next((part for part in _SERVING[use] if part in found), None):
        return part
    raise UsageError(f"{name} holds validation and test data, and none for training. Name what should be trained on.")


def files_for(use: str, name: str, files: list[str]) -> list[str]:
    root = os.path.commonpath([Path(file).parent for file in files])
    paths = [os.path.relpath(file, root) for file in files]
    # Among documents, testing.md is one more document, unless a file beside it says that they are parts.
    if named_format(files[0]) == "text" and not any(
        re.search("(?<![a-z])train(?![a-z])", fold(each)) for each in paths
    ):
        return files
    parts = list(map(_part_in, paths))
    wanted = _part_for(use, parts, name)
    return [file for file, part in zip(files, parts, strict=True) if wanted in (None, part)]


def rows_for(use: str, table: Table) -> Table:
    for column in (column for column in table.columns if fold(column) in _COLUMNS):
        parts = {name: _part_in(name) for name in {str(row.values.get(column)) for row in table}}
        if len(parts) <= _MOST_NAMES and (wanted := _part_for(use, parts.values(), table.name)):
            kept = {name for name in parts if parts[name] == wanted}
            return _with_rows(table, column, kept, left_out=parts.keys() - kept)
    return table


def _with_rows(table: Table, column: str, kept: set[str], left_out: set[str]) -> Table:
    def read(tally: Tally) -> Iterator[Row]:
        return (row for row in table.read(tally) if str(row.values.get(column)) in kept)

    used = f"only the rows whose {excerpt(column)} is {listing(sorted(kept))} are used"
    note = f"{used}, and not {listing(sorted(left_out))}."
    return dataclasses.replace(table, read=read, notes=[*table.notes, note])
