"""The first stage of a step: which examples it has. That follows from the seed and the step's number alone."""

import dataclasses
import itertools
import numbers
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, Dataset, IterableDataset
from typing_extensions import override

from truestep.data.batching.order import Order, shuffled_by_image
from truestep.data.batching.seeds import keeping_generators, seed_generators, seed_of
from truestep.data.example import Example
from truestep.engines.ranks import Ranks
from truestep.errors import TrialError
from truestep.loop import signals


@dataclass(frozen=True)
class GlobalBatch:
    """One step's examples over all ranks. A rank loads only those that the planner gives it."""

    epoch: int
    number: int  # of the step for a dataset, and of the batch in its epoch for a stream
    seed: int  # the run's seed
    lengths: list[int]  # each example's tokens, or 1 where they are unknown
    read: Callable[[int], Any]  # gives the example at a position
    has_tokens: bool = False
    ends_epoch: bool = True
    is_own: bool = False  # the rank has read these from a stream of its own, and so takes them all
    digest: str = ""  # of a shared stream's batch, to see that all ranks read the same stream
    plan: Any = None  # this rank's RankPlan, if it was made ahead of the step

    def load(self, position: int) -> Any:
        example = self.read(position)
        if isinstance(example, Example):  # its dropout masks follow from its place, on whichever rank it lands
            return dataclasses.replace(example, seed=seed_of(self.seed, self.number, position))
        return example

    def load_all(self) -> list[Any]:
        return list(map(self.load, range(len(self.lengths))))

    def holding(self, examples: list[Any]) -> Self:
        """Returns the same step's batch with `examples` in place of its own."""
        lengths, has_tokens = self.lengths, self.has_tokens
        if all(isinstance(example, Example) for example in examples):
            lengths, has_tokens = [len(example.input_ids) for example in examples], True
        elif len(examples) != len(lengths):
            lengths, has_tokens = [1] * len(examples), False
        return dataclasses.replace(self, lengths=lengths, read=examples.__getitem__, has_tokens=has_tokens)


@dataclass
class ExampleSource:
    """Gives the data's global batches, epoch after epoch, from a position."""

    data: Any
    batch_size: int
    seed: int
    ranks: Ranks  # the mesh's data dimension
    name: str  # of the method that gave the data, for errors
    shuffle: bool = False
    repeats: int = 1  # each batch is given so many times in a row
    per_rank_streams: bool = False
    plan_ahead: Callable[[GlobalBatch], Any] | None = None  # the planner, if a batch may be planned before its step
    workers: int = 0  # processes that plan ahead
    epoch: int = 0
    position: int = 0  # batches given in this epoch

    def __post_init__(self) -> None:
        self._batches: Iterator[GlobalBatch] | None = None
        self._ahead: GlobalBatch | Exception | None = None

    def next(self) -> GlobalBatch:
        batch, self._ahead = self._ahead or self._draw(), None
        if isinstance(batch, Exception):
            raise batch
        self.position += 1
        if self._agree_on_stream(batch) if is_stream(self.data) else batch.ends_epoch:
            self.epoch, self.position, self._batches = self.epoch + 1, 0, None
        return batch

    def load_ahead(self) -> None:
        """Plans the next batch, and leaves the step in progress as it would be without that.

        An epoch's first batch is not loaded ahead, as a callback may change the data between epochs.
        """
        if self.plan_ahead and self._batches is not None and self._ahead is None:
            try:
                with keeping_generators(torch.device("cpu")):
                    self._ahead = self._planned(self._draw())
            except Exception as error:  # the error belongs to the next step, which may never come
                self._ahead = error

    def close(self) -> None:
        self._batches = self._ahead = None

    def rows(self, steps: int | None = None) -> Iterator[list[int]]:
        """Yields the dataset's row numbers for each of the first `steps` batches, or for each batch of one epoch."""
        per_epoch = (
            Order(epoch_size(self.data), self.batch_size, self.seed, self.shuffle).steps_per_epoch * self.repeats
        )
        epochs = (_DatasetEpoch(self, epoch, 0) for epoch in itertools.count())
        return itertools.islice((each.rows(n) for each in epochs for n in range(per_epoch)), steps or per_epoch)

    def _draw(self) -> GlobalBatch:
        if self._batches is None:
            epoch: Any = (_StreamEpoch if is_stream(self.data) else _DatasetEpoch)(self, self.epoch, self.position)
            if self.workers and self.plan_ahead:
                epoch = DataLoader(
                    epoch,
                    batch_size=None,
                    collate_fn=self._planned,
                    num_workers=1 if is_stream(self.data) else self.workers,  # a stream has one reader
                    multiprocessing_context="fork",  # a trial holds engines, which cannot be pickled
                    worker_init_fn=_ignore_stop_signals,
                )
            self._batches = iter(epoch)
        # A rank's own stream may end before the others do.
        empty = GlobalBatch(self.epoch, self.position, self.seed, [], _unreadable, is_own=True)
        return next(self._batches, None) or empty

    def _planned(self, batch: Any) -> GlobalBatch:
        """Returns the batch with its plan in place of its examples, so that a worker process can send it."""
        assert self.plan_ahead is not None
        return batch if batch.plan else dataclasses.replace(batch, plan=self.plan_ahead(batch), read=_unreadable)

    def _agree_on_stream(self, batch: GlobalBatch) -> bool:
        """Checks the ranks' streams against each other, and returns whether the epoch is over on every rank."""
        digests, counts, ends = zip(
            *self.ranks.allgather((batch.digest, len(batch.lengths), batch.ends_epoch)), strict=True
        )
        if len(set(digests)) > 1:
            raise TrialError(
                f"The stream from `{self.name}` differs between ranks. Return the same one on every rank, "
                "or set `per_rank_streams = True` on the trial if each rank reads its own examples."
            )
        if not any(counts):
            raise TrialError(
                f"`{self.name}` gave no example in epoch {self.epoch + 1}. "
                "Return a dataset, or an iterable that can be read again, not a generator."
            )
        return all(ends)


