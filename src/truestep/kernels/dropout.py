"""Dropout whose masks belong to the tokens, so that they are the same on every layout.

Each token has a key, and each channel of each call has another: random odd 32-bit numbers. An element is kept by the
high bits of their product, which costs one multiplication. A call is known by its site's name and by how often that
has been called in the forward pass, so blocks can share a graph, and a compiler may reorder them.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
import xxhash
from torch import Tensor

from truestep.engines.internals import in_backward_pass

ATTENTION = "attention"  # the site of all attention weights, whichever kernel computes them


@dataclass
class Draws:
    """A forward pass's. An activation has the first of `layouts` that has a key for each of its rows."""

    layouts: list[Tensor] = field(default_factory=list)  # flat keys, as of the tokens and of the pooled examples
    by_site: dict[str, Tensor] = field(default_factory=dict)  # for sites whose rows are other ones
    calls: collections.Counter[str] = field(default_factory=collections.Counter)
    has_unknown_rows: bool = False


_current: Draws | None = None
_taken: dict[int, tuple[Tensor, int]] = {}  # by ticket, until the next forward pass


@contextlib.contextmanager
def drawing(draws: Draws) -> Iterator[None]:
    """Outside of this, the rows' keys come from torch's generator."""
    global _current
    _taken.clear()
    _current = draws
    try:
        yield
    finally:
        _current = None


def keep_rows(rows: Tensor) -> None:
    """The model goes on with these of its tokens alone."""
    if _current and _current.layouts:
        _current.layouts.insert(0, _current.layouts[0].index_select(0, rows))


def take_keys(site: str, rows: int, device: torch.device, tokens: Tensor | None = None) -> tuple[Tensor, int]:
    """The rows' keys, and the call's seed. `tokens` says which one each row is, where they are not all in turn."""
    # Activation checkpointing rewinds the generator, so a call that is done again gets its old ticket.
    ticket = int(torch.randint(2**62, (), device="cpu"))
    if ticket in _taken and in_backward_pass():
        return _taken[ticket]
    if draws := _current:
        known = [draws.by_site[site]] if site in draws.by_site else draws.layouts
        known = known if tokens is None else [keys.index_select(0, tokens) for keys in known[:1]]
        if (keys := next((keys for keys in known if len(keys) == rows), None)) is not None:
            draws.calls[site] += 1
            _taken[ticket] = keys, xxhash.xxh3_64_intdigest(f"{site} {draws.calls[site]}".encode()) >> 1
            return _taken[ticket]
        draws.has_unknown_rows = True
    return _random_keys(ticket, rows).to(device), 0


def channel_keys(seed: int, count: int, device: torch.device) -> Tensor:
    """More channels only add keys, so padding changes none."""
    return _channel_keys(seed, 1 << count.bit_length(), device)[:count]


@functools.lru_cache(maxsize=4096)
def _channel_keys(seed: int, count: int, device: torch.device) -> Tensor:
    return _random_keys(seed, count).to(device)


def _random_keys(seed: int, count: int) -> Tensor:
    return torch.from_numpy(np.random.SFC64(seed).random_raw(count).astype(np.int32) | 1)


def token_keys(seeds: list[int], lengths: list[int]) -> np.ndarray:
    """Of sequences in turn, by SplitMix64 from each one's seed."""
    places = np.concatenate([np.arange(length, dtype=np.uint64) for length in lengths])
    state = np.repeat(np.array(seeds, np.uint64), lengths) + places * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return (state >> np.uint64(32)).astype(np.int32) | 1


def threshold(rate: float) -> int:
    """The least product that is kept."""
    return min(round(rate * 2**32), 2**32 - 1) - 2**31


def attention_keys(seed: int, heads: int, places: int, device: torch.device) -> Tensor:
    """[places, heads]: a weight's channel is its head, and the place in the example that it looks at."""
    return channel_keys(seed, places * heads, device).view(places, heads)


@torch.library.custom_op("truestep::kept", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _kept(like: Tensor, site: str, rate: float, tokens: Tensor | None, places: Tensor | None) -> Tensor:
    if site != ATTENTION:
        keys, seed = take_keys(site, like.shape[:-1].numel(), like.device)
        products = keys.view(*like.shape[:-1], 1) * channel_keys(seed, like.shape[-1], like.device)
        return (products >= threshold(rate)).view(torch.uint8)
    rows, heads, queries, width = like.shape
    keys, seed = take_keys(site, rows * queries, like.device, tokens)
    channels = attention_keys(seed, heads, width, like.device)
    channels = (channels[None] if places is None else channels[places]).mT.contiguous()  # [rows, heads, width]
    return (keys.view(rows, 1, queries, 1) * channels[:, :, None] >= threshold(rate)).view(torch.uint8)


@_kept.register_fake
def _(like: Tensor, *_: object) -> Tensor:
    return like.new_empty(like.shape, dtype=torch.uint8)


def dropout(
    input: Tensor, site: str, rate: float, tokens: Tensor | None = None, places: Tensor | None = None
) -> Tensor:
    """Attention's weights are [rows, heads, queries, keys], an example to a row.

    Where a row has several, `tokens` says which token each query is, and `places` [rows, keys] where in its example
    each key lies.
    """
    kept = _kept(input.detach(), site, rate, tokens, places)
    if input.dtype == torch.float32 and input.is_cpu:
        return input * (kept.float() * (1 / (1 - rate)))
    return torch.ops.aten.native_dropout_backward(input, kept.bool(), 1 / (1 - rate))  # one kernel, with a wide scale
