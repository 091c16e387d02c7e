"""Data that holds its own training, validation and test parts, in files, sheets or a column, gives only one."""

import dataclasses
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from truestep.data.readers.table import Row, Table, Tally, excerpt, fold, listing
from truestep.errors import UsageError

_PARTS = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["dev", "development", "val", "valid", "validation", "eval", "evaluation"], "validation"),
    **dict.fromkeys(["devset", "valset", "validset", "validationset", "evalset"], "validation"),
    **dict.fromkeys(["test", "testing", "testset", "testa", "testb", "holdout", "heldout"], "test"),
}
_FILLERS = {"data", "dataset", "set", "split", "part", "of"}  # test_set and test-0-of-4 say no more than test does
_COLUMNS = ("split", "splits", "set", "subset", "partition", "data_split", "dataset_split")
_MOST_NAMES = 12  # in such a column. One with more holds something else
# For each use, the parts that serve it, the best first.
_SERVING = {"train": ["train"], "validation": ["validation", "test"], "test": ["test", "validation"]}


def _words(name: str) -> list[str]:
    return re.findall("[a-z]+", re.sub("(hold|held)[-_ ]out", r"\1out", fold(name)))


def _part_in(name: str) -> str | None:
    """The last part that a name holds, as `test` in train_data/test-0001.parquet."""
    return next((_PARTS[word] for word in reversed(_words(name)) if word in _PARTS), None)


def _topic(name: str) -> str:
    """What a name says besides a part."""
    return " ".join(word for word in _words(name) if word not in _PARTS and word not in _FILLERS)


def _parts(names: Collection[str]) -> dict[str, str]:
    """A name such as web_dev is a topic's, unless one beside it is for training. What names no part is for training."""
    pieces = {name: re.split(r"[/.]", name) for name in names}
    plain = {name: _part_in(" ".join(piece for piece in own if not _topic(piece))) for name, own in pieces.items()}
    held_topics = {_topic(name) for name in names if _part_in(name) not in (None, "train")}
    has_training = any(
        _part_in(name) == "train" and (plain[name] or "training" not in _words(name) or _topic(name) in held_topics)
        for name in names
    )
    return {name: (_part_in(name) if has_training else plain[name]) or "train" for name in names}


def names_for(use: str, whole: str, names: Collection[str]) -> list[str]:
    """Those of the names that serve the use. `whole` is the folder or the file that has them."""
    parts = _parts(names)
    if len(found := set(parts.values())) < 2:
        return list(names)
    if wanted := next((part for part in _SERVING[use] if part in found), None):
        return [name for name in names if parts[name] == wanted]
    raise UsageError(f"{whole} holds validation and test data, and none for training. Name what should be trained on.")


def files_for(use: str, name: str, files: list[str], *, are_documents: bool) -> list[str]:
    root = os.path.commonpath([Path(file).parent for file in files])
    paths = {os.path.relpath(file, root): file for file in files}
    # Among documents, testing.md is one more document, unless a file beside it says that they are parts.
    if are_documents and not any("train" in _words(path) for path in paths):
        return files
    return [paths[path] for path in names_for(use, name, paths)]


def rows_for(use: str, table: Table) -> Table:
    for column in (column for column in table.columns if fold(column) in _COLUMNS):
        names = {str(row.values.get(column)) for row in table}
        if len(names) <= _MOST_NAMES and (kept := set(names_for(use, table.name, names))) != names:
            return _with_rows(table, column, kept, left_out=names - kept)
    return table


def _with_rows(table: Table, column: str, kept: set[str], left_out: set[str]) -> Table:
    def read(tally: Tally) -> Iterator[Row]:
        return (row for row in table.read(tally) if str(row.values.get(column)) in kept)

    used = f"only the rows whose {excerpt(column)} is {listing(sorted(kept))} are used"
    note = f"{used}, and not {listing(sorted(left_out))}."
    return dataclasses.replace(table, read=read, notes=[*table.notes, note])
