"""A static key-value cache with a slot for each row in progress, and the attention that reads it.

A step is one packed row: a token for each running row, then the prompts of the rows that join. Attention is an
operator of its own, so a compiled block sees neither the cache nor the rows, and one graph serves every step.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from truestep.data.batching.tree import LEAST_SHARED, common_length
from truestep.engines.device_traits import traits_of
from truestep.kernels.cuda_attention import WITHOUT_CUDNN, lay_in_rows
from truestep.kernels.internals import cpu_attention
from truestep.models.forward.attention import objections, packed_attention

CACHED = "truestep_cached"
_SHORTEST_REACH = 256
_QUERIES = 256  # tokens that attend at a time, in a prompt that continues a cached start
_LEAST_READ_ONCE = 256  # tokens. On a CPU, rows that share so long a start attend to it together
_ANY_LAYER = nn.Identity()  # packed attention asks a layer only for what it is not told
_step: contextvars.ContextVar["Step"] = contextvars.ContextVar("step")


class Unsupported(Exception):
    """The model asks its attention for something that the cache cannot do."""


def on_device(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """`torch.tensor(values, device=device)` would wait for a GPU to finish its work."""
    return torch.as_tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def rounded_up(count: int, least: int, most: int) -> int:
    """Rounds a count up to a power of two, within the bounds."""
    return min(max(2 ** (count - 1).bit_length(), least), most)


class SlotCache:
    """The running rows are always in the first slots, so that attention reads a view."""

    def __init__(self, slots: int, capacity: int, device: torch.device) -> None:
        self.slots, self.capacity, self.device = slots, capacity, device
        self.static_shapes = traits_of(device.type).decodes_in_fixed_shapes
        # Keys and values, [slots, heads, capacity, width]. A layer's first call tells its heads and width.
        self.layers: list[tuple[Tensor, Tensor]] = []
        self.prompts: dict[int, np.ndarray] = {}  # what each slot starts with, also after its row has left

    def reach(self, tokens: int) -> int:
        """How many keys a step reads. On a GPU few lengths may occur, as kernels and graphs are prepared for each."""
        return rounded_up(tokens, _SHORTEST_REACH, self.capacity) if self.static_shapes else tokens

    def move(self, source: int, target: int, length: int) -> None:
        for tensor in itertools.chain.from_iterable(self.layers):
            tensor[target, :, :length] = tensor[source, :, :length]
        self.prompts[target] = self.prompts[source][:length]

    def longest_start(self, prompt: np.ndarray, slot: int) -> tuple[int, int]:
        """How many of a prompt's tokens are cached, and where: in `slot` itself, if no other has more."""
        shared = {source: common_length(prompt[:-1], held) for source, held in self.prompts.items()}
        source = max(shared, key=lambda source: (shared[source], source == slot), default=slot)
        return (shared[source], source) if shared.get(source, 0) >= LEAST_SHARED else (0, slot)

    def runs(self, rows: int) -> list[tuple[slice, int]]:
        """The first slots as runs of neighbours, each with the length of a long start that they all have, or 0."""
        runs: list[tuple[slice, int]] = []
        for slot in range(rows):
            shared = common_length(self.prompts[slot - 1], self.prompts[slot]) if slot else 0
            if shared >= _LEAST_READ_ONCE:
                own, before = runs.pop()
                runs.append((slice(own.start, slot + 1), min(before or shared, shared)))
            else:
                runs.append((slice(slot, slot + 1), 0))
        return runs


