"""Chosen examples of several stores, as one data set."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import xxhash

from truestep.data.example import Example
from truestep.data.store.token_store import TokenStore


@dataclass(frozen=True)
class Part:
    store: TokenStore
    rows: np.ndarray  # the chosen rows of the store
    passes: float = 1.0  # how often an epoch goes over those rows

    @classmethod
    def whole(cls, store: TokenStore) -> Self:
        return cls(store, np.arange(len(store)))

    @property
    def per_epoch(self) -> int:
        return max(round(self.passes * len(self.rows)), 1)


class Mixture:
    """A map-style data set of each example once. `epoch_rows` says which of them an epoch has, and how often."""

    def __init__(self, parts: Mapping[str, Part]) -> None:
        self._named, self._parts = dict(parts), list(parts.values())
        self._starts = np.cumsum([0, *(len(part.rows) for part in self._parts)])
        self.lengths = np.concatenate([part.store.lengths[part.rows] for part in self._parts])
        self.weights = np.concatenate([part.store.weights[part.rows] for part in self._parts])
        self.epoch_size = sum(part.per_epoch for part in self._parts)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Example:
        number = int(np.searchsorted(self._starts, index, "right")) - 1
        part = self._parts[number]
        return part.store[part.rows[index - self._starts[number]]]

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128()
        for part in self._parts:
            digest.update(f"{part.store.fingerprint} {part.per_epoch}".encode() + part.rows.astype("<i8").tobytes())
        return digest.hexdigest()

    @functools.cached_property
    def image_groups(self) -> np.ndarray | None:
        groups = [own[part.rows] for part in self._parts if (own := part.store.image_groups) is not None]
        return np.concatenate(groups) if groups else None

    @property
    def parts(self) -> dict[str, "Mixture"]:
        """Each store's examples as a data set of their own, which an evaluation also scores separately."""
        return {name: Mixture({name: part}) for name, part in self._named.items()} if len(self._parts) > 1 else {}

    def epoch_rows(self, epoch: int, seed: int, shuffle: bool) -> np.ndarray:
        """An epoch's rows. Each part goes on where the last epoch stopped, so half passes alternate halves."""
        chosen = []
        for number, part in enumerate(self._parts):
            size = len(part.rows)
            draws = np.random.PCG64([seed, number, 1]).random_raw(size) if shuffle else np.arange(size)
            places = np.arange(epoch * part.per_epoch, (epoch + 1) * part.per_epoch) % size
            chosen.append(self._starts[number] + np.argsort(draws, kind="stable")[places])
        return np.concatenate(chosen)


Examples = TokenStore | Mixture


def join(names: Sequence[str], parts: Sequence[Part]) -> Examples | None:
    """Joins the parts. One whole store is returned as it is, so that its runs keep their fingerprint and order."""
    named = {name: part for name, part in zip(names, parts, strict=True) if len(part.rows) and part.passes}
    if len(named) == 1 and (part := next(iter(named.values()))).passes == 1 and len(part.rows) == len(part.store):
        return part.store
    return Mixture(named) if named else None
