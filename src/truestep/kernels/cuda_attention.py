"""Attention over a pack on a GPU. No kernel here waits for the host. Queries are [tokens, heads, width].

| Kernel | Takes |
|---|---|
| `flash` | 16 bits, heads up to 256 wide, from Ampere on |
| `flex` | a soft cap without dropout, where the run may compile |
| `in_rows` | all the rest, unless its mask would be too large: `segment_attention` has none |
"""

import functools
import inspect
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.attention.varlen import varlen_attn

from truestep.compile.internals import compile_settings
from truestep.kernels.internals import flash_attention

# cuDNN's kernel builds a plan for each new shape, which takes longer than many steps.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_SHARED_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # before that option, it took them anyway
_FLEX_BLOCK = 128
_LONGEST_MASK = 8192


class Rules(NamedTuple):
    scale: float
    causal: bool
    window: int = 0  # a token sees those less than this far away; 0 for all
    softcap: float = 0.0
    dropout: float = 0.0
    first_head: int = 0  # where these heads are some of `all_heads`, for their dropout masks
    all_heads: int = 0


def flash_takes(query: Tensor, value: Tensor, rules: Rules) -> bool:
    width, gpu = query.shape[-1], _flash_capability(query.is_cuda)
    if not gpu or query.dtype == torch.float32 or rules.softcap or width % 8 or width != value.shape[-1]:
        return False
    # Other GPUs lack the shared memory for some backward passes.
    has_room = width <= 192 or (width > 224 and not rules.dropout) or gpu in (80, 90, 100)
    return width <= 256 and has_room


@torch.compiler.assume_constant_result
def _flash_capability(is_cuda: bool) -> int:
    """The GPU's compute capability, such as 90 for Hopper, or 0 for one without FlashAttention."""
    major, minor = torch.cuda.get_device_capability() if is_cuda else (0, 0)
    return 10 * major + minor if major >= 8 and torch.backends.cuda.is_flash_attention_available() else 0


def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    longest: int,
    rules: Rules,
    query_bounds: Tensor | None = None,
) -> Tensor:
    """Runs FlashAttention. If a sequence has fewer queries than keys, they belong to its last tokens."""
    left = rules.window - 1  # -1 is no limit
    right = 0 if rules.causal else left
    arguments = (query, key, value, bounds if query_bounds is None else query_bounds, bounds, longest, longest)
    # `varlen_attn` has no dropout, and from torch 2.14 on gives cuDNN the calls in which every token sees every other.
    if rules.dropout or not (rules.causal or rules.window):
        reach = {"window_size_left": left, "window_size_right": right} if rules.window else {}
        return flash_attention(*arguments, rules.dropout, rules.causal, False, scale=rules.scale, **reach)[0]
    shared = {"enable_gqa": True} if _SHARED_HEADS and key.shape[1] != query.shape[1] else {}
    return varlen_attn(*arguments, scale=rules.scale, window_size=(left, right), **shared)  # type: ignore[arg-type,return-value]


def flex(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, rules: Rules) -> Tensor:
    """FlexAttention is fused only when compiled, so it is compiled in an eager block too."""
    if torch.compiler.is_compiling():
        return _flex(query, key, value, bounds, rules)
    with compile_settings():
        return _compiled_flex()(query, key, value, bounds, rules)


@functools.cache
def _compiled_flex() -> Callable[..., Tensor]:
    return torch.compile(_flex, dynamic=True)


def _flex(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, rules: Rules) -> Tensor:
    cap, tokens = rules.softcap, len(query)
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    output = flex_attention(
        query,
        key,
        value,
        score_mod=lambda score, *_: cap * (score / cap).tanh(),
        block_mask=block_mask(bounds, tokens, rules),
        scale=rules.scale,
        enable_gqa=True,
        kernel_options={"FORCE_USE_FLEX_ATTENTION": True},  # one kernel for short packs too
    )
    return output[0].transpose(0, 1)


