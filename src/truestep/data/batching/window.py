"""One optimizer step's data, as one rank sees it."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

# The key of a loss or a weight that was given without a name.
UNNAMED = ""


class Role(enum.Enum):
    EXAMPLES = enum.auto()
    OPENS = enum.auto()  # the forward pass of a prefix that the next micro-batches share
    CLOSES = enum.auto()  # that prefix's backward pass, once those micro-batches are done


@dataclass(frozen=True)
class MicroBatch:
    batch: Any  # what `collate` returned
    examples: int  # 0 for a filler, which has no weight and only lets this rank join the collectives
    role: Role = Role.EXAMPLES
    run: Callable[[], Any] | None = None  # a prefix's forward pass, which takes the place of the loss


@dataclass(frozen=True)
class Window:
    step: int  # from 1
    epoch: int  # from 0
    micro_batches: list[MicroBatch]  # only this rank's
    weights: dict[str, float]  # this and the next three are totals over all ranks
    examples: int
    tokens: int
    computed_tokens: int = 0  # with a shared prefix counted once
    largest: int = 0  # the tokens, or else the examples, in this rank's largest micro-batch that could be cut finer
    spare: Sequence[Any] = ()  # one example, to make a filler from
    engines: Sequence[Any] = ()  # the engines that the step trains
    sum_check: Any = None  # sees each loss, and refuses one that is a mean
