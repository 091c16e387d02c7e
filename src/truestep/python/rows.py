"""Data that is in memory, as a source of rows like any file."""

import dataclasses
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from truestep.data.readers import names
from truestep.data.readers.files import named_format
from truestep.data.readers.sources import Source, class_names_of, undecoded
from truestep.data.readers.table import Row, Table, Tally, excerpt, fold, listing
from truestep.errors import UsageError

_FORMS = "Give a list of dicts, a DataFrame, a datasets.Dataset or a file's path."
_IMAGES_ADDRESS = re.compile(r"(<PIL\.[\w.]+ image mode=\S+ size=\w+) at 0x\w+")  # `image_stamps` has their content
_LONGEST_VECTOR = 2**14  # a longer one of floats is a sound, and stays an array


def is_path(data: Any) -> bool:
    """Or several. Strings in a list are texts, unless the first is a file or is named like one."""
    if isinstance(data, list | tuple) and data and isinstance(first := data[0], str):
        return os.path.isfile(first) or (len(first.split()) == 1 and bool(named_format(first)))  # noqa: PTH113
    return isinstance(data[0] if isinstance(data, list | tuple) and data else data, str | os.PathLike)


def sources_of(argument: str, data: Any, classes: Sequence[str] | None) -> dict[str, Source]:
    """By name. `classes` are the loaded model's, which the labels 0, 1... stand for."""
    if not (isinstance(data, Mapping) and data and all(map(_is_table, data.values()))):
        return {argument: _source(argument, data, classes)}
    if argument != "eval_data":
        raise UsageError(f"{argument} has the parts {listing(data)}. Give one, such as data[{next(iter(data))!r}].")
    return {str(name): _source(str(name), own, classes) for name, own in data.items()}


def _is_table(data: Any) -> bool:
    """And not a column."""
    is_rows = isinstance(data, list | tuple) and data and isinstance(data[0], Mapping) and "role" not in data[0]
    return bool(is_rows) or hasattr(data, "column_names") or hasattr(data, "columns")


def _is_a(data: Any, library: str, name: str) -> bool:
    return library in sys.modules and isinstance(data, getattr(sys.modules[library], name))


def _source(name: str, data: Any, classes: Sequence[str] | None) -> Source:
    rows = _GivenRows(name, _indexable(name, data))
    if not len(rows.data):
        raise UsageError(f"{name} is empty: it has no rows.")
    declared = class_names_of(data) if _is_a(data, "datasets", "Dataset") else {}
    columns, digest = rows.outline()
    for column in (column for column in columns if classes and fold(column) in names.SURE_LABELS):
        if column not in declared and all(_is_index(row.get(column), len(classes or ())) for row in rows):
            declared[column] = list(classes or ())
    return Source(name, [], [digest, declared], _Opener(rows, columns, declared))


def _indexable(name: str, data: Any) -> Any:
    if _is_a(data, "datasets", "Dataset"):
        return data if data.format["type"] == "custom" else undecoded(data)
    if _is_a(data, "pandas", "DataFrame"):
        if len(twice := data.columns[data.columns.duplicated()]):
            raise UsageError(f"{name} has two columns named {excerpt(twice[0])}. Drop or rename one.")
        return data.astype(object).where(data.notna(), None).to_dict("records")
    if _is_a(data, "pandas", "Series"):
        return data.tolist()
    if hasattr(data, "__arrow_c_stream__"):  # Arrow's own tables, and those of Polars
        import pyarrow

        return pyarrow.table(data).to_pylist()
    if isinstance(data, Mapping):
        sizes = {column: len(own) if _is_sequence(own) else None for column, own in data.items()}
        if None in sizes.values() or len(set(sizes.values())) > 1:
            raise UsageError(f"{name} is a dict, but not of columns of one length: {excerpt(sizes, 200)}. {_FORMS}")
        return [dict(zip(data, values, strict=True)) for values in zip(*data.values(), strict=True)]
    if not _is_sequence(data):
        raise UsageError(f"{name} is a {type(data).__name__}, which has no length or cannot be indexed. {_FORMS}")
    return data


def _is_sequence(data: Any) -> bool:
    return hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, str | bytes)


def _is_index(value: Any, classes: int) -> bool:
    if isinstance(value, list):
        return all(_is_index(each, classes) for each in value)
    return value is None or (type(value) is int and 0 <= value < classes)


@dataclasses.dataclass(frozen=True)
class _GivenRows:
    name: str
    data: Any

    def __iter__(self) -> Iterator[dict[str, Any]]:
        is_plain = self._is_arrow
        rows = self.data if is_plain else (self.data[index] for index in range(len(self.data)))
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping | str):
                raise UsageError(
                    f"{self.name}, index {index}: the row is a {type(row).__name__}. Give each row as a dict, such as "
                    "{'text': ..., 'label': ...}. For images or audio, use `truestep.hf.Trainer`."
                )
            yield {"text": row} if isinstance(row, str) else dict(row) if is_plain else _as_in_json(row)

    @property
    def _is_arrow(self) -> bool:
        return _is_a(self.data, "datasets", "Dataset") and self.data.format["type"] is None

    def outline(self) -> tuple[list[str], str]:
        """The columns, and a digest of the content for the token cache."""
        digest = xxhash.xxh3_128()
        if self._is_arrow:
            digest.update(repr(self.data.features).encode())
            for table in self.data.with_format("arrow").iter(1000):
                for batch in table.to_batches():
                    digest.update(batch.serialize())
            return list(self.data.column_names), digest.hexdigest()
        columns: dict[str, Any] = {}
        for row in self:
            columns |= row
            digest.update(_IMAGES_ADDRESS.sub(r"\1", repr(row)).encode())
        return list(columns), digest.hexdigest()


@dataclasses.dataclass(frozen=True)
class _Opener:
    rows: _GivenRows
    columns: list[str]
    classes: dict[str, list[str]]

    def __call__(self) -> Table:
        def read(tally: Tally) -> Iterator[Row]:
            return (Row(values, self.rows.name, index, "index") for index, values in enumerate(self.rows))

        return Table(self.rows.name, "dataset", list(self.columns), read, class_names=self.classes)


def _as_in_json(value: Any) -> Any:
    """But an image or a sound stays what it is, to be refused as one."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _as_in_json(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if _is_a(value, "torch", "Tensor"):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, np.ndarray) and (value.ndim > 1 or (value.dtype.kind == "f" and value.size > _LONGEST_VECTOR)):
        return value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [item if type(item) is int else _as_in_json(item) for item in value]
    return None if "pandas" in sys.modules and value is sys.modules["pandas"].NA else value
