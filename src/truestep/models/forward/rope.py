"""LongRoPE and dynamic RoPE follow a batch's longest row. Here each example gets what it would get alone."""

from typing import Any

import torch
from torch import Tensor, nn


def rescaling_length(config: Any) -> int | None:
    """The length past which the frequencies change, if they do."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    lengths = [
        config.max_position_embeddings if each["rope_type"] == "dynamic" else each["original_max_position_embeddings"]
        for each in by_layer_type or [rope]
        if each.get("rope_type") in ("dynamic", "longrope")
    ]
    return min(lengths, default=None)


class RopeByExample:
    def __init__(self, model: nn.Module, longest: int) -> None:
        self._start = rescaling_length(model.config) or longest
        self.modules = [each for each in model.modules() if hasattr(each, "rope_type")] if self._start < longest else []
        self.lengths: list[int] | None = None  # the examples' lengths in the current batch
        self.split: Any = None  # of a row that is split among ranks: all its positions, and what takes this rank's

    def install(self) -> list[Any]:
        """Hooks the rotary embeddings, and returns the hooks' handles."""
        self.lengths = None
        return [module.register_forward_hook(self._redo, with_kwargs=True) for module in self.modules]

    def _redo(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        hidden, *rest = args
        positions = kwargs.pop("position_ids") if "position_ids" in kwargs else rest.pop(0)

        def alone(own: Tensor) -> Any:
            module.forward(hidden, torch.zeros_like(own[..., :1]), *rest, **kwargs)  # this resets dynamic RoPE
            return module.forward(hidden, own, *rest, **kwargs)

        if self.lengths is None or max(self.lengths) <= self._start:
            return alone(positions)
        positions, take = self.split or (positions, lambda whole: whole)
        if positions.shape[-1] == sum(self.lengths):  # one packed row
            parts = [alone(own) for own in positions.split(self.lengths, -1)]
            return tuple(take(torch.cat(halves, 1)) for halves in zip(*parts, strict=True))
        # Rows padded on the right, whose positions past their ends matter to nothing.
        parts = [alone(positions[..., :1, :].clamp(max=length - 1)) for length in self.lengths]
        return tuple(torch.cat(halves) for halves in zip(*parts, strict=True))
