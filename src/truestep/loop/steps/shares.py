"""Loads one rank's share of each window. Nothing here talks to other ranks, so it can run in a worker process."""

import collections
import dataclasses
import itertools
import numbers
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, Dataset, IterableDataset
from typing_extensions import override

from truestep.data.batching.order import Order
from truestep.data.batching.plan import Limits, plan
from truestep.data.batching.seeds import seed_generators, seed_of
from truestep.data.batching.window import UNNAMED, MicroBatch
from truestep.data.example import Example
from truestep.data.store.mixture import Mixture
from truestep.errors import TrialError
from truestep.loop import signals
from truestep.loop.trial import Trial


@dataclass
class Share:
    micro_batches: list[MicroBatch] = field(default_factory=list)
    weights: dict[str, float] = field(default_factory=dict)
    tokens: int = 0
    computed_tokens: int = 0  # where that is fewer
    largest: int = 0  # tokens, or else examples, in the largest micro-batch that could be cut finer
    spare: list[Any] = field(default_factory=list)  # one example to make a filler from, if there is any
    ends_epoch: bool = True
    digest: str = ""  # of a shared stream's window, to see that the ranks read the same one


@dataclass(frozen=True)
class ShareLoader:
    trial: Trial
    data: Any
    batch_size: int
    limits: Limits
    seed: int
    shuffle: bool
    rank: int
    ranks: int
    lockstep: bool
    workers: int

    def shares(self, epoch: int, skip: int) -> Iterator[Share]:
        """An epoch's shares, from its window `skip` on."""
        windows: Any = _Stream(self, epoch, skip) if is_stream(self.data) else _Indexed(self, epoch, skip)
        if not self.workers:
            return iter(windows)
        loader = DataLoader(
            windows,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=1 if is_stream(self.data) else self.workers,  # a stream has one reader
            multiprocessing_context="fork",  # a trial holds engines, which cannot be pickled
            worker_init_fn=_ignore_stop_signals,
        )
        return iter(loader)

    def epoch_rows(self, epoch: int) -> np.ndarray | None:
        """The rows that the epoch's positions stand for, where they are not the data's in turn."""
        return self.data.epoch_rows(epoch, self.seed, self.shuffle) if isinstance(self.data, Mixture) else None

    def window_rows(self, steps: int | None) -> Iterator[list[int]]:
        """Of the first `steps` windows, or of one epoch."""
        order = Order(epoch_size(self.data), self.batch_size, self.seed, self.shuffle)
        for step in range(steps or order.steps_per_epoch):
            if step % order.steps_per_epoch == 0:
                mixed = self.epoch_rows(step // order.steps_per_epoch)
            places = order.window(step + 1)[1]
            yield places if mixed is None else mixed[places].tolist()

    def share(self, lengths: list[int], load: Callable[[int], Any], place: tuple[int, int], *, alone: bool) -> Share:
        """Of a window whose examples `load` gives by position. `alone`: all of them are this rank's."""
        parts = self.assign(lengths, alone=alone)
        sizes = [[lengths[position] for position in part] for part in parts]
        share = self._assemble([[load(position) for position in part] for part in parts], sizes, place)
        counts_tokens = hasattr(self.data, "lengths") and not is_stream(self.data)
        return dataclasses.replace(share, tokens=sum(map(sum, sizes)) if counts_tokens else 0)

    def assign(self, lengths: Sequence[int], *, alone: bool) -> list[list[int]]:
        parts = plan(lengths, 1 if alone else self.ranks, self.limits, lockstep=self.lockstep)
        return [sorted(part) for part in parts[0 if alone else self.rank] if part]

    def forward_passes(
        self, examples: list[Any], collate: Callable[[list[Any]], Any]
    ) -> Iterator[tuple[list[int], MicroBatch]]:
        """This rank's micro-batches as a step would have them, each with its positions. One without keeps in step."""
        lengths = [len(example.input_ids) for example in examples]
        for part in map(sorted, plan(lengths, self.ranks, self.limits, lockstep=self.lockstep)[self.rank]):
            yield part, MicroBatch(collate([examples[position] for position in part or [0]]), len(part))

    def largest(self, sizes: list[list[int]]) -> int:
        """See Share."""
        costs = (max(each) * len(each) if self.limits.padded else sum(each) for each in sizes if len(each) > 1)
        return max(costs, default=0)

    def _assemble(self, parts: list[list[Any]], sizes: list[list[int]], place: tuple[int, int]) -> Share:
        weights: collections.Counter[str] = collections.Counter()
        share = Share(largest=self.largest(sizes), spare=parts[-1][-1:] if parts else [])
        for index, examples in enumerate(parts):
            for example in examples:
                weights.update(self._weigh(example))
            seed_generators(self.seed, "collate", *place, self.rank, index)
            share.micro_batches.append(MicroBatch(self.trial.collate(examples), len(examples)))
        return dataclasses.replace(share, weights=dict(weights))

    def _weigh(self, example: Any) -> dict[str, float]:
        weight = self.trial.weight(example)
        try:
            named = {
                name: float(value)
                for name, value in (weight if isinstance(weight, Mapping) else {UNNAMED: weight}).items()
            }
            if all(0 <= value < float("inf") for value in named.values()):
                return named
        except (TypeError, ValueError, RuntimeError):
            pass
        raise TrialError(f"`weight` returned {weight!r}. Return a number from 0 up, or a mapping of names to numbers.")


def is_stream(data: Any) -> bool:
    return isinstance(data, IterableDataset) or not (hasattr(data, "__getitem__") and hasattr(data, "__len__"))


def epoch_size(data: Any) -> int:
    return data.epoch_size if isinstance(data, Mixture) else len(data)


class _Indexed(Dataset[Share]):
    def __init__(self, loader: ShareLoader, epoch: int, skip: int) -> None:
        self._loader = loader
        self._order = Order(epoch_size(loader.data), loader.batch_size, loader.seed, loader.shuffle)
        self._rows = loader.epoch_rows(epoch)
        per_epoch = self._order.steps_per_epoch
        self._steps = range(epoch * per_epoch + skip + 1, (epoch + 1) * per_epoch + 1)

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Share]:
        return map(self.__getitem__, range(len(self)))

    @override
    def __getitem__(self, index: int) -> Share:
        loader, step = self._loader, self._steps[index]
        epoch, rows = self._order.window(step)
        rows = rows if self._rows is None else self._rows[rows].tolist()
        known = getattr(loader.data, "lengths", None)
        lengths = [1] * len(rows) if known is None else [int(known[row]) for row in rows]

        def load(position: int) -> Any:
            seed_generators(loader.seed, "example", epoch, rows[position])
            example = loader.data[rows[position]]
            if isinstance(example, Example):
                return dataclasses.replace(example, seed=seed_of(loader.seed, step, position))
            return example

        share = loader.share(lengths, load, (epoch, step), alone=False)
        return dataclasses.replace(share, ends_epoch=step == self._steps[-1])


