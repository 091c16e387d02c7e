"""Attention over a pack one example at a time, so that its cost follows the examples' lengths.

It is the CPU's kernel, and a GPU's last resort. No tensor in it is quadratic in an example's length.

It is an operator of its own because the loop depends on the data: a compiled graph sees one opaque call.
Queries are [tokens, heads, width]; keys and values may have fewer heads.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truestep.kernels import internals, short_attention
from truestep.kernels.dropout import ATTENTION, attention_keys, take_keys, threshold

SPAN = 512  # queries that get their scores, or a window's mask, at one time


@dataclass(frozen=True)
class _CpuRules:
    scale: float
    causal: bool
    window: int  # a token sees those less than this far away; 0 for all
    softcap: float
    dropout: float
    first_head: int  # where these heads are some of `all_heads`, for their dropout masks
    all_heads: int
    native: bool  # truestep's own kernel is built, and may be used

    def is_short(self, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor) -> bool:
        has_masks = self.dropout < 1 and not (self.dropout and self.all_heads)
        return self.native and not self.softcap and has_masks and short_attention.suits(query, key, value, bounds)

    def run_short(self, direction: str, bounds: Tensor, keys: Tensor, seed: Tensor, **tensors: Tensor) -> None:
        rules = {"scale": self.scale, "causal": self.causal, "window": self.window, "dropout": self.dropout}
        short_attention.run(direction, tensors, bounds, keys, int(seed), **rules)

    def is_fused(self, query: Tensor, value: Tensor) -> bool:
        return query.is_cpu and not self.softcap and not self.dropout and query.shape[-1] == value.shape[-1]

    def spans(self, length: int, like: Tensor, *, fused: bool) -> Iterator[tuple[slice, slice, Tensor | None]]:
        """Yields runs of queries, the keys that they see, and a bias of minus infinity where one may not look."""
        reach = self.window if 0 < self.window < length else length
        if fused and reach == length:  # the kernel has its own causal mask
            yield slice(None), slice(None), None
            return
        for start in range(0, length, SPAN):
            stop = min(start + SPAN, length)
            first, last = max(start - reach + 1, 0), stop if self.causal else min(stop + reach - 1, length)
            bias = None
            if self.causal or reach < length:
                hidden, ahead = like.new_full((stop - start, last - first), -torch.inf), 1 if self.causal else reach
                bias = hidden.tril(start - first - reach) + hidden.triu(start - first + ahead)
            yield slice(start, stop), slice(first, last), bias

    def probabilities(self, query: Tensor, key: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """[heads, queries, keys], and the soft cap's slope."""
        scores, slope = torch.bmm(query, key.transpose(1, 2)).float().mul_(self.scale), None
        if self.softcap:
            squashed = scores.div_(self.softcap).tanh_()
            scores, slope = squashed * self.softcap, 1 - squashed.square()
        return (scores if bias is None else scores.add_(bias)).softmax(-1), slope

    def keep(self, keys: Tensor, seed: Tensor, places: slice, like: Tensor) -> Tensor:
        """Dropout's factors, from the queries' keys as [1, queries, 1]."""
        channels = attention_keys(int(seed), self.all_heads or len(like), places.stop, like.device)
        own = channels[places, self.first_head : self.first_head + len(like)].T.contiguous()[:, None]
        return (keys * own >= threshold(self.dropout)).view(torch.uint8).to(like.dtype).mul_(1 / (1 - self.dropout))


