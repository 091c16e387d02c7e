"""Dropout whose masks belong to the tokens, so that they are the same on every layout.

Each token has a key, and each channel of each call has another: random odd 32-bit numbers. An element is kept by the
high bits of their product, which costs one multiplication. A call is known by its site's name and by how often that
has been called in the forward pass, so blocks can share a graph, and a compiler may reorder them.
"""

import collections
import contextlib
import contextvars
import functools
import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from typing_extensions import override

from truestep.engines.device_traits import traits_of
from truestep.engines.internals import FakeTensor, in_backward_pass

ATTENTION = "attention"  # the site of all attention weights, whichever kernel computes them


@dataclass
class Draws:
    """The dropout keys of one forward pass. An activation takes the first layout with a key for each row."""

    layouts: list[Tensor] = field(default_factory=list)  # flat keys, as of the tokens and of the pooled examples
    by_site: dict[str, Tensor] = field(default_factory=dict)  # for sites whose rows are other ones
    calls: collections.Counter[str] = field(default_factory=collections.Counter)
    taken: dict[int, tuple[Tensor, int]] = field(default_factory=dict)  # each call's keys and seed, by its ticket
    has_unknown_rows: bool = False
    tiles: list["Draws"] = field(default_factory=list)  # which a recomputation needs for as long as it needs these


# A module's dropout takes no argument, so it finds the pass's draws here, while that pass runs.
_current: contextvars.ContextVar[Draws | None] = contextvars.ContextVar("draws", default=None)
# A recomputation runs outside its pass, on autograd's thread. An entry lasts only as long as that pass's draws do.
_owners: weakref.WeakValueDictionary[int, Draws] = weakref.WeakValueDictionary()  # by ticket


@contextlib.contextmanager
def drawing(draws: Draws) -> Iterator[None]:
    """Makes dropout use these draws. Outside of this block, the rows' keys come from torch's generator."""
    token = _current.set(draws)
    try:
        yield
    finally:
        _current.reset(token)


def keep_rows(rows: Tensor) -> None:
    """Tells dropout that the model goes on with only these of its tokens."""
    if (draws := _current.get()) and draws.layouts:
        draws.layouts.insert(0, draws.layouts[0].index_select(0, rows))


def drawing_by_tile(rows: int) -> Iterator[contextlib.AbstractContextManager[None]]:
    """For a module that runs on so many tokens at a time: each tile's draws, which give it the masks of one call."""
    draws = _current.get()
    if not (draws and draws.layouts):
        yield from itertools.repeat(contextlib.nullcontext())
        return
    before = draws.calls
    for keys in draws.layouts[0].split(rows):
        draws.calls = before.copy()
        draws.tiles.append(Draws([keys], calls=draws.calls))
        yield drawing(draws.tiles[-1])


def take_keys(site: str, rows: int, device: torch.device, tokens: Tensor | None = None) -> tuple[Tensor, int]:
    """The rows' keys, and the call's seed. `tokens` says which one each row is, where they are not all in turn."""
    # Activation checkpointing rewinds the generator, so a call that is done again gets its old ticket.
    ticket = int(torch.randint(2**62, (), device="cpu"))
    if (owner := _owners.get(ticket)) and in_backward_pass():
        return owner.taken[ticket]
    if draws := _current.get():
        known = [draws.by_site[site]] if site in draws.by_site else draws.layouts
        known = known if tokens is None else [keys.index_select(0, tokens) for keys in known[:1]]
        if (keys := next((keys for keys in known if len(keys) == rows), None)) is not None:
            draws.calls[site] += 1
            _owners[ticket] = draws
            draws.taken[ticket] = keys, xxhash.xxh3_64_intdigest(f"{site} {draws.calls[site]}".encode()) >> 1
            return draws.taken[ticket]
        draws.has_unknown_rows = True
    return _random_keys(ticket, rows, device), 0


def channel_keys(seed: int, count: int, device: torch.device) -> Tensor:
    """A key for each channel. Asking for more channels only adds keys, so padding changes none."""
    return _channel_keys(seed, 1 << count.bit_length(), device)[:count]


