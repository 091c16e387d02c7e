"""Which examples a step learns from. No rank count enters it."""

import functools
import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Order:
    examples: int
    batch_size: int
    seed: int
    shuffle: bool

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples / self.batch_size)

    def window(self, step: int) -> tuple[int, list[int]]:
        """The epoch (from 0) and the examples of a step (from 1). An epoch's last window may be short."""
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        start = position * self.batch_size
        stop = min(start + self.batch_size, self.examples)
        if not self.shuffle:
            return epoch, list(range(start, stop))
        return epoch, _permutation(self.examples, self.seed, epoch)[start:stop].tolist()


@functools.lru_cache(maxsize=1)
def _permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy freezes its bit generators' streams, but not Generator.permutation. Checkpoints rely on this order.
    return np.argsort(np.random.PCG64([seed, epoch]).random_raw(size), kind="stable")
