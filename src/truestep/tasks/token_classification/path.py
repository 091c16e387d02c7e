"""The forward paths of a model that gives a row of logits for each word."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from typing_extensions import override

from truestep.data.example import IGNORED, Example
from truestep.models.forward.batches import lay_out
from truestep.models.forward.paths import ForwardPath
from truestep.models.forward.pooled import PooledPath


class WordPath(PooledPath):
    """Its shortcut is `early`: after the last block's attention, only the words' first pieces go on."""

    @override
    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        labels = lay_out([example.labels for example in examples], IGNORED, self.shape).flatten()
        first = (labels != IGNORED).nonzero().flatten()
        return ForwardPath.collate(self, examples) | {"first": first, "targets": labels[first]}

    @override
    def logits(self, batch: dict[str, Any]) -> Tensor:
        """The logits of each word's first token, as [words, tags]."""
        logits = super().logits(batch).flatten(0, 1)
        return logits if self.shortcut == "early" else logits.index_select(0, batch["first"])

    @override
    def example_for_check(self, ids: np.ndarray) -> Example:
        return Example(ids, np.where(np.arange(len(ids)) % 3, 0, IGNORED))

    @override
    def shortcuts(self, probe: Any) -> tuple[list[str], str]:
        return ["early", "own"] if self.attention_output() else ["own"], "own"
