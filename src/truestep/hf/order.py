"""The order of a script's examples: that of transformers, so that its runs can be resumed, or the script's own."""

import copy
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from truestep.data.batching.seeds import keeping_generators, seed_generators
from truestep.engines.ranks import Ranks
from truestep.errors import UsageError
from truestep.loop.steps.examples import digest_of, is_stream

Order = Callable[[int, int], np.ndarray]  # from the number of rows and the epoch, to that epoch's rows in turn


def shuffled(seed: int) -> Order:
    return lambda rows, epoch: torch.randperm(rows, generator=torch.Generator().manual_seed(seed + epoch)).numpy()


class Rows:
    """A map-style data set with an order. An epoch is cut down to a `multiple` of examples."""

    def __init__(self, data: Any, order: Order | None) -> None:
        self._data, self._order, self.multiple = data, order, 1
        self._drawn = len(order(len(data), 0)) if order else len(data)  # a sampler may leave rows out, or repeat them

    def __len__(self) -> int:
        return self._drawn // self.multiple * self.multiple

    def __getitem__(self, row: int) -> Any:
        return self._data[row]

    @property
    def epoch_size(self) -> int:
        return len(self)

    def epoch_rows(self, epoch: int, *_: object) -> np.ndarray | None:
        rows = self._order(len(self._data), epoch) if self._order else None
        if rows is not None and len(rows) != self._drawn:
            raise UsageError(f"The sampler gave {self._drawn:,} rows in the first epoch, and now {len(rows):,}.")
        return rows


def order_of_own_loader(loader: Any, seed: int, batch_size: int, ranks: Ranks) -> Order | None:
    """Follows the sampler of a loader that the script has made, with draws that depend on the seed and epoch alone."""
    if not isinstance(loader, DataLoader):
        raise UsageError(f"get_train_dataloader returned {type(loader).__name__}. Return a torch DataLoader.")
    batches = loader.batch_sampler
    if not isinstance(batches, BatchSampler) or type(batches).__iter__ is not BatchSampler.__iter__:
        raise UsageError("The training loader makes batches of its own. Give it a sampler and a batch_size instead.")
    if batches.batch_size != batch_size:
        raise UsageError(
            f"The training loader's batch_size is {batches.batch_size}, and per_device_train_batch_size is "
            f"{batch_size}. Make them agree."
        )
    if is_stream(loader.dataset):
        return None
    sampler: Any = copy.copy(batches.sampler)
    if isinstance(sampler, DistributedSampler):  # truestep deals the rows out itself
        sampler.num_replicas, sampler.rank = 1, 0
        sampler.num_samples = sampler.total_size = len(loader.dataset)  # type: ignore[arg-type]

    def order(rows: int, epoch: int) -> np.ndarray:
        with keeping_generators(torch.device("cpu")):
            seed_generators(seed, "sampler", epoch)
            if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                generator.manual_seed(random.getrandbits(32))
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            return np.fromiter(map(int, sampler), np.int64)

    if len(set(ranks.allgather(digest_of(order(0, 0))))) > 1:
        raise UsageError("The sampler gives each rank other rows. Let it give all of them: truestep deals them out.")
    return order