class _Stream(IterableDataset[Share]):
    """Every rank reads the whole stream and keeps its share, unless the trial says that each has its own."""

    def __init__(self, loader: ShareLoader, epoch: int, skip: int) -> None:
        self._loader, self._epoch, self._skip = loader, epoch, skip

    @override
    def __iter__(self) -> Iterator[Share]:
        loader, own = self._loader, self._loader.trial.per_rank_streams
        size = len(range(loader.rank, loader.batch_size, loader.ranks)) if own else loader.batch_size
        examples = self._read(loader.rank if own else 0)
        ahead = list(itertools.islice(examples, 1))
        for position in itertools.count():
            ahead += itertools.islice(examples, size)
            window, ahead = ahead[:size], ahead[size:]
            if position >= self._skip:
                share = loader.share([1] * len(window), window.__getitem__, (self._epoch, position), alone=own)
                digest = "" if own or loader.ranks == 1 else f"{len(window)} {digest_of(window[:1])}"
                yield dataclasses.replace(share, ends_epoch=not ahead, digest=digest)
            if not ahead:
                return

    def _read(self, reader: int) -> Iterator[Any]:
        loader = self._loader
        if hasattr(loader.data, "set_epoch"):
            loader.data.set_epoch(self._epoch)
        seed_generators(loader.seed, "example", self._epoch, reader, 0)
        for index, example in enumerate(loader.data, start=1):
            yield example
            seed_generators(loader.seed, "example", self._epoch, reader, index)


def digest_of(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray) and value.dtype != object:
        content = value.tobytes()
    elif isinstance(value, str | bytes | numbers.Number):
        content = repr(value).encode()
    else:
        parts: Iterable[Any] = (
            value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
        )
        content = "".join(map(digest_of, parts)).encode()
    return xxhash.xxh3_64_hexdigest(content)


def _unchanged(share: Any) -> Any:
    return share


def _ignore_stop_signals(worker: int) -> None:
    """A scheduler signals every process of a job, and the rank needs its workers until it has stopped."""
    for number in signals.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
