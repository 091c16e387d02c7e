"""One optimizer step's data, as one rank sees it."""

import enum
from dataclasses import dataclass
from typing import Any

# The key of a loss or a weight that was given without a name.
UNNAMED = ""


class Role(enum.Enum):
    EXAMPLES = enum.auto()
    OPENS = enum.auto()  # a prefix that the next micro-batches branch from. It only goes forward
    CLOSES = enum.auto()  # that prefix again, to go backward


@dataclass(frozen=True)
class MicroBatch:
    batch: Any  # what `collate` returned
    examples: int  # 0 for a filler, which only keeps this rank in step with the others and counts for nothing
    role: Role = Role.EXAMPLES


@dataclass(frozen=True)
class Window:
    step: int  # from 1
    epoch: int  # from 0
    micro_batches: list[MicroBatch]  # this rank's
    weights: dict[str, float]  # these are totals over all ranks
    examples: int
    tokens: int
    computed_tokens: int = 0  # with a shared prefix counted once
