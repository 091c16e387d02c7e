"""Attention over a pack on a CPU, one example at a time, so that its cost follows the examples' lengths.

It is an operator of its own because the loop depends on the data: a compiled graph sees one opaque call.
Queries are [tokens, heads, width]; keys and values may have fewer heads.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truestep.kernels import internals, short_attention
from truestep.kernels.dropout import ATTENTION, attention_keys, take_keys, threshold


@dataclass(frozen=True)
class _CpuRules:
    scale: float
    causal: bool
    window: int  # a token sees those less than this far away; 0 for all
    softcap: float
    dropout: float
    native: bool  # truestep's own kernel is built, and may be used

    def is_short(self, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor) -> bool:
        return (
            self.native and not self.softcap and self.dropout < 1 and short_attention.suits(query, key, value, bounds)
        )

    def run_short(self, direction: str, bounds: Tensor, keys: Tensor, seed: Tensor, **tensors: Tensor) -> None:
        rules = {"scale": self.scale, "causal": self.causal, "window": self.window, "dropout": self.dropout}
        short_attention.run(direction, tensors, bounds, keys, int(seed), **rules)

    def is_fused(self, query: Tensor, value: Tensor) -> bool:
        return not self.softcap and not self.dropout and query.shape[-1] == value.shape[-1]

    def bias(self, length: int, like: Tensor, *, causal: bool) -> Tensor | None:
        """[length, length], with minus infinity where a token may not look."""
        windowed = 0 < self.window < length
        if not windowed and not causal:
            return None
        hidden = like.new_full((length, length), -torch.inf)
        before = hidden.tril(-self.window) if windowed else 0
        return before + hidden.triu(1 if causal else self.window)

    def probabilities(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor | None]:
        """[heads, length, length], and the soft cap's slope."""
        scores, slope = torch.bmm(query, key.transpose(1, 2)).float().mul_(self.scale), None
        if self.softcap:
            squashed = scores.div_(self.softcap).tanh_()
            scores, slope = squashed * self.softcap, 1 - squashed.square()
        if (bias := self.bias(scores.shape[-1], scores, causal=self.causal)) is not None:
            scores += bias
        return scores.softmax(-1), slope

    def keep(self, keys: Tensor, seed: Tensor, like: Tensor) -> Tensor:
        """Dropout's factors for one example, from its tokens' keys as [1, length, 1]."""
        channels = attention_keys(int(seed), like.shape[0], like.shape[1], like.device).T.contiguous()[:, None]
        mask = (keys * channels >= threshold(self.dropout)).view(torch.uint8)
        return mask.to(like.dtype).mul_(1 / (1 - self.dropout))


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
    scale: float, causal: bool, window: int, softcap: float, dropout: float, native: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The output, each row's log-sum-exp where the fused kernel ran, and the dropout masks' keys and seed."""
    rules = _CpuRules(scale, causal, window, softcap, dropout, native)
    output, log_sums, keys, seed = _empty_results(query, key, value)
    keys[:], seed[:] = take_keys(ATTENTION, len(query), query.device) if dropout else (0, 0)
    if rules.is_short(query, key, value, bounds):
        rules.run_short("forward", bounds, keys, seed, query=query, key=key, value=value, output=output)
        return output, log_sums.zero_(), keys, seed
    with torch.autocast(query.device.type, enabled=False):
        if rules.is_fused(query, value):
            for q, k, v, out, sums in _runs(bounds, query, key, value, output, log_sums):
                bias = rules.bias(q.shape[2], q, causal=causal) if 0 < window < q.shape[2] else None
                results = internals.cpu_attention(
                    q, k, v, is_causal=causal and bias is None, attn_mask=bias, scale=scale
                )
                out.copy_(results[0])
                sums.copy_(results[1])
            return output, log_sums, keys, seed
        key, value = (_for_each_query_head(tensor, query.shape[1]) for tensor in (key, value))
        for q, k, v, out, own_keys in _segments(bounds, query, key, value, output, keys[:, None, None]):
            weights, _ = rules.probabilities(q, k)
            if dropout:
                weights *= rules.keep(own_keys, seed, weights)
            out.copy_(torch.bmm(weights.to(v.dtype), v))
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
    scale: float, causal: bool, window: int, softcap: float, dropout: float, native: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Recomputes the attention weights, so that nothing of size length x length is kept."""
    rules = _CpuRules(scale, causal, window, softcap, dropout, native)
    if rules.is_short(query, key, value, bounds):
        results = d_query, d_key, d_value = empty_gradients(gradient, query, query, query)
        tensors = {"d_output": gradient, "d_query": d_query, "d_key": d_key, "d_value": d_value}
        rules.run_short("backward", bounds, keys, seed, query=query, key=key, value=value, **tensors)
        return _summed_over_sharers(results, key.shape[1])
    if rules.is_fused(query, value):
        results = empty_gradients(gradient, query, key, value)
        for *inputs, dq, dk, dv in _segments(bounds, gradient, query, key, value, output, log_sums, *results):
            length = dq.shape[1]
            bias = rules.bias(length, dq, causal=causal) if 0 < window < length else None
            batched = (tensor[None] for tensor in inputs)
            own = internals.cpu_attention_backward(*batched, 0.0, causal and bias is None, attn_mask=bias, scale=scale)
            for target, source in zip((dq, dk, dv), own, strict=True):
                target.copy_(source[0])
        return results
    shared_heads = key.shape[1]
    key, value = (_for_each_query_head(tensor, query.shape[1]) for tensor in (key, value))
    results = empty_gradients(gradient, query, key, value)
    for g, q, k, v, own_keys, dq, dk, dv in _segments(
        bounds, gradient, query, key, value, keys[:, None, None], *results
    ):
        weights, slope = rules.probabilities(q, k)
        kept, d_weights = weights, torch.bmm(g, v.transpose(1, 2)).float()
        if dropout:
            keep = rules.keep(own_keys, seed, weights)
            kept = weights * keep
            d_weights *= keep
        dv.copy_(torch.bmm(kept.to(g.dtype).transpose(1, 2), g))
        d_scores = internals.softmax_backward(d_weights, weights, -1, weights.dtype)
        d_scores = (d_scores if slope is None else d_scores.mul_(slope)).mul_(scale).to(q.dtype)
        dq.copy_(torch.bmm(d_scores, k))
        dk.copy_(torch.bmm(d_scores.transpose(1, 2), q))
    return _summed_over_sharers(results, shared_heads)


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
    return *_backward(gradient.contiguous(), *ctx.saved_tensors, *ctx.rules), *[None] * 7


_forward.register_autograd(_differentiate, setup_context=_save)


def segment_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor,
    *, scale: float, causal: bool, window: int = 0, softcap: float = 0.0, dropout: float = 0.0, native: bool = False,
) -> Tensor:  # fmt: skip
    """`bounds` is [examples + 1]: where each example starts, and the pack's end."""
    return _forward(query, key, value, bounds, scale, causal, window, softcap, dropout, native)[0]
