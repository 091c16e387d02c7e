"""`DataLoader`, and how it is sharded, repeated and skipped.

All passes over the data form one stream of micro-batches, which are assigned to the replicas in turn.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from truestep.data.batching.seeds import keeping_generators, seed_generators
from truestep.errors import TrialError

# A pass over the data, and how many examples of it have been assigned. No layout enters it.
Position = tuple[int, int]


class DataLoader(data.DataLoader):
    """torch's DataLoader, with `batch_size` as the micro-batch. The Trainer shards, repeats and skips it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(self.dataset, data.IterableDataset) or self.batch_sampler is None or not self.in_order:
            raise TrialError(
                "`DataLoader` needs a map-style dataset, a batch size or batch sampler, and in_order=True. "
                "Otherwise use torch's DataLoader, and call `context.disable_dataset_reproducibility_checks()`."
            )
        if isinstance(getattr(self.batch_sampler, "sampler", None), data.DistributedSampler):
            raise TrialError("`DataLoader` got a DistributedSampler, and would be sharded twice. Use shuffle=True.")


@dataclass(frozen=True)
class Ticket:
    """One micro-batch, before it is loaded."""

    start: Position
    indices: list[Any]

    @property
    def end(self) -> Position:
        return self.start[0], self.start[1] + len(self.indices)


def one_pass(loader: DataLoader, seed: int, start: Position = (0, 0), *, full_only: bool = False) -> list[Ticket]:
    """Lists the micro-batches from `start` to the end of that pass over the data."""
    epoch, offset = start
    for sampler in (loader.sampler, loader.batch_sampler):
        if set_epoch := getattr(sampler, "set_epoch", None):
            set_epoch(epoch)
    with _seeded(seed, "order", epoch):
        batches = [list(indices) for indices in itertools.islice(loader.batch_sampler or (), len(loader))]
    size = loader.batch_size
    if size is not None:  # cut afresh, since the position may come from a run with another micro-batch size
        order = list(itertools.chain.from_iterable(batches))
        spans = [(first, order[first : first + size]) for first in range(offset, len(order), size)]
    else:
        spans = list(zip(itertools.accumulate(map(len, batches), initial=0), batches, strict=False))
    shortest = size if size and (full_only or loader.drop_last) else 1
    return [Ticket((epoch, first), rows) for first, rows in spans if first >= offset and len(rows) >= shortest]


def all_passes(loader: DataLoader, seed: int, start: Position, *, full_only: bool) -> Iterator[Ticket]:
    is_stateless = type(loader.sampler) in (data.SequentialSampler, data.RandomSampler) and loader.generator is None
    if not is_stateless or loader.batch_size is None or getattr(loader.sampler, "generator", None) is not None:
        for epoch in range(start[0]):  # a sampler with its own random state has to go through the earlier passes
            one_pass(loader, seed, (epoch, 0))
    yield from one_pass(loader, seed, start, full_only=full_only)
    for epoch in itertools.count(start[0] + 1):
        yield from one_pass(loader, seed, (epoch, 0), full_only=full_only)


def loading(loader: DataLoader, tickets: Iterable[Ticket], seed: int) -> data.DataLoader:
    """Loads the tickets' micro-batches, with the workers and the options of the user's loader."""
    options = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")
    fetcher = _Fetcher(loader.dataset, loader.collate_fn, loader.worker_init_fn, seed)
    return data.DataLoader(
        fetcher,  # type: ignore[arg-type]
        batch_size=None,
        sampler=tickets,
        collate_fn=_as_it_is,
        worker_init_fn=fetcher.start_worker,
        generator=torch.Generator(),  # or starting it would draw from the model's generator
        persistent_workers=loader.persistent_workers,
        **{name: getattr(loader, name) for name in options},
    )


def repeated(loader: Iterable[Any], method: str) -> Iterator[Any]:
    """Iterates over a loader that is not truestep's, and starts it again whenever it ends."""
    while True:
        is_empty = True
        for batch in loader:
            is_empty = False
            yield batch
        if is_empty:
            raise TrialError(f"The loader from `{method}` has run out. Return one that can be iterated again.")


@dataclass
class _Fetcher:
    dataset: Any
    collate: Any
    user_start: Any
    seed: int

    def __getitem__(self, ticket: Ticket) -> Any:
        # Seeded by its place, so that workers, a resume and both ends of a pipeline all augment it alike.
        with _seeded(self.seed, "micro-batch", *ticket.start):
            fetch_many = getattr(self.dataset, "__getitems__", None)
            return self.collate(fetch_many(ticket.indices) if fetch_many else [self.dataset[i] for i in ticket.indices])

    def start_worker(self, worker: int) -> None:
        object.__setattr__(data.get_worker_info(), "dataset", self.dataset)  # where a worker_init_fn looks for it
        if self.user_start is not None:
            self.user_start(worker)


def _as_it_is(batch: Any) -> Any:
    return batch


@contextlib.contextmanager
def _seeded(*place: int | str) -> Iterator[None]:
    """Seeds the CPU's generators for a while, and leaves the model's random numbers undisturbed."""
    with keeping_generators():
        seed_generators(*place)
        yield
