"""The forward paths of a model that gives one row of logits for each example."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.data.example import Example
from truestep.models.forward.batches import starts_of
from truestep.models.forward.paths import ForwardPath


class PooledPath(ForwardPath):
    """Its shortcuts:

    last   a decoder's body, then its head on each example's last token
    first  an encoder whose last block's output is cut down to each example's first token
    early  the same, cut already after that block's attention, which spares most of the block
    """

    @override
    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        starts, pad_id = starts_of(examples, self.shape), self.shape.pad_id
        # transformers' decoders pool by the last token that is not the padding token.
        ends = [max(np.flatnonzero(np.asarray(example.input_ids) != pad_id), default=0) for example in examples]
        batch = {"first": torch.from_numpy(starts), "last": torch.from_numpy(starts + np.array(ends))}
        if examples[0].target is not None:
            batch["targets"] = torch.tensor([example.target for example in examples])
        return super().collate(examples) | batch

    @override
    def logits(self, batch: dict[str, Any]) -> Tensor:
        """One row of logits for each example, as [examples, outputs]."""
        if self.shortcut == "last":
            return self.model.score(self.hidden_states(batch)[batch["last"]]).float()
        self.first_tokens = batch["first"]
        return self._forward(batch).float()

    @override
    def head_loss(self, hidden: Tensor, batch: dict[str, Any]) -> Tensor:
        return self.model.score(hidden[:0]).float().sum()

    @override
    def example_for_check(self, ids: np.ndarray) -> Example:
        if isinstance(end := getattr(self.model.config.get_text_config(), "eos_token_id", None), int):
            without_end = np.where(ids == end, ids[ids != end].max(initial=0), ids)
            ids = np.append(without_end[:-1], end)  # BART and T5 pool by the end token
        return Example(ids)

    @override
    def shortcuts(self, probe: Any) -> tuple[list[str], str]:
        if hasattr(self.model, "score"):
            return ["last"], "own"
        return ["early", "first"] if self.attention_output() else ["first"], "own"

    @override
    def _take_shortcut(self) -> list[Any]:
        hooks = super()._take_shortcut()
        return [self.blocks[-1].register_forward_hook(self._cut_output)] if self.shortcut == "first" else hooks

    def _cut_output(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        return self._cut(output) if isinstance(output, torch.Tensor) else (self._cut(output[0]), *output[1:])