@functools.lru_cache(maxsize=4096)
def _channel_keys(seed: int, count: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a later call may save them for its backward pass
        return _random_keys(seed, count, device)


def _random_keys(seed: int, count: int, device: torch.device) -> Tensor:
    keys = torch.from_numpy(np.random.SFC64(seed).random_raw(count).astype(np.int32) | 1)
    return keys.to(device, non_blocking=True)  # which does not wait for a GPU's work


def token_keys(seeds: list[int], lengths: list[int]) -> np.ndarray:
    """A key for each token of the sequences in turn, by SplitMix64 from each sequence's seed."""
    places = np.concatenate([np.arange(length, dtype=np.uint64) for length in lengths])
    state = np.repeat(np.array(seeds, np.uint64), lengths) + places * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return (state >> np.uint64(32)).astype(np.int32) | 1


def threshold(rate: float) -> int:
    """The least product of two keys for which dropout keeps an element."""
    return min(round(rate * 2**32), 2**32 - 1) - 2**31


def attention_keys(seed: int, heads: int, places: int, device: torch.device) -> Tensor:
    """[places, heads]: a weight's channel is its head, and the place in the example that it looks at."""
    return channel_keys(seed, places * heads, device).view(places, heads)


def _keys_of(
    shape: Sequence[int], device: torch.device, site: str, tokens: Tensor | None, places: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The keys of a call's rows, and those of its channels: for attention as [1 or rows, heads, keys]."""
    if site != ATTENTION:
        keys, seed = take_keys(site, math.prod(shape[:-1]), device)
        return keys, channel_keys(seed, shape[-1], device)
    rows, heads, queries, width = shape
    keys, seed = take_keys(site, rows * queries, device, tokens)
    channels = attention_keys(seed, heads, width, device)
    return keys, (channels[None] if places is None else channels[places]).mT.contiguous()


def _joined_keys(after: Tensor, shape: Sequence[int], *rest: Any) -> Tensor:
    """The rows' and channels' keys in one new tensor, as a compiled graph may overwrite an operator's result."""
    return torch.cat([keys.flatten() for keys in _keys_of(shape, after.device, *rest)])


def _empty_keys(after: Tensor, shape: Sequence[int], site: str, _: Any, places: Tensor | None) -> Tensor:
    return after.new_empty(sum(map(math.prod, _key_shapes(shape, site, places))), dtype=torch.int32)


def _key_shapes(shape: Sequence[int], site: str, places: Tensor | None) -> tuple[list[int], list[int]]:
    """The shapes in which the rows' and the channels' keys broadcast to `shape`."""
    if site != ATTENTION:
        return [*shape[:-1], 1], [shape[-1]]
    return [shape[0], 1, shape[2], 1], [1 if places is None else shape[0], shape[1], 1, shape[3]]


# Only the keys come from an operator, so a compiler fuses the mask into its neighbours, and saves the keys alone.
# It is no `custom_op`, whose checks cost more than its work.
torch.library.define(
    "truestep::dropout_keys",
    "(Tensor after, SymInt[] shape, str site, Tensor? tokens, Tensor? places) -> Tensor",
    tags=(torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe),
)
torch.library.impl("truestep::dropout_keys", "default", _joined_keys)
torch.library.register_fake("truestep::dropout_keys", _empty_keys)


def _kept_by_halves(rows: Tensor, channels: Tensor, rate: float) -> Tensor:
    """`rows * channels >= threshold(rate)` for generated C++, where an overflow is undefined and 64 bits are slow."""

    def halves(keys: Tensor) -> tuple[Tensor, Tensor]:
        low = ((keys & 0xFFFF) ^ 0x8000) - 0x8000  # signed and odd, so that two products add up to less than 2**31
        return (keys >> 16) - (low >> 15), low

    (row_high, row_low), (channel_high, channel_low) = halves(rows), halves(channels)
    least_high, least_low = divmod(threshold(rate) + 2**31, 2**16)
    low = row_low * channel_low
    high = (((row_high * channel_low + row_low * channel_high) & 0xFFFF) + (low >> 16) + 0x8000) & 0xFFFF
    return high + (((low & 0xFFFF) - least_low) >> 16) >= least_high


class _Redrawn(torch.autograd.Function):
    """Eager dropout in three kernels, which saves the keys alone. Its backward pass is the same dropout."""

    @staticmethod
    @override
    def forward(ctx: Any, input: Tensor, rows: Tensor, channels: Tensor, rate: float) -> Tensor:
        ctx.save_for_backward(rows, channels)
        ctx.rate = rate
        # That operator multiplies by a mask and a scale in one kernel, and does not round the scale to 16 bits.
        return torch.ops.aten.native_dropout_backward(input, rows * channels >= threshold(rate), 1 / (1 - rate))

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Redrawn.apply(gradient, *ctx.saved_tensors, ctx.rate), None, None, None


def dropout(
    input: Tensor, site: str, rate: float, tokens: Tensor | None = None, places: Tensor | None = None
) -> Tensor:
    """Attention's weights are [rows, heads, queries, keys], an example to a row.

    Where a row has several, `tokens` says which token each query is, and `places` [rows, keys] where in its example
    each key lies.
    """
    of_rows, of_channels = _key_shapes(input.shape, site, places)
    if torch.compiler.is_compiling() or isinstance(input, FakeTensor):
        # Calls of one site stay in their order by reading one element. The whole input would have to be written out.
        after = input.detach()[(slice(1),) * input.dim()].isnan()
        keys, count = torch.ops.truestep.dropout_keys(after, input.shape, site, tokens, places), math.prod(of_rows)
        rows, channels = keys[:count], keys[count:]
    else:
        rows, channels = _keys_of(input.shape, input.device, site, tokens, places)
    rows, channels = rows.view(of_rows), channels.view(of_channels)
    if torch.compiler.is_compiling():
        kept = _kept_by_halves(rows, channels, rate) if input.is_cpu else rows * channels >= threshold(rate)
        return torch.where(kept, input * (1 / (1 - rate)), 0)
    if input.dtype != torch.float32 or traits_of(input.device.type).redraws_dropout_masks:
        return _Redrawn.apply(input, rows, channels, rate)
    return input * ((rows * channels >= threshold(rate)).view(torch.uint8).float() * (1 / (1 - rate)))
