"""The engines' uses of torch's private names, and their changes to the whole process, each of which is undone."""

import contextlib
import ctypes
import functools
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor as FakeTensor
from torch._subclasses import FakeTensorMode as FakeTensorMode
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

BatchNorm, Dropout = nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd
divide_each_, norm_of_each = torch._foreach_div_, torch._foreach_norm
grouped_matmul = torch.ops.aten._grouped_mm.default
read_scalar = torch.ops.aten._local_scalar_dense.default  # what `item` and `bool` come to
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from malloc.h
_LARGE_BLOCK = 2**25
_keeping = threading.Lock()  # held by the outermost caller


def cpu_has(precision: str) -> bool:
    if precision == "bf16":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported()


def free_gather_buffers_at_once(root: Any) -> None:
    """FSDP keeps a gather's buffer until the next gather ends, to overlap CUDA streams. A CPU has no streams."""
    root._set_unshard_async_op(True)


def compile_as_unsharded(block: nn.Module) -> None:
    """Removes the mark by which Dynamo knows FSDP's modules. A block is compiled inside FSDP's hooks, so it needs none.

    Dynamo takes a marked module's integers, such as a head's width, for variables, and traces several times slower.
    """
    for module in block.modules():
        vars(module).pop("_is_fsdp_managed_module", None)


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def broadcast_from_chief(tensors: list[Tensor]) -> None:
    torch.distributed._broadcast_coalesced(torch.distributed.group.WORLD, tensors, 2**26, 0)  # type: ignore[arg-type]


def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """A scheduler warns if it moves on before its optimizer has."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


@contextlib.contextmanager
def allowing_tf32(allowed: bool) -> Iterator[None]:
    """Sets torch's older TF32 switches, which set the newer too. Setting only the newer breaks reading the older."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


@contextlib.contextmanager
def replacing_cpu_kernels(replacements: Mapping[str, Callable[..., Tensor | None]]) -> Iterator[None]:
    """Puts functions before aten's CPU kernels, by name. Where one returns None, torch's own kernel runs."""

    @torch._disable_dynamo  # around a graph break, Dynamo would trace into the dispatcher
    def call(replacement: Callable[..., Tensor | None], original: Any, keys: Any, *args: Any, **kwargs: Any) -> Tensor:
        result = replacement(*args, **kwargs)
        return original.call_boxed(keys, *args, **kwargs) if result is None else result

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            for name, replacement in replacements.items():
                kernel = functools.partial(call, replacement, torch.library.get_kernel(f"aten::{name}", "CPU"))
                library.impl(name, kernel, "CPU", with_keyset=True, allow_override=True)
        yield


def multiplying_bf16_in_fp32() -> contextlib.AbstractContextManager[None]:
    """Multiplies bf16 matrices in fp32. Without bf16 instructions, torch also sums in fp32, but 20 times slower."""

    def widened(product: Callable[..., Tensor], *tensors: Tensor, **options: Any) -> Tensor | None:
        if any(each.dtype != torch.bfloat16 for each in tensors):
            return None
        return product(*(each.float() for each in tensors), **options).bfloat16()

    names = "mm", "addmm", "bmm"
    return replacing_cpu_kernels({name: functools.partial(widened, getattr(torch, name)) for name in names})


@contextlib.contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """Has glibc reuse large blocks. By default it returns each to the kernel, and every step faults them in again."""
    if device.type != "cpu" or _keeping.locked() or not hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        yield
        return
    with _keeping:
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_MMAP_MAX, 0)
        try:
            yield
        finally:
            # glibc cannot be asked, nor made to adapt again. These are the values at which its adapting ends.
            for setting, value in ((_MMAP_MAX, 2**16), (_MMAP_THRESHOLD, _LARGE_BLOCK), (_TRIM_THRESHOLD, 2**26)):
                libc.mallopt(setting, value)
            libc.malloc_trim(0)


def return_large_blocks(largest: int) -> None:
    """Has glibc unmap large blocks again if gathered weights, of `largest` bytes, would leave holes in the heap."""
    if largest > _LARGE_BLOCK:
        unmap_freed_blocks(_LARGE_BLOCK)


def unmap_freed_blocks(least: int) -> None:
    """Undoes `keeping_freed_memory` for blocks of so many bytes and more."""
    if _keeping.locked():
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 2**16)
        libc.mallopt(_MMAP_THRESHOLD, least)
        libc.malloc_trim(0)  # returns the memory that loading has freed


def last_means(loss: Tensor) -> tuple[int, bool]:
    """How many means the loss adds up as they are, and whether its last operations take any mean or quotient."""
    nodes: list[tuple[Any, bool]] = [(loss.grad_fn, True)] if loss.grad_fn else []
    seen, count, divides = set(), 0, False
    for node, is_direct in nodes:
        if node is None or node in seen:
            continue
        seen.add(node)
        name = type(node).__name__
        is_mean = name.startswith("Mean") or getattr(node, "_saved_reduction", None) == 1  # at::Reduction::Mean
        adds = bool(re.match("AddB|Sub|Neg|ToCopy|View|Squeeze|Clone|Alias|(Register)?(Pre|Post)Backward", name))
        # Only a scalar's factor is read, as reading one inside a recomputed block would run the block again.
        scales = name == "MulBackward0" and node.next_functions[0][0] and not node._input_metadata[0].shape
        is_fraction = bool(scales and 0 < abs(node._saved_other) < 1)
        is_opaque = not adds and isinstance(node, BackwardCFunction)  # a compiled or a fused loss
        count += is_mean and is_direct
        divides |= is_mean or is_fraction or is_opaque or name.startswith("Div")
        if adds or re.match("MulB|Sum|Stack|Select|Sqrt", name):
            nodes += [(after, is_direct and adds) for after, _ in node.next_functions]
    return count, divides
