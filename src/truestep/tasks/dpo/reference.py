"""The reference's log-probabilities. It is the model before its first step, so they are computed then, and kept."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from truestep.checkpoint import codec
from truestep.data.example import Example
from truestep.data.readers.table import plural
from truestep.data.store import cache
from truestep.data.store.token_store import write_store
from truestep.errors import Interrupted, UsageError
from truestep.loop import signals
from truestep.loop.state import LoopState
from truestep.loop.steps.examples import ExampleSource
from truestep.loop.steps.planner import Planner

Table = dict[str, np.ndarray]  # "digests" of pairs, sorted, and their "values" as [pairs, 2]
Scores = Iterator[tuple[list[int], Tensor]]  # for each of a rank's passes, its pairs' positions and their [pairs, 2]


class Reference:
    def __init__(
        self, state: LoopState, score: Callable[[Planner, list[Example]], Scores], key: Callable[[], Any] | None
    ) -> None:
        """`score` runs the model on every rank. `key` gives all that decides its results, but for the pairs."""
        self._state, self._score, self._key = state, score, key
        self.table: Table = {"digests": np.empty(0, np.int64), "values": np.empty((0, 2))}

    def of(self, pairs: Sequence[Example]) -> Tensor:
        """The reference's log-probabilities of these pairs' answers, as [pairs, 2]."""
        if self._state.weightless:
            return torch.zeros(len(pairs), 2, dtype=torch.float64)
        return torch.from_numpy(self._values(np.array(list(map(_digest, pairs)))))

    def add(self, table: Table) -> None:
        """Merges a table into the known values. Those stay, so that a run keeps one reference to the last bit."""
        digests, first = np.unique(np.concatenate([self.table["digests"], table["digests"]]), return_index=True)
        self.table = {"digests": digests, "values": np.concatenate([self.table["values"], table["values"]])[first]}

    def precompute(self, source: ExampleSource, planner: Planner, steps: int | None, use: str) -> None:
        """Scores the pairs of the source's first `steps` batches, or of one epoch, while the model is untrained."""
        folder, windows = self._state.folder, list(_first_windows(source, steps))
        digests = [np.array([_digest(source.data[row]) for row in rows]) for rows in windows]
        wanted = np.unique(np.concatenate(digests))
        if self._has(wanted).all():
            return
        key = folder.on_chief(lambda: self._key and cache.digest([self._key(), xxhash.xxh3_128_hexdigest(wanted.data)]))
        if key and (cached := folder.on_chief(lambda: _read(key))):
            self.add(cached)
            return
        missing = [(rows, own) for rows, own in zip(windows, digests, strict=True) if not self._has(own).all()]
        pairs = plural(sum(len(rows) for rows, _ in missing), f"{use} pair")
        self._state.notice(f"Computing the reference's log-probabilities of {pairs}.")
        values = []
        with self._state.display.progress("reference", 0, len(missing)):
            for rows, _ in missing:
                values.append(self._compute(planner, [source.data[row] for row in rows]))
                self._state.display.advance(len(values), len(missing))
        self.add({"digests": np.concatenate([own for _, own in missing]), "values": np.concatenate(values)})
        if key:
            folder.on_chief(lambda: self._write(key, {"digests": wanted, "values": self._values(wanted)}))

    def replace_by(self, planner: Planner, window: list[Example]) -> None:
        """For a stream, whose pairs are not known ahead: scores one window's, and forgets all others."""
        digests, first = np.unique(list(map(_digest, window)), return_index=True)
        self.table = {"digests": digests, "values": self._compute(planner, window, stops=False)[first]}

    def _compute(self, planner: Planner, window: list[Example], *, stops: bool = True) -> np.ndarray:
        """Scores a window in the micro-batches that its step will have, so that both round alike in 16 bits."""
        ranks, values = self._state.ranks, np.zeros((len(window), 2))
        if stops and (number := int(ranks.max([signals.received()])[0])):
            raise Interrupted("A signal stopped the reference's pass. Run the same command to go on.", number)
        for part, found in self._score(planner, window):
            values[part] = found[: len(part)].cpu().numpy()
        return np.reshape(planner.ranks.sum(values.flatten().tolist()), values.shape)

    def _places(self, digests: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.table["digests"], digests).clip(max=len(self.table["digests"]) - 1)

    def _has(self, digests: np.ndarray) -> np.ndarray:
        known = self.table["digests"]
        return known[self._places(digests)] == digests if len(known) else np.zeros(len(digests), bool)

    def _values(self, digests: np.ndarray) -> np.ndarray:
        assert self._has(digests).all(), "the reference has to cover a pair before the model is trained"
        return self.table["values"][self._places(digests)]

    def _write(self, key: str, table: Table) -> None:
        def build(folder: Path) -> dict[str, Any]:
            write_store(folder, [], lambda _: 0)  # an entry like any other for `truestep cache`, without tokens
            return codec.encode(table, "the reference")

        if np.isfinite(table["values"]).all():
            with contextlib.suppress(UsageError):  # a read-only cache. The checkpoints keep them all the same
                cache.cached(key, build)


def _read(key: str) -> Table | None:
    entry = cache.lookup(key)
    return codec.decode(entry[1]) if entry else None


def _digest(pair: Example) -> int:
    content = np.concatenate([pair.extras["ends"], pair.input_ids, pair.labels], dtype="<i8")  # type: ignore[list-item]
    return xxhash.xxh3_64_intdigest(content.data) - 2**63


def _first_windows(source: ExampleSource, steps: int | None) -> Iterator[list[int]]:
    """Yields the rows of each window that holds a pair for the first time."""
    seen, unseen = np.zeros(count := len(getattr(source.data, "lengths", source.data)), bool), count
    for rows in source.rows(steps):
        if new := len({row for row in rows if not seen[row]}):
            seen[rows], unseen = True, unseen - new
            yield rows
        if not unseen:
            return
