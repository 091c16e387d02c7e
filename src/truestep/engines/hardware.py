"""What this machine can do well: the precision to compute in, and the allocator's settings."""

import ctypes
import sys
from collections.abc import Callable

import torch

from truestep.config.layout import Layout
from truestep.errors import UsageError

DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def resolve_precision(layout: Layout, device: torch.device, notify: Callable[[str], None]) -> str:
    """One of DTYPES' keys. Also applies `tf32`."""
    asked = layout.mixed_precision
    if device.type == "cuda":
        if layout.tf32 is not None:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = layout.tf32
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        if asked == "bf16" and not has_bf16:
            raise UsageError("This GPU has no bf16. Use --mixed_precision fp16 or no.")
        return asked if asked != "auto" else "bf16" if has_bf16 else "no"
    if layout.tf32:
        notify("--tf32 is ignored: it is a setting of CUDA's, and this run is on the CPU.")
    if asked == "bf16" and not cpu_has("bf16"):
        notify("Warning: this CPU has no bf16 instructions. bf16 may be 100x slower than --mixed_precision no.")
    if asked == "fp16" and not cpu_has("fp16"):
        notify("Warning: this CPU has no fp16 instructions, so the run is in fp32.")
        return "no"
    return "no" if asked == "auto" else asked


def cpu_has(precision: str) -> bool:
    if precision == "bf16":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported()


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. By default it returns each to the kernel, and every step faults them in again."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt is not None:
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def is_out_of_memory(error: BaseException) -> bool:
    on_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)
