"""A causal language model's forward with labels, through the fused head."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from truestep.data.example import IGNORED
from truestep.models.forward.padded.body import PackedBody
from truestep.models.forward.trained_rows import plain_layer


class LossOutput:
    """Stands in for the model's output. Its logits are made only if they are read."""

    def __init__(self, loss: Tensor, make_logits: Callable[[], Tensor]) -> None:
        self.loss, self._make_logits = loss, make_logits

    @functools.cached_property
    def logits(self) -> Tensor:
        return self._make_logits()

    def __getitem__(self, key: int | str) -> Tensor:
        return getattr(self, ("loss", "logits")[key] if isinstance(key, int) else key)

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self, name, default)


class FusedHead:
    def __init__(self, body: PackedBody) -> None:
        self._body = body
        self.calls = 0
        self.gave_logits = False

    def forward(self, own: Callable[..., Any], *args: Any, **inputs: Any) -> Any:
        path: Any = self._body.path
        is_plain = not (args or {"shift_labels", "logits_to_keep"} & inputs.keys() or self._body.gives_layers(inputs))
        if inputs.get("labels") is None or not is_plain:
            return own(*args, **inputs)
        self.calls += 1
        labels, count = inputs.pop("labels"), inputs.pop("num_items_in_batch", None)
        targets = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
        labelled = (targets != IGNORED).nonzero().flatten()
        hidden, head = path.model.base_model(**inputs | {"use_cache": False})[0], path.model.get_output_embeddings()
        total = path.head_loss(hidden.flatten(0, 1), {"labelled": labelled, "targets": targets[labelled]})

        def make_logits() -> Tensor:
            self.gave_logits = True
            return path.rule.apply_(head(hidden.to(plain_layer(head).weight.dtype)).float())

        return LossOutput(total / (len(labelled) if count is None else count), make_logits)