def block_mask(bounds: Tensor, tokens: int, rules: Rules) -> BlockMask:
    """FlexAttention's mask, made from the examples' bounds. `create_block_mask` would look at every pair."""
    blocks = (tokens + _FLEX_BLOCK - 1) // _FLEX_BLOCK
    places = torch.arange(blocks * _FLEX_BLOCK, device=bounds.device, dtype=bounds.dtype)
    examples = torch.searchsorted(bounds, places, right=True).clamp(max=len(bounds) - 1)
    # The first and the last key that each query sees. Both only grow, and a mask of tensors alone compiles once.
    reach = rules.window - 1 if rules.window else 2**30
    first = torch.maximum(bounds[examples - 1], places - reach)
    last = torch.minimum(bounds[examples] - 1, places if rules.causal else places + reach)
    starts, ends = places[::_FLEX_BLOCK], places[_FLEX_BLOCK - 1 :: _FLEX_BLOCK]
    meet = ((first[::_FLEX_BLOCK, None] <= ends) & (starts <= last[_FLEX_BLOCK - 1 :: _FLEX_BLOCK, None])).int()[
        None, None
    ]
    return BlockMask.from_kv_blocks(
        meet.sum(-1, dtype=torch.int32),
        meet.argsort(dim=-1, descending=True, stable=True).int(),
        BLOCK_SIZE=_FLEX_BLOCK,
        mask_mod=lambda _, __, query, key: (first[query] <= key) & (key <= last[query]),
        seq_lengths=(tokens, tokens),
    )


def flex_builds(width: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether FlexAttention works here. Triton fails on some GPUs and widths, fatally so in a backward pass."""
    heads = [torch.randn(200, count, width, dtype=dtype, device=device, requires_grad=True) for count in (4, 2, 2)]
    (query, key, value), rules = heads, Rules(width**-0.5, causal=True, softcap=2.0)
    bounds, rows = torch.tensor([0, 70, 200], dtype=torch.int32, device=device), lay_in_rows([70, 130]).to(device)
    try:
        outputs = flex(query, key, value, bounds, rules), in_rows(query, key, value, rows, rules)
        found, expected = ([out, *torch.autograd.grad(out.float().square().sum(), heads)] for out in outputs)
    except Exception:
        logging.getLogger(__name__).warning("FlexAttention failed its check", exc_info=True)
        return False
    return all((a - b).float().norm() <= 0.05 * b.float().norm() for a, b in zip(found, expected, strict=True))


def lay_in_rows(lengths: Sequence[int]) -> Tensor:
    """[rows, longest]: whose token each place holds, or -1. The examples keep their order, and none is cut."""
    width, starts, end = max(lengths), [], 0
    for length in lengths:
        starts.append(end if end % width + length <= width else end + -end % width)
        end = starts[-1] + length
    rows = np.full(end + -end % width, -1, dtype=np.int32)
    for index, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        rows[start : start + length] = index
    return torch.from_numpy(rows).view(-1, width)


def in_rows_takes(rows: Tensor, rules: Rules) -> bool:
    return rows.shape[1] <= _LONGEST_MASK or (len(rows) == 1 and not rules.window and not rules.softcap)


def _visible(rows: Tensor, rules: Rules) -> Tensor:
    """[rows, 1, longest, longest]: which keys each query sees."""
    across = torch.arange(rows.shape[1], device=rows.device)
    behind = across[:, None] - across
    near = (behind.abs() < (rules.window or 2**30)) & (behind >= (0 if rules.causal else -(2**30)))
    return ((rows[:, :, None] == rows[:, None]) & near)[:, None]


def in_rows(query: Tensor, key: Tensor, value: Tensor, rows: Tensor, rules: Rules) -> Tensor:
    """Ordinary masked attention on the pack, folded as `lay_in_rows` says.

    Not the memory-efficient kernel's own variable-length mode: its two passes draw different dropout masks.
    """
    tokens = (rows >= 0).flatten().cumsum(0) - 1  # a gap repeats the token before it, and only gaps see it
    heads, places = query.shape[1], torch.searchsorted(tokens, torch.arange(len(query), device=rows.device))
    query, key, value = (
        tensor.index_select(0, tokens).unflatten(0, rows.shape).transpose(1, 2) for tensor in (query, key, value)
    )
    key, value = (tensor.repeat_interleave(heads // tensor.shape[1], dim=1) for tensor in (key, value))
    if rules.softcap:
        scores = ((query @ key.mT).float() * (rules.scale / rules.softcap)).tanh() * rules.softcap
        weights = scores.masked_fill(~_visible(rows, rules), -torch.inf).softmax(-1).to(value.dtype)
        output = torch.nn.functional.dropout(weights, rules.dropout) @ value
    else:
        # One row is one example, which may be long. Without a mask, the kernel skips what lies ahead.
        mask, causal = (None, rules.causal) if len(rows) == 1 and not rules.window else (_visible(rows, rules), False)
        with sdpa_kernel(WITHOUT_CUDNN):
            attend = torch.nn.functional.scaled_dot_product_attention
            output = attend(query, key, value, mask, rules.dropout, is_causal=bool(causal), scale=rules.scale)
    return output.transpose(1, 2).flatten(0, 1).index_select(0, places)
