"""Which examples a step learns from. No rank count enters it."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

_MOST_TOGETHER = 8  # examples of one image. More would fill a step with that image alone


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


def shuffled_by_image(data: Any, rows: np.ndarray | None, seed: int, epoch: int) -> np.ndarray | None:
    """Shuffles `rows`, or else all, so that those of one image meet in a step. None for data without images."""
    if (groups := getattr(data, "image_groups", None)) is None:
        return None
    rows = np.arange(len(groups)) if rows is None else rows
    rows = rows[_permutation(len(rows), seed, epoch)]
    rows = rows[np.argsort(groups[rows], kind="stable")]
    places = np.arange(len(rows))
    first_of_run = places - (places - np.searchsorted(groups[rows], groups[rows])) % _MOST_TOGETHER
    return rows[np.argsort(np.random.PCG64([seed, epoch, 1]).random_raw(len(rows))[first_of_run], kind="stable")]


@functools.lru_cache(maxsize=1)
def _permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy freezes its bit generators' streams, but not Generator.permutation. Checkpoints rely on this order.
    return np.argsort(np.random.PCG64([seed, epoch]).random_raw(size), kind="stable")
