"""Tokenized examples on disk: flat arrays, written in one pass and then mapped into memory."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from truestep.data.example import IGNORED, Example

_TYPES = {
    "input_ids": "<i4",  # [all tokens]
    "labels": "<i4",  # [all tokens], unless they are the ids themselves
    "token_type_ids": "u1",  # [all tokens]
    "ends": "<i8",  # [examples]
    "lengths": "<i8",  # [examples]
    "weights": "<i8",  # [examples]
    "targets": "<f8",  # [examples]
}
_INDEX = "store.json"


def write_store(folder: Path, examples: Iterable[Example], labels_are_ids: bool = False) -> None:
    """The examples must all have the same fields."""
    digests = {name: xxhash.xxh3_128() for name in _TYPES}
    count = tokens = weight = 0
    integer_targets = False
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb", buffering=1 << 18)) for name in _TYPES}
        for example in examples:
            own_weight = 1 if example.labels is None else np.count_nonzero(example.labels[1:] != IGNORED)
            count, tokens, weight = count + 1, tokens + len(example.input_ids), weight + int(own_weight)
            integer_targets = isinstance(example.target, int)
            fields = {
                "input_ids": example.input_ids,
                "labels": None if labels_are_ids else example.labels,
                "token_type_ids": example.token_type_ids,
                "ends": tokens,
                "lengths": len(example.input_ids),
                "weights": own_weight,
                "targets": example.target,
            }
            for name, value in fields.items():
                if value is not None:
                    content = np.asarray(value, dtype=_TYPES[name]).tobytes()
                    files[name].write(content)
                    digests[name].update(content)
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
        sizes = {name: file.tell() for name, file in files.items()}
    if labels_are_ids:
        digests["labels"] = digests["input_ids"]
    index = {
        "examples": count,
        "tokens": tokens,
        "weight": weight,
        "labels_are_ids": labels_are_ids,
        "integer_targets": integer_targets,
        "sizes": sizes,
        "fingerprint": xxhash.xxh3_128_hexdigest(b"".join(digest.digest() for digest in digests.values())),
    }
    (folder / _INDEX).write_text(json.dumps(index))


class TokenStore:
    """A map-style data set. It pickles as its path."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._index = json.loads((self.path / _INDEX).read_text())
        self.fingerprint: str = self._index["fingerprint"]
        self.total_tokens: int = self._index["tokens"]
        self.total_weight: int = self._index["weight"]
        self._arrays: dict[str, np.ndarray] = {}
        for name, size in self._index["sizes"].items():
            if (self.path / name).stat().st_size != size:
                raise ValueError(f"{self.path / name} is not the size that was written")
            if size:
                self._arrays[name] = np.asarray(np.memmap(self.path / name, _TYPES[name], "r"))
        if self._index["labels_are_ids"] and len(self):
            self._arrays["labels"] = self._arrays["input_ids"]

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenStore, (self.path,)

    def __len__(self) -> int:
        return int(self._index["examples"])

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    @property
    def lengths(self) -> np.ndarray:
        return self._arrays["lengths"]

    @property
    def weights(self) -> np.ndarray:
        """Labelled tokens after the first, or 1 for a classifier's example."""
        return self._arrays["weights"]

    def __getitem__(self, index: int) -> Example:
        end = self._arrays["ends"][index]
        span = slice(end - self.lengths[index], end)
        names = [name for name in ("input_ids", "labels", "token_type_ids") if name in self._arrays]
        fields: dict[str, Any] = {name: self._arrays[name][span].astype(np.int64) for name in names}
        if "targets" in self._arrays:
            fields["target"] = (int if self._index["integer_targets"] else float)(self._arrays["targets"][index])
        return Example(**fields)
