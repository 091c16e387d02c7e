"""Tokenized examples on disk: flat arrays, written in one pass and then mapped into memory."""

import collections
import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from typing_extensions import override

from truestep.data.example import GROUP, Example
from truestep.data.store.images import NOTES, images_from, noting_images

# A run's identity holds a hash over all of these, in this order. So a new field goes into `Example.extras`.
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


@dataclass
class _Ledger:
    """Turns examples into the bytes of each array, and keeps their totals and their fingerprint."""

    weigh: Callable[[Example], int]
    types: dict[str, str] = field(default_factory=_TYPES.copy)
    digests: dict[str, Any] = field(default_factory=dict)
    totals: collections.Counter[str] = field(default_factory=collections.Counter)
    integer_targets: bool = False
    labels_are_ids: bool = False

    def add(self, example: Example) -> dict[str, bytes]:
        totals, weight, self.integer_targets = self.totals, self.weigh(example), isinstance(example.target, int)
        if not totals:
            self.labels_are_ids = example.labels is example.input_ids
        totals.update(examples=1, tokens=len(example.input_ids), weight=weight)
        fields = {
            "input_ids": example.input_ids,
            "labels": None if self.labels_are_ids else example.labels,
            "token_type_ids": example.token_type_ids,
            "ends": totals["tokens"],
            "lengths": len(example.input_ids),
            "weights": weight,
            "targets": example.target,
        }
        for name, values in example.extras.items():
            totals[f"extra-{name}"] += len(values)
            fields |= {f"extra-{name}": values, f"ends-{name}": totals[f"extra-{name}"]}
            self.types |= {f"extra-{name}": values.dtype.str, f"ends-{name}": "<i8"}
        contents = {}
        for name, value in fields.items():
            if value is not None:
                contents[name] = np.asarray(value, dtype=self.types[name]).tobytes()
                if name not in self.digests:
                    self.digests[name] = xxhash.xxh3_128()
                self.digests[name].update(contents[name])
        return contents

    def fingerprint(self) -> str:
        names = ["input_ids" if name == "labels" and self.labels_are_ids else name for name in self.types]
        names = [name for name in names if not name.endswith(f"-{NOTES}")]  # images may move, and their ids tell them
        return xxhash.xxh3_128_hexdigest(b"".join(self.digests.get(name, xxhash.xxh3_128()).digest() for name in names))


def write_store(
    folder: Path, examples: Iterable[Example], weigh: Callable[[Example], int], *, with_images: bool = False
) -> None:
    """Writes the examples into the folder. They must all have the same fields."""
    ledger, files = _Ledger(weigh), {}
    if with_images:
        ledger.types["input_ids"], examples = "<i8", noting_images(examples, folder)
    with contextlib.ExitStack() as stack:
        for example in examples:
            for name, content in ledger.add(example).items():
                if name not in files:
                    files[name] = stack.enter_context((folder / name).open("wb", buffering=1 << 18))
                files[name].write(content)
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
        sizes = {name: file.tell() for name, file in files.items()}
    index = {
        **{name: ledger.totals[name] for name in ("examples", "tokens", "weight")},
        "types": ledger.types,
        "labels_are_ids": ledger.labels_are_ids,
        "integer_targets": ledger.integer_targets,
        "sizes": sizes,
        "fingerprint": ledger.fingerprint(),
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
                self._arrays[name] = np.asarray(np.memmap(self.path / name, self._index["types"][name], "r"))
        if self._index["labels_are_ids"] and len(self):
            self._arrays["labels"] = self._arrays["input_ids"]

    @override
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
        return self._arrays["weights"]

    @property
    def classes(self) -> np.ndarray:
        """Each example's class, or all 0 where the targets are no classes."""
        return (
            self._arrays["targets"].astype(np.int64)
            if self._index["integer_targets"]
            else np.zeros(len(self), np.int64)
        )

    @property
    def image_groups(self) -> np.ndarray | None:
        """In a store with images: a number for each example, which those with the same first image share."""
        return self._arrays[f"extra-{GROUP}"] if f"ends-{NOTES}" in self._arrays else None

    def digests(self, seed: int = 0) -> np.ndarray:
        """A hash for each example: of its group if it has one, or else of its tokens."""
        names = (f"extra-{GROUP}", f"ends-{GROUP}") if f"ends-{GROUP}" in self._arrays else ("input_ids", "ends")
        ids, ends = self._arrays[names[0]], self._arrays[names[1]].tolist()
        spans = map(slice, [0, *ends], ends)
        return np.fromiter((xxhash.xxh3_64_intdigest(ids[span].data, seed) for span in spans), np.uint64, len(self))

    def __getitem__(self, index: int) -> Example:
        end = self._arrays["ends"][index]
        span = slice(end - self.lengths[index], end)
        names = [name for name in ("input_ids", "labels", "token_type_ids") if name in self._arrays]
        fields: dict[str, Any] = {name: self._arrays[name][span].astype(np.int64) for name in names}
        if "targets" in self._arrays:
            fields["target"] = (int if self._index["integer_targets"] else float)(self._arrays["targets"][index])
        for name in (name.removeprefix("ends-") for name in self._arrays if name.startswith("ends-")):
            ends, values = self._arrays[f"ends-{name}"], self._arrays.get(f"extra-{name}", np.empty(0))
            fields.setdefault("extras", {})[name] = values[ends[index - 1] if index else 0 : ends[index]].copy()
        if NOTES in fields.get("extras", ()):
            fields["images"] = images_from(fields["extras"].pop(NOTES), self.path)
        return Example(**fields)
