"""Large fp32 matmuls on AMD's CPUs with AVX-512. There torch's BLAS, which is Intel's, uses only half of the lanes."""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from truestep.compile.compiler import Compiler
from truestep.engines.internals import replacing_cpu_kernels
from truestep.kernels.build import NEEDS, load_kernel

_LEAST_SIDE = 16  # a thinner product is bound by memory
_LEAST_PRODUCTS = 2**23  # fewer do not repay the call through Python


class _Matrix(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("row_stride", ctypes.c_int64), ("column_stride", ctypes.c_int64))


def fastest_matmuls(
    device: torch.device, compiler: Compiler, notify: Callable[[str], None]
) -> contextlib.AbstractContextManager[None]:
    """Chooses by the CPU's kind and not by timing, so that a resume rounds as the run did."""
    is_faster = device.type == "cpu" and compiler.backend == "inductor" and _blas_is_slow()
    return own_matmuls(notify) if is_faster else contextlib.nullcontext()


def _blas_is_slow() -> bool:
    has_lanes = torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_lanes and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def own_matmuls(notify: Callable[[str], None]) -> contextlib.AbstractContextManager[None]:
    """For a while, torch's large fp32 matmuls on the CPU use the kernel, in backward passes and compiled code too."""

    @functools.cache
    def kernel() -> Any:
        if (library := load_kernel(Path(__file__).with_suffix(".cpp"))) is None:
            return notify(f"Matmuls are slower than they could be: they need {NEEDS}.")
        library.matmul.argtypes, library.matmul.restype = [_Matrix] * 4 + [ctypes.c_int64] * 4, None
        return library.matmul

    def multiply(*operands: Tensor, out: Tensor | None = None, beta: Any = 1, alpha: Any = 1) -> Tensor | None:
        """None for a product that is left to torch."""
        *addends, left, right = operands
        if not (_is_large(left, right) and beta == alpha == 1):
            return None
        shape = len(left), right.shape[1]
        output = left.new_empty(shape) if out is None else out
        if not (_suit(shape, output, addends, left, right) and kernel()):
            return None
        tensors = left, right, addends[0].expand(shape) if addends else None, output
        matrices = (_Matrix() if each is None else _Matrix(each.data_ptr(), *each.stride()) for each in tensors)
        kernel()(*matrices, *shape, len(right), torch.get_num_threads())
        return output

    def accumulate(total: Tensor, *operands: Tensor, **factors: Any) -> Tensor | None:
        return multiply(total, *operands, out=total, **factors)

    names = "mm", "mm.out", "addmm", "addmm.out"
    return replacing_cpu_kernels(dict.fromkeys(names, multiply) | {"addmm_": accumulate})


def _is_large(left: Tensor, right: Tensor) -> bool:
    if left.ndim != 2 or right.ndim != 2 or left.shape[1] != len(right):
        return False
    return min(*left.shape, right.shape[1]) >= _LEAST_SIDE and len(left) * right.numel() >= _LEAST_PRODUCTS


def _suit(shape: tuple[int, int], output: Tensor, addends: list[Tensor], left: Tensor, right: Tensor) -> bool:
    """Whether the kernel can read and write the tensors by raw address."""
    read = (left, right, *(each for each in addends if each is not output))
    written, *storages = (each.untyped_storage().data_ptr() for each in (output, *read))
    return (
        all(each.dtype == torch.float32 and not each.is_neg() for each in (left, right, output, *addends))
        and output.shape == shape
        and output.is_contiguous()
        and written not in storages
        and all([written, *storages])  # FSDP frees a storage, and leaves its tensors their shapes
        and all(each.shape in (shape, shape[1:]) and each.stride(-1) == 1 for each in addends)
    )