def _unreadable(position: int) -> NoReturn:
    raise IndexError("The batch is empty, or holds its plan in place of its examples.")


def is_stream(data: Any) -> bool:
    return isinstance(data, IterableDataset) or not (hasattr(data, "__getitem__") and hasattr(data, "__len__"))


def epoch_size(data: Any) -> int:
    """A mixture of files may pass over some of its rows twice in an epoch, and leave others out."""
    return data.epoch_size if hasattr(data, "epoch_rows") else len(data)


class _DatasetEpoch(Dataset[GlobalBatch]):
    def __init__(self, source: ExampleSource, epoch: int, skip: int) -> None:
        data, self._source, self._epoch = source.data, source, epoch
        self._order = Order(epoch_size(data), source.batch_size, source.seed, source.shuffle)
        self._rows = data.epoch_rows(epoch, source.seed, source.shuffle) if hasattr(data, "epoch_rows") else None
        if source.shuffle and (rows := shuffled_by_image(data, self._rows, source.seed, epoch)) is not None:
            self._rows, self._order = rows, dataclasses.replace(self._order, shuffle=False)
        per_epoch = self._order.steps_per_epoch * source.repeats
        self._steps = range(epoch * per_epoch + skip + 1, (epoch + 1) * per_epoch + 1)

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[GlobalBatch]:
        return map(self.__getitem__, range(len(self)))

    def rows(self, index: int) -> list[int]:
        places = self._order.window((self._steps[index] - 1) // self._source.repeats + 1)[1]
        return places if self._rows is None else self._rows[places].tolist()

    @override
    def __getitem__(self, index: int) -> GlobalBatch:
        data, seed, step, rows = self._source.data, self._source.seed, self._steps[index], self.rows(index)
        known = getattr(data, "lengths", None)
        lengths = [1] * len(rows) if known is None else [int(known[row]) for row in rows]

        def read(position: int) -> Any:
            seed_generators(seed, "example", self._epoch, rows[position])
            return data[rows[position]]

        return GlobalBatch(self._epoch, step, seed, lengths, read, known is not None, step == self._steps[-1])


class _StreamEpoch(IterableDataset[GlobalBatch]):
    """Every rank reads the whole stream, unless the trial says that each has a stream of its own."""

    def __init__(self, source: ExampleSource, epoch: int, skip: int) -> None:
        self._source, self._epoch, self._skip = source, epoch, skip

    @override
    def __iter__(self) -> Iterator[GlobalBatch]:
        source, ranks, is_own = self._source, self._source.ranks, self._source.per_rank_streams
        size = len(ranks.share(range(source.batch_size))) if is_own else source.batch_size
        examples = self._read(ranks.rank if is_own else 0)
        ahead = list(itertools.islice(examples, 1))  # one more than the batch needs shows whether the stream goes on
        for first in itertools.count(0, source.repeats):
            ahead += itertools.islice(examples, size)
            own, ahead = ahead[:size], ahead[size:]
            for number in range(max(first, self._skip), first + source.repeats):
                digest = "" if is_own or ranks.size == 1 else f"{len(own)} {digest_of(own[:1])}"
                batch = GlobalBatch(self._epoch, number, source.seed, [1] * len(own), own.__getitem__)
                batch = batch.holding(own) if own else batch
                is_last = not ahead and number == first + source.repeats - 1
                yield dataclasses.replace(batch, ends_epoch=is_last, is_own=is_own, digest=digest)
            if not ahead:
                return

    def _read(self, reader: int) -> Iterator[Any]:
        data, seed = self._source.data, self._source.seed
        if hasattr(data, "set_epoch"):
            data.set_epoch(self._epoch)
        seed_generators(seed, "example", self._epoch, reader, 0)
        for index, example in enumerate(data, start=1):
            yield example
            seed_generators(seed, "example", self._epoch, reader, index)


def digest_of(value: Any) -> str:
    value = value.input_ids if isinstance(value, Example) else value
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


def _ignore_stop_signals(worker: int) -> None:
    """A scheduler signals every process of a job, and the rank needs its workers until it has stopped."""
    for number in signals.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
