"""Keeps a prefix's keys, values and outputs for the micro-batches that branch from it, and adds up their gradients.

They are kept outside of autograd's graph, and reached through an operator: so each micro-batch has a backward pass of
its own, and all blocks share one compiled graph.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class OpenPrefix:
    values: dict[tuple[int, str], Tensor] = field(default_factory=dict)  # by layer and name, as [tokens, ...]
    gradients: dict[tuple[int, str], Tensor] = field(default_factory=dict)
    output: Tensor | None = None  # with its graph, where the engine can keep one


class OpenPrefixes(dict[int, OpenPrefix]):
    """The open prefixes of one step's passes, keyed by where each starts, which is where the one before ends."""

    def open(self, start: int) -> OpenPrefix:
        for stale in [each for each in self if each >= start]:
            del self[stale]
        return self.setdefault(start, OpenPrefix())

    def to(self, device: torch.device) -> "OpenPrefixes":
        """A batch that moves to its device keeps the same prefixes, and gets no copy of them."""
        return self

    def attach(self, span: Tensor) -> None:
        """An operator takes only tensors, so it finds the prefixes through a pass's `span`.

        The link is on the storage, which views and saved copies share. It is weak, as a prefix's graph holds `span`.
        """
        span.untyped_storage().open_prefixes = weakref.ref(self)  # type: ignore[attr-defined]


def _prefixes_of(span: Tensor) -> OpenPrefixes:
    return span.untyped_storage().open_prefixes()  # type: ignore[attr-defined]


@torch.library.custom_op("truestep::after_prefixes", mutates_args=())
def after_prefixes(own: Tensor, layer: Tensor, name: str, span: Tensor, rows: Tensor) -> Tensor:
    """The open prefixes' rows, then `own`: as many as `rows` has.

    `span` has where `own` starts, and whether it is a prefix's itself. It and `layer` are on the host.
    """
    (start, is_prefix), place, prefixes = span.tolist(), (int(layer), name), _prefixes_of(span)
    if is_prefix:
        prefixes[start].values[place] = own.clone()
    return torch.cat([*(prefix.values[place] for first, prefix in prefixes.items() if first < start), own]).contiguous()


@after_prefixes.register_fake
def _(own: Tensor, layer: Tensor, name: str, span: Tensor, rows: Tensor) -> Tensor:
    return own.new_empty(rows.shape[0], *own.shape[1:])


@torch.library.custom_op("truestep::after_prefixes_backward", mutates_args=())
def _backward(gradient: Tensor, layer: Tensor, name: str, span: Tensor, like: Tensor) -> Tensor:
    (start, is_prefix), place, prefixes = span.tolist(), (int(layer), name), _prefixes_of(span)
    for first, prefix in prefixes.items():
        if first < start:
            theirs = gradient[first : first + len(prefix.values[place])]
            if place in prefix.gradients:
                prefix.gradients[place] += theirs
            else:
                prefix.gradients[place] = theirs.to(torch.promote_types(theirs.dtype, torch.float32), copy=True)
    gathered = prefixes[start].gradients.pop(place, 0) if is_prefix else 0
    return (gradient[start:] + gathered).to(gradient.dtype).contiguous()


@_backward.register_fake
def _(gradient: Tensor, layer: Tensor, name: str, span: Tensor, like: Tensor) -> Tensor:
    return gradient.new_empty(like.shape[0], *gradient.shape[1:])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    own, layer, ctx.name, span, _ = inputs
    ctx.tokens = own.shape[0]
    ctx.save_for_backward(layer, span)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    layer, span = ctx.saved_tensors
    return _backward(gradient, layer, ctx.name, span, gradient.new_empty(ctx.tokens, 0)), None, None, None, None


after_prefixes.register_autograd(_differentiate, setup_context=_save)
