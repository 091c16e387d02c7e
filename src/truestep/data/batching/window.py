"""One optimizer step's data, as one rank sees it."""

from dataclasses import dataclass
from typing import Any

# The key of a loss or a weight that was given without a name.
UNNAMED = ""


@dataclass(frozen=True)
class MicroBatch:
    batch: Any  # what `collate` returned
    examples: int  # 0 for a filler, which only keeps this rank in step with the others and counts for nothing


@dataclass(frozen=True)
class Window:
    step: int  # from 1
    epoch: int  # from 0
    micro_batches: list[MicroBatch]  # this rank's
    weights: dict[str, float]  # these three are totals over all ranks
    examples: int
    tokens: int
