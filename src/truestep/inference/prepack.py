"""Linear layers on weights in oneDNN's own layout. A CPU's BLAS rearranges them again for every few rows."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
from torch import Tensor, nn

_FEW_ROWS = 256  # with more, rearranging costs nothing beside the product
_in_use: dict[int, Tensor] = {}  # by the address of the plain weight


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    packed = _in_use.get(weight.data_ptr())
    if packed is None or input.numel() > _FEW_ROWS * input.shape[-1]:
        return nn.functional.linear(input, weight, bias).contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(input, packed, bias, "none", [], "")


def _empty_output(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return input.new_empty(*input.shape[:-1], weight.shape[0])


# An operator, because a graph that all blocks share can take only plain tensors as its weights.
torch.library.define("truestep::prepacked_linear", "(Tensor input, Tensor weight, Tensor? bias) -> Tensor")
torch.library.impl("truestep::prepacked_linear", "cpu", _linear)
torch.library.register_fake("truestep::prepacked_linear", _empty_output)


class _PrepackedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return torch.ops.truestep.prepacked_linear.default(input, self.weight, self.bias)


class PrepackedWeights:
    """A second copy of a model's fp32 linear weights, which follows changes to the first."""

    def __init__(self, model: nn.Module, notify: Callable[[str], None]) -> None:
        self._model, self._notify = model, notify
        self._marks: list[Any] = []
        self._copies: dict[int, Tensor] = {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        layers = [layer for layer in self._model.modules() if _can_prepack(layer)]
        weights = [layer.weight for layer in layers]
        if (marks := list(map(_mark, weights))) != self._marks:  # type: ignore[arg-type]
            self._marks, self._copies = marks, {}
            self._prepack(weights)
        _in_use.update(self._copies)
        for layer in layers:
            layer.__class__ = _PrepackedLinear
        try:
            yield
        finally:
            for layer in layers:
                layer.__class__ = nn.Linear
            for address in self._copies:
                _in_use.pop(address, None)

    def _prepack(self, weights: list[Any]) -> None:
        if sum(weight.nbytes for weight in weights) > psutil.virtual_memory().available / 2:
            self._notify("Decoding is slower than it could be: there is too little memory for a copy of the weights.")
            return
        reorder = torch.ops.mkldnn._reorder_linear_weight
        self._copies = {weight.data_ptr(): reorder(weight.detach(), 8) for weight in weights}


def _can_prepack(layer: nn.Module) -> bool:
    on_x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return type(layer) is nn.Linear and on_x86 and layer.weight.is_cpu and layer.weight.dtype == torch.float32


def _mark(weight: Tensor) -> tuple[Any, ...]:
    """A write through `.data` leaves the version as it was, so a sample of the values is compared too."""
    return weight.data_ptr(), weight.is_inference() or weight._version, weight.diagonal().sum().item()
