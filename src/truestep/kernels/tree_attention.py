"""Causal attention over a tree of tokens on a CPU, as blocks whose softmaxes are merged by their log-sum-exps.

Queries are [tokens, heads, width]. Keys and values have the open prefixes' rows first, and may have fewer heads.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.data.batching.tree import Tree
from truestep.kernels import internals
from truestep.kernels.segment_attention import SPAN, empty_gradients

_HIDDEN = -1e30  # finite, as a window may hide a whole block from a query


@dataclasses.dataclass(frozen=True)
class TreeIndex:
    """A tree as attention reads it."""

    span: Tensor  # on the host: the open prefixes' tokens, and whether this is a prefix
    blocks: Tensor  # on the host, flat: a block's first and last query and row, and whether it is causal
    positions: Tensor  # [rows]
    bounds: Tensor  # [sequences + 1]: of their own tokens
    rows: Tensor  # [the unshared pack's tokens]
    computed: Tensor  # [tokens]: where each is in the unshared pack

    @classmethod
    def of(cls, tree: Tree, *, is_prefix: bool = False) -> "TreeIndex":
        bounds, prefix = tree.bounds, tree.prefix
        blocks = [(start, stop, prefix + start, prefix + stop, 1) for start, stop in itertools.pairwise(bounds)]
        blocks += [(*block, 0) for block in tree.blocks()]
        places = list(map(np.arange, tree.shared, tree.lengths))
        computed = [own + start for own, start in zip(places, np.cumsum([0, *tree.lengths]), strict=False)]
        positions, rows, computed_places = (
            torch.from_numpy(np.concatenate(parts))
            for parts in ([np.arange(prefix), *places], list(tree.rows()), computed)
        )
        span = torch.tensor([prefix, int(is_prefix)])
        flat = torch.tensor([*itertools.chain(*blocks)])  # no view, whose base of one row would be compiled anew
        return cls(span, flat, positions, torch.tensor(bounds, dtype=torch.int32), rows, computed_places)

    def to(self, device: torch.device) -> "TreeIndex":
        moved = ("positions", "bounds", "rows", "computed")
        return dataclasses.replace(self, **{name: getattr(self, name).to(device, non_blocking=True) for name in moved})


def _blocks(blocks: Tensor, positions: Tensor, query: Tensor, window: int) -> Iterator[tuple[slice, slice, bool, Any]]:
    """Yields each block's queries and rows, whether it is those queries' first, and its bias.

    A first block without a bias is causal. One that a window cuts comes in spans, so that its bias stays small.
    """
    places = positions[len(positions) - len(query) :]
    for first, last, first_row, last_row, causal in blocks.view(-1, 5).tolist():
        if not window or places[first:last].max() - positions[first_row] < window:
            yield slice(first, last), slice(first_row, last_row), bool(causal), None
            continue
        for queries in (slice(start, min(start + SPAN, last)) for start in range(first, last, SPAN)):
            too_far = max(int(places[queries].min() - positions[first_row]) - window + 1, 0)
            rows = slice(first_row + too_far, first_row + queries.stop - first if causal else last_row)
            if rows.start < rows.stop:
                behind = places[queries, None] - positions[rows]
                bias = query.new_zeros(behind.shape)
                bias.masked_fill_((behind >= window) | (behind < 0), max(_HIDDEN, torch.finfo(query.dtype).min))
                yield queries, rows, bool(causal), bias


def _by_head(*tensors: Tensor) -> Iterator[Tensor]:
    return (tensor.transpose(0, 1)[None] for tensor in tensors)


@torch.library.custom_op("truestep::tree_attention", mutates_args=())
def _forward(
    query: Tensor, key: Tensor, value: Tensor, blocks: Tensor, positions: Tensor, scale: float, window: int
) -> tuple[Tensor, Tensor]:
    log_sums = _empty_results(query)[1]
    output = log_sums.new_empty(query.shape)
    with torch.autocast(query.device.type, enabled=False):
        for queries, rows, is_first, bias in _blocks(blocks, positions, query, window):
            inputs = _by_head(query[queries], key[rows], value[rows])
            results = internals.cpu_attention(*inputs, is_causal=is_first and bias is None, attn_mask=bias, scale=scale)
            own, sums = (result[0].transpose(0, 1) for result in results)
            if is_first:
                output[queries], log_sums[queries] = own, sums
            else:
                log_sums[queries] = torch.logaddexp(log_sums[queries], sums)
                output[queries].lerp_(own.to(output.dtype), (sums - log_sums[queries]).exp_()[..., None])
    return output.to(query.dtype), log_sums


@_forward.register_fake
def _empty_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=wide)


@torch.library.custom_op("truestep::tree_attention_backward", mutates_args=())
def _backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, blocks: Tensor, positions: Tensor,
    output: Tensor, log_sums: Tensor, scale: float, window: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Given the merged output and log-sum-exps, a block's usual backward pass gives its share."""
    d_query, d_key, d_value = (log_sums.new_zeros(tensor.shape) for tensor in (query, key, value))
    for queries, rows, is_first, bias in _blocks(blocks, positions, query, window):
        inputs = _by_head(gradient[queries], query[queries], key[rows], value[rows], output[queries], log_sums[queries])
        shares = internals.cpu_attention_backward(*inputs, 0.0, is_first and bias is None, attn_mask=bias, scale=scale)
        for total, share in zip(_by_head(d_query[queries], d_key[rows], d_value[rows]), shares, strict=True):
            total += share
    return d_query.to(query.dtype), d_key.to(key.dtype), d_value.to(value.dtype)


_backward.register_fake(empty_gradients)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.rules = inputs[5:]


def _differentiate(ctx: Any, gradient: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    return *_backward(gradient.contiguous(), *ctx.saved_tensors, *ctx.rules), *[None] * 4


_forward.register_autograd(_differentiate, setup_context=_save)


def tree_attention(query: Tensor, key: Tensor, value: Tensor, tree: TreeIndex, scale: float, window: int) -> Tensor:
    return _forward(query, key, value, tree.blocks, tree.positions, scale, window)[0]
