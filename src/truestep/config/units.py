"""Lengths and periods, in optimizer steps or in epochs."""

import math
from collections.abc import Container
from dataclasses import dataclass

from truestep.errors import TrialError


@dataclass(frozen=True)
class TrainUnit:
    value: int | Container[int]

    def __post_init__(self) -> None:
        if isinstance(self.value, str) or not isinstance(self.value, int | Container):
            raise TrialError(f"`{type(self).__name__}` takes an int or a container of ints, not {self.value!r}.")

    def should_stop(self, count: int) -> bool:
        """A positive int is a period, one below 1 fires every time, and a container lists the exact counts."""
        if isinstance(self.value, int):
            return self.value < 1 or count % self.value == 0
        return count in self.value


class Batch(TrainUnit):
    """A number of optimizer steps."""


class Epoch(TrainUnit):
    """A number of passes over the training data."""


@dataclass(frozen=True)
class ShareOfRun(TrainUnit):
    """A period that becomes a `Batch` once the run's length is known."""

    share: float

    def of(self, total_steps: int) -> Batch:
        return Batch(math.ceil(round(self.share * total_steps, 6)))
