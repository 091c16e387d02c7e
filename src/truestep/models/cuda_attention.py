"""torch's variable-length attention kernels for CUDA. Queries are [tokens, heads, width]."""

from typing import Any

import torch
from torch import Tensor

from truestep.models.segment_attention import empty_gradients


def cuda_kernel(query: Tensor, value: Tensor, window: int) -> Any:
    width = query.shape[-1]
    if width % 8 or width != value.shape[-1]:
        return None
    if query.dtype != torch.float32 and width <= 128 and _has_flash_attention():
        return flash_varlen
    return None if window else efficient_varlen


@torch.compiler.assume_constant_result
def _has_flash_attention() -> bool:
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability() >= (8, 0)


def flash_varlen(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor,
    longest: int, scale: float, causal: bool, window: int, dropout: float,
) -> Tensor:  # fmt: skip
    """torch's FlashAttention. Its public wrapper, `varlen_attn`, has no dropout."""
    reach = {"window_size_left": window - 1, "window_size_right": 0 if causal else window - 1} if window else {}
    arguments = (query, key, value, bounds, bounds, longest, longest, dropout, causal, False)
    return torch.ops.aten._flash_attention_forward(*arguments, scale=scale, **reach)[0]


def efficient_varlen(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor,
    longest: int, scale: float, causal: bool, window: int, dropout: float,
) -> Tensor:  # fmt: skip
    """torch's memory-efficient kernel, for fp32 and for older GPUs."""
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    tensors = (tensor[None].contiguous() for tensor in (query, key, value))
    return _Efficient.apply(*tensors, bounds, longest, scale, causal, dropout)[0]


class _Efficient(torch.autograd.Function):
    """torch's own derivative cannot be compiled: the shape function of its backward operator lacks an argument."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, *rules: Any) -> Tensor:
        ctx.rules = longest, scale, causal, dropout = rules
        arguments = (query, key, value, None, bounds, bounds, longest, longest, dropout, int(causal), True)
        results = torch.ops.aten._efficient_attention_forward(*arguments, scale=scale)
        ctx.save_for_backward(query, key, value, bounds, *results[:4])
        return results[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *_efficient_backward(gradient.contiguous(), *ctx.saved_tensors, *ctx.rules), *[None] * 5


@torch.library.custom_op("truestep::efficient_attention_backward", mutates_args=())
def _efficient_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor,
    output: Tensor, log_sums: Tensor, seed: Tensor, offset: Tensor,
    longest: int, scale: float, causal: bool, dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    tensors = (gradient, query, key, value, None, output, bounds, bounds)
    rules = (longest, longest, log_sums, dropout, seed, offset, int(causal), False)
    d_query, d_key, d_value, _ = torch.ops.aten._efficient_attention_backward(*tensors, *rules, scale=scale)
    return d_query.contiguous(), d_key.contiguous(), d_value.contiguous()


_efficient_backward.register_fake(empty_gradients)
