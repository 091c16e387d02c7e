"""A static key-value cache with a slot for each row in progress, and the attention that reads it.

A step is one packed row: a token for each running row, then the whole prompts of the rows that join. Attention is an
operator of its own, so a compiled block sees neither the cache nor the rows, and one graph serves every step.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from truestep.kernels.cuda_attention import WITHOUT_CUDNN, lay_in_rows
from truestep.models.attention import objections, packed_attention

CACHED = "truestep_cached"
_SHORTEST_REACH = 256
_ANY_LAYER = nn.Identity()  # packed attention asks a layer only for what it is not told
_step: contextvars.ContextVar["Step"] = contextvars.ContextVar("step")


class Unsupported(Exception):
    """The model asks its attention for something that the cache cannot do."""


def has_static_shapes(device: torch.device) -> bool:
    return device.type == "cuda"


def rounded_up(count: int, least: int, most: int) -> int:
    """To a power of two."""
    return min(max(2 ** (count - 1).bit_length(), least), most)


class SlotCache:
    """The running rows are always in the first slots, so that attention reads a view."""

    def __init__(self, slots: int, capacity: int, device: torch.device) -> None:
        self.slots, self.capacity, self.device = slots, capacity, device
        self.static_shapes = has_static_shapes(device)
        # Keys and values, [slots, heads, capacity, width]. A layer's first call tells its heads and width.
        self.layers: list[tuple[Tensor, Tensor]] = []

    def reach(self, tokens: int) -> int:
        """How many keys a step reads. On a GPU few lengths may occur, as kernels and graphs are prepared for each."""
        return rounded_up(tokens, _SHORTEST_REACH, self.capacity) if self.static_shapes else tokens

    def move(self, source: int, target: int, length: int) -> None:
        for tensor in itertools.chain.from_iterable(self.layers):
            tensor[target, :, :length] = tensor[source, :, :length]


class Step:
    def __init__(self, cache: SlotCache, held: Sequence[int], prompts: Sequence[int]) -> None:
        """`held` counts the cached tokens of each running row, and `prompts` the tokens of each joining one."""
        self._cache, self._running = cache, len(held)
        self._reach, self._longest_prompt = cache.reach(max(held, default=0) + 1), max(prompts, default=0)
        self._rows = lay_in_rows(prompts).to(cache.device) if prompts and cache.static_shapes else None
        places = list(enumerate(held))
        places += [(slot, at) for slot, length in enumerate(prompts, len(held)) for at in range(length)]
        self._slots, self.positions = torch.tensor(list(zip(*places, strict=True)), device=cache.device)
        bounds = list(itertools.accumulate(prompts, initial=0))
        self._bounds = torch.tensor(bounds, dtype=torch.int32, device=cache.device)
        last = [*range(len(held)), *(len(held) + end - 1 for end in bounds[1:])]
        self.last_tokens = torch.tensor(last, device=cache.device)
        self._biases: dict[tuple[int, torch.dtype], Tensor] = {}
        self.layers_run = 0

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """For the length of one forward pass."""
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
        if self._longest_prompt:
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
        bias = self._bias(window, query.dtype)
        if softcap:
            scores = (grouped @ keys.mT).float().mul_(scale / softcap).tanh_().mul_(softcap)
            output = scores.add_(bias).softmax(-1).to(values.dtype) @ values
        else:
            with sdpa_kernel(WITHOUT_CUDNN) if query.is_cuda else contextlib.nullcontext():
                output = nn.functional.scaled_dot_product_attention(grouped, keys, values, bias, scale=scale)
        return output.flatten(1, 2)[None]

    def _bias(self, window: int, dtype: torch.dtype) -> Tensor:
        """[rows, 1, 1, reach], with minus infinity where a row may not look."""
        if (window, dtype) not in self._biases:
            behind = self.positions[: self._running, None] - torch.arange(self._reach, device=self._cache.device)
            hidden = (behind < 0) | (behind >= (window or self._reach))
            bias = torch.zeros_like(behind, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._biases[window, dtype] = bias[:, None, None]
        return self._biases[window, dtype]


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
