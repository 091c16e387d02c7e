"""Linear layers for a decoding step on the CPU. With few rows, BLAS spends its time rearranging the weights."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.kernels.build import NEEDS, load_kernel

_FEW_ROWS = 64  # with more, BLAS is as fast
_LANES = 8


@functools.cache
def _kernel() -> Any:
    if (library := load_kernel(Path(__file__).with_suffix(".cpp"))) is None:
        return None
    kernel = library.linear
    kernel.argtypes, kernel.restype = [ctypes.c_void_p] * 4 + [ctypes.c_int64] * 4, None
    return kernel


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    columns, depth = weight.shape
    rows = input.numel() // depth
    if not 0 < rows <= _FEW_ROWS or input.dtype != torch.float32 or input.shape[-1] != depth:
        return nn.functional.linear(input, weight, bias).contiguous()
    input, output = input.contiguous(), _empty_output(input, weight, bias)
    addresses = input.data_ptr(), weight.data_ptr(), None if bias is None else bias.data_ptr(), output.data_ptr()
    _kernel()(*addresses, rows, columns, depth, torch.get_num_threads())
    return output


def _empty_output(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return input.new_empty(*input.shape[:-1], weight.shape[0])


torch.library.define("truestep::few_rows_linear", "(Tensor input, Tensor weight, Tensor? bias) -> Tensor")
torch.library.impl("truestep::few_rows_linear", "cpu", _linear)
torch.library.register_fake("truestep::few_rows_linear", _empty_output)


class _FewRowsLinear(nn.Linear):
    @override
    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and input.numel() == self.in_features and input.dtype == torch.float32:
            # Inductor fuses one row's products with their neighbours, which spares a block all calls but attention's.
            output = (input[..., None, :] * self.weight).sum(-1)
            return output if self.bias is None else output + self.bias
        return torch.ops.truestep.few_rows_linear.default(input, self.weight, self.bias)


@contextlib.contextmanager
def few_rows_kernel(model: nn.Module, notify: Callable[[str], None]) -> Iterator[None]:
    """For a while, and without gradients, the model's plain fp32 linear layers on the CPU use the kernel."""
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear and _suits(layer)]
    if layers and _kernel() is None:
        notify(f"Decoding is slower than it could be: it needs {NEEDS}.")
        layers = []
    for layer in layers:
        layer.__class__ = _FewRowsLinear
    try:
        yield
    finally:
        for layer in layers:
            layer.__class__ = nn.Linear


def _suits(layer: nn.Linear) -> bool:
    """Whether the kernel can read the layer by raw address. A Parameter's subclass may be quantized or sharded."""
    depth = layer.weight.shape[-1]
    return (
        depth > 0
        and depth % _LANES == 0
        and all(
            type(tensor) is nn.Parameter and tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()
            for tensor in (layer.weight, layer.bias)
            if tensor is not None
        )
    )
