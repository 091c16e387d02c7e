"""Lets FSDP shard bitsandbytes' 4-bit layers: their packed weights, and the scales that go with them.

FSDP knows only plain parameters, and in torch 2.11 only those of a floating type. So both are shown to it as fp32,
which no copy alters. A copy of 16-bit floats on CUDA rewrites the bit patterns that stand for NaN.
"""

from typing import Any

import torch
from torch import Tensor, nn

from truestep.errors import UsageError


def as_words(tensor: Tensor) -> Tensor | None:
    """Views the tensor's memory as a column of fp32, to shard by rows. Returns None unless 4 divides its bytes."""
    return None if tensor.nbytes % 4 else tensor.data.view(-1).view(torch.float32).view(-1, 1)


def is_packed(parameter: Tensor) -> bool:
    return getattr(parameter, "quant_state", None) is not None


def four_bit_layers(model: nn.Module) -> dict[str, Any]:
    names = (name.rpartition(".")[0] for name, each in model.named_parameters() if is_packed(each))
    return {name: model.get_submodule(name) for name in names}


class ShardedLayer:
    """Gives a 4-bit layer plain parameters to be sharded, and makes the gathered ones what bitsandbytes expects."""

    def __init__(self, name: str, layer: Any, device: torch.device) -> None:
        weight, self.layer = layer.weight, layer
        self._class, self._attributes, self._state = type(weight), dict(vars(weight)), weight.quant_state
        if (packed := as_words(weight)) is None:
            raise UsageError(
                f"FSDP cannot shard {name!r} in 4 bits, as 8 does not divide its size. Use --engine torch."
            )
        layer.weight, weight.data = nn.Parameter(packed, requires_grad=False), weight.data.new_empty(0)
        if (scales := as_words(self._state.absmax)) is not None:
            layer.scales, self._state.absmax = (
                nn.Parameter(scales, requires_grad=False),
                self._state.absmax.new_empty(0),
            )
        self._state.to(device)

    def adopt_gathered(self) -> None:
        """FSDP gathers into the same tensors every time, so this also holds for the backward pass."""
        if type(weight := self.layer.weight) is self._class:
            return
        weight.__class__ = self._class
        vars(weight).update(self._attributes)
        if hasattr(self.layer, "scales"):
            self._state.absmax = self.layer.scales.data.view(-1).view(self._state.absmax.dtype)