class Step:
    def __init__(self, cache: SlotCache, held: Sequence[int], joining: Sequence[range]) -> None:
        """`held` counts the cached tokens of each running row. `joining` has the positions that each new row needs."""
        self._cache, self._running, self._joining, prompts = cache, len(held), joining, list(map(len, joining))
        self._reach, self._longest_prompt = cache.reach(max(held, default=0) + 1), max(prompts, default=0)
        in_rows = traits_of(cache.device.type).attends_in_rows
        self._rows = lay_in_rows(prompts).to(cache.device, non_blocking=True) if prompts and in_rows else None
        places = list(enumerate(held))
        places += [(slot, at) for slot, positions in enumerate(joining, len(held)) for at in positions]
        self._slots, self.positions = on_device(list(zip(*places, strict=True)), cache.device)
        bounds = list(itertools.accumulate(prompts, initial=0))
        self._bounds = on_device(bounds, cache.device, torch.int32)
        last = [*range(len(held)), *(len(held) + end - 1 for end in bounds[1:])]
        self.last_tokens = on_device(last, cache.device)
        self._biases: dict[tuple[int, torch.dtype], Tensor] = {}
        runs = cache.runs(len(held)) if cache.device.type == "cpu" and not cache.static_shapes else []
        self._runs = runs if 2 * len(runs) <= len(held) else []  # each run costs a call
        self.layers_run = 0

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes this the step that the attention operator reads, for one forward pass."""
        token, self.layers_run = _step.set(self), 0
        try:
            yield
        finally:
            _step.reset(token)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int, softcap: float) -> Tensor:
        """From [1, heads, tokens, width] to [1, tokens, heads, width]. Layers are told apart by their turn."""
        cache, running, outputs = self._cache, self._running, []
        if self.layers_run == len(cache.layers):
            empty = (each.new_zeros(cache.slots, each.shape[1], cache.capacity, each.shape[3]) for each in (key, value))
            cache.layers.append((next(empty), next(empty)))
        keys, values = cache.layers[self.layers_run]
        self.layers_run += 1
        keys[self._slots, :, self.positions] = key[0].transpose(0, 1)
        values[self._slots, :, self.positions] = value[0].transpose(0, 1)
        if running:
            seen = (tensor[:running, :, : self._reach] for tensor in (keys, values))
            outputs.append(self._continue(query[0, :, :running], next(seen), next(seen), scale, window, softcap))
        if any(positions.start for positions in self._joining):
            outputs += self._branches(query[0], keys, values, scale, window, softcap)
        elif self._longest_prompt:
            query, key, value = (tensor[:, :, running:] for tensor in (query, key, value))
            rules: dict[str, Any] = {"scaling": scale, "is_causal": True, "sliding_window": window, "softcap": softcap}
            bounds: dict[str, Any] = {"cu_seq_lens_q": self._bounds, "max_length_q": self._longest_prompt}
            bounds["attention_rows"] = self._rows
            outputs.append(packed_attention(_ANY_LAYER, query, key, value, None, **bounds, **rules)[0])
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous()

    def _continue(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int, softcap: float
    ) -> Tensor:
        # The heads that share a key head stand in for a sequence of queries, so the keys are read once.
        grouped = query.transpose(0, 1).unflatten(1, (keys.shape[1], -1))  # [rows, key heads, group, width]
        if (window, query.dtype) not in self._biases:
            bias = _bias(self.positions[: self._running], self._reach, window, query.dtype)
            self._biases[window, query.dtype] = bias[:, None, None]
        bias = self._biases[window, query.dtype]
        if not self._runs or window or softcap or keys.shape[3] != values.shape[3]:
            return _attention(grouped, keys, values, bias, scale, softcap).flatten(1, 2)[None]
        runs = (
            _after_start(grouped[rows], keys[rows], values[rows], bias[rows], start, scale)
            for rows, start in self._runs
        )
        return torch.cat(list(runs)).flatten(1, 2)[None]

    def _branches(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int, softcap: float
    ) -> Iterator[Tensor]:
        """Attention for joining rows that continue a cached start, each against its own slot."""
        grouped, first = query.unflatten(0, (keys.shape[1], -1)), self._running  # [key heads, group, tokens, width]
        for slot, positions in enumerate(self._joining, self._running):
            for start in positions[::_QUERIES]:
                reach = min(start + _QUERIES, positions.stop)
                own = slice(first, first := first + reach - start)
                seen = [each[slot, :, None, :reach].expand(-1, grouped.shape[1], -1, -1) for each in (keys, values)]
                bias = _bias(self.positions[own], reach, window, query.dtype)
                output = _attention(grouped[:, :, own], seen[0], seen[1], bias, scale, softcap)
                yield output.flatten(0, 1).transpose(0, 1)[None]


def _attention(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float, softcap: float) -> Tensor:
    if softcap:
        scores = (query @ keys.mT).float().mul_(scale / softcap).tanh_().mul_(softcap)
        return scores.add_(bias).softmax(-1).to(values.dtype) @ values
    with sdpa_kernel(WITHOUT_CUDNN) if query.is_cuda else contextlib.nullcontext():
        return nn.functional.scaled_dot_product_attention(query, keys, values, bias, scale=scale)


def _after_start(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, start: int, scale: float) -> Tensor:
    """Attention for rows whose first `start` keys are the same. Those are read from the first row alone."""
    own, own_sums = cpu_attention(
        query, keys[:, :, start:], values[:, :, start:], attn_mask=bias[..., start:], scale=scale
    )
    if not start:
        return own
    together = query.transpose(0, 1).flatten(1, 2)[None]  # [1, key heads, rows x group, width]
    results = cpu_attention(together, keys[:1, :, :start], values[:1, :, :start], scale=scale)
    shared, sums = (each[0].unflatten(1, (len(query), -1)).transpose(0, 1) for each in results)
    return own.lerp(shared, (sums - own_sums).sigmoid().to(own.dtype)[..., None])


def _bias(positions: Tensor, reach: int, window: int, dtype: torch.dtype) -> Tensor:
    """[queries, reach], with minus infinity where a query may not look."""
    behind = positions[:, None] - torch.arange(reach, device=positions.device)
    hidden = (behind < 0) | (behind >= (window or reach))
    return torch.zeros_like(behind, dtype=dtype).masked_fill_(hidden, -torch.inf)


def _attend(*arguments: Any) -> Tensor:
    return _step.get().attend(*arguments)


def _empty_output(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])


# Not `custom_op`, whose checks cost more than a short row's attention. Inductor's graphs would replay a stale step.
torch.library.define(
    "truestep::cached_attention",
    "(Tensor query, Tensor key, Tensor value, float scale, SymInt window, float softcap) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
torch.library.impl("truestep::cached_attention", "default", _attend)
torch.library.register_fake("truestep::cached_attention", _empty_output)


def cached_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if found := objections(attention_mask, others):
        raise Unsupported(found[0])
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    tensors = (query.to(dtype), key.to(dtype), value.to(dtype))
    return torch.ops.truestep.cached_attention(*tensors, float(scale), sliding_window or 0, float(softcap or 0)), None


transformers.AttentionInterface.register(CACHED, cached_attention)