def _segments(bounds: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each example's views of the tensors, as [heads, length, ...]."""
    lengths = [stop - start for start, stop in itertools.pairwise(bounds.tolist())]
    return zip(*(tensor.transpose(0, 1).split(lengths, dim=1) for tensor in tensors), strict=True)


def _runs(bounds: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Views of the tensors for each run of examples of one length, as [examples, heads, length, ...]."""
    start = 0
    for length, run in itertools.groupby(stop - first for first, stop in itertools.pairwise(bounds.tolist())):
        stop = start + length * len(list(run))
        yield tuple(tensor[start:stop].unflatten(0, (-1, length)).transpose(1, 2) for tensor in tensors)
        start = stop


def _for_each_query_head(tensor: Tensor, heads: int) -> Tensor:
    return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], dim=1)


@torch.library.custom_op("truestep::segment_attention", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _forward(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor,
    scale: float, causal: bool, window: int, softcap: float, dropout: float, first_head: int, all_heads: int,
    native: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The output, each row's log-sum-exp where the fused kernel ran, and the dropout masks' keys and seed."""
    rules = _CpuRules(scale, causal, window, softcap, dropout, first_head, all_heads, native)
    output, log_sums, keys, seed = _empty_results(query, key, value)
    keys[:], seed[:] = take_keys(ATTENTION, len(query), query.device) if dropout else (0, 0)
    if rules.is_short(query, key, value, bounds):
        rules.run_short("forward", bounds, keys, seed, query=query, key=key, value=value, output=output)
        return output, log_sums.zero_(), keys, seed
    with torch.autocast(query.device.type, enabled=False):
        if rules.is_fused(query, value):
            for q, k, v, out, sums in _runs(bounds, query, key, value, output, log_sums):
                for own, seen, bias in rules.spans(q.shape[2], q, fused=True):
                    inputs = q[:, :, own], k[:, :, seen], v[:, :, seen]
                    out[:, :, own], sums[:, :, own] = internals.cpu_attention(
                        *inputs, is_causal=causal and bias is None, attn_mask=bias, scale=scale
                    )
            return output, log_sums, keys, seed
        key, value = (_for_each_query_head(tensor, query.shape[1]) for tensor in (key, value))
        for q, k, v, out, own_keys in _segments(bounds, query, key, value, output, keys[:, None, None]):
            for own, seen, bias in rules.spans(q.shape[1], log_sums, fused=False):
                weights, _ = rules.probabilities(q[:, own], k[:, seen], bias)
                if dropout:
                    weights *= rules.keep(own_keys[:, own], seed, seen, weights)
                out[:, own] = torch.bmm(weights.to(v.dtype), v[:, seen])
    return output, log_sums.zero_(), keys, seed


@_forward.register_fake
def _empty_results(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    output = query.new_empty((*query.shape[:2], value.shape[-1]))
    log_sums = query.new_empty(query.shape[:2], dtype=torch.promote_types(query.dtype, torch.float32))
    return (
        output,
        log_sums,
        query.new_empty(query.shape[:1], dtype=torch.int32),
        query.new_empty((1,), dtype=torch.int64),
    )


@torch.library.custom_op("truestep::segment_attention_backward", mutates_args=())
def _backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor,
    output: Tensor, log_sums: Tensor, keys: Tensor, seed: Tensor,
    scale: float, causal: bool, window: int, softcap: float, dropout: float, first_head: int, all_heads: int,
    native: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Recomputes the attention weights, so that nothing of size length x length is kept."""
    rules = _CpuRules(scale, causal, window, softcap, dropout, first_head, all_heads, native)
    if rules.is_short(query, key, value, bounds):
        results = d_query, d_key, d_value = empty_gradients(gradient, query, query, query)
        tensors = {"d_output": gradient, "d_query": d_query, "d_key": d_key, "d_value": d_value}
        rules.run_short("backward", bounds, keys, seed, query=query, key=key, value=value, **tensors)
        return _summed_over_sharers(results, key.shape[1])
    if not (fused := rules.is_fused(query, value)):
        shared_heads = key.shape[1]
        key, value = (_for_each_query_head(tensor, query.shape[1]) for tensor in (key, value))
    # Several spans add to a key's gradient, so those sums are wide.
    results = query.new_empty(query.shape), log_sums.new_zeros(key.shape), log_sums.new_zeros(value.shape)
    by_token = gradient, query, key, value, output, log_sums, keys[:, None, None], *results
    for g, q, k, v, out, sums, own_keys, dq, dk, dv in _segments(bounds, *by_token):
        for own, seen, bias in rules.spans(q.shape[1], q if fused else log_sums, fused=fused):
            inputs = g[:, own], q[:, own], k[:, seen], v[:, seen]
            if fused:
                batched = (tensor[None] for tensor in (*inputs, out[:, own], sums[:, own]))
                options = {"is_causal": causal and bias is None, "attn_mask": bias, "scale": scale}
                shares = [each[0] for each in internals.cpu_attention_backward(*batched, 0.0, **options)]
            else:
                shares = _unfused_gradients(
                    rules, *inputs, bias, functools.partial(rules.keep, own_keys[:, own], seed, seen)
                )
            dq[:, own] = shares[0]
            dk[:, seen] += shares[1]
            dv[:, seen] += shares[2]
    d_query, d_key, d_value = results if fused else _summed_over_sharers(results, shared_heads)
    return d_query, d_key.to(key.dtype), d_value.to(value.dtype)


def _unfused_gradients(
    rules: _CpuRules, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None,
    keep: Callable[[Tensor], Tensor],
) -> list[Tensor]:  # fmt: skip
    weights, slope = rules.probabilities(query, key, bias)
    kept, d_weights = weights, torch.bmm(gradient, value.mT).float()
    if rules.dropout:
        factors = keep(weights)
        kept = weights * factors
        d_weights *= factors
    d_scores = internals.softmax_backward(d_weights, weights, -1, weights.dtype)
    d_scores = (d_scores if slope is None else d_scores.mul_(slope)).mul_(rules.scale).to(query.dtype)
    return [torch.bmm(d_scores, key), torch.bmm(d_scores.mT, query), torch.bmm(kept.to(gradient.dtype).mT, gradient)]


def _summed_over_sharers(gradients: tuple[Tensor, Tensor, Tensor], shared_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """Adds up the keys' and values' gradients over the query heads that share a key head."""
    if shared_heads == gradients[0].shape[1]:
        return gradients
    d_key, d_value = (gradient.unflatten(1, (shared_heads, -1)).sum(2) for gradient in gradients[1:])
    return gradients[0], d_key, d_value


@_backward.register_fake
def empty_gradients(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.rules = inputs[4:]


def _differentiate(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    return *_backward(gradient.contiguous(), *ctx.saved_tensors, *ctx.rules), *[None] * 9


_forward.register_autograd(_differentiate, setup_context=_save)


def segment_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor,
    *, scale: float, causal: bool, window: int = 0, softcap: float = 0.0, dropout: float = 0.0,
    first_head: int = 0, all_heads: int = 0, native: bool = False,
) -> Tensor:  # fmt: skip
    """`bounds` is [examples + 1]: where each example starts, and the pack's end."""
    return _forward(query, key, value, bounds, scale, causal, window, softcap, dropout, first_head, all_heads, native)[
        0
    ]
