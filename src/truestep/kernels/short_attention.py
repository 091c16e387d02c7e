"""Calls the CPU's kernel for short examples, on which torch's own spends most of its time getting ready."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

from truestep.kernels.build import load_kernel
from truestep.kernels.dropout import attention_keys, threshold

_SOURCE = Path(__file__).with_suffix(".cpp")
_LANES = 8
_LONGEST = 512  # beyond this, torch's kernel is about as fast
_TENSORS = ("query", "key", "value", "output", "d_output", "d_query", "d_key", "d_value")
_COUNTS = ("examples", "heads", "heads_a_key", "width", "causal", "window", "threshold", "threads")


class _Heads(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("token_stride", ctypes.c_int64), ("head_stride", ctypes.c_int64))


class _Pack(ctypes.Structure):
    _fields_ = (
        *((name, _Heads) for name in _TENSORS),
        *((name, ctypes.c_void_p) for name in ("bounds", "token_keys", "channel_keys")),
        *((name, ctypes.c_int64) for name in _COUNTS),
        ("scale", ctypes.c_float),
        ("dropout", ctypes.c_float),
    )


def is_built() -> bool:
    return load_kernel(_SOURCE) is not None


def suits(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor) -> bool:
    """Whether the kernel, which reads raw addresses, can take these tensors."""
    (tokens, heads, width), lengths = query.shape, bounds.diff().tolist()
    return (
        all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in (query, key, value))
        and key.shape == value.shape == (tokens, key.shape[1], width)
        and heads % key.shape[1] == width % _LANES == 0
        and bounds[0].item() == 0 <= min(lengths) <= max(lengths) <= _LONGEST
        and sum(lengths) == tokens
    )


def run(direction: str, tensors: dict[str, Tensor], bounds: Tensor, keys: Tensor, seed: int, **rules: float) -> None:
    """`direction` is forward or backward. Fills the output, or the gradients, which must be contiguous."""
    tensors = {name: tensor if tensor.stride(2) == 1 else tensor.contiguous() for name, tensor in tensors.items()}
    bounds, (_, heads, width) = bounds.int().contiguous(), tensors["query"].shape
    channels = attention_keys(seed, heads, _LONGEST, keys.device)
    pack = _Pack(
        **{name: _Heads(tensor.data_ptr(), *tensor.stride()[:2]) for name, tensor in tensors.items()},
        bounds=bounds.data_ptr(),
        token_keys=keys.data_ptr(),
        channel_keys=channels.data_ptr(),
        threshold=threshold(rules["dropout"]),
        examples=len(bounds) - 1,
        heads=heads,
        heads_a_key=heads // tensors["key"].shape[1],
        width=width,
        threads=torch.get_num_threads(),
        **rules,
    )
    getattr(load_kernel(_SOURCE), direction)(ctypes.byref(pack))
