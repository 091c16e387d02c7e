"""Finds a model's repeated blocks: the unit of compiling, of activation checkpointing and of sharding."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from truestep.compile.compiler import Compiler


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The composite members of the outermost ModuleLists, and of Sequentials that repeat one composite class."""
    children = list(model.children())
    composite = [child for child in children if _is_composite(child)]
    repeats = len({type(child) for child in composite}) < len(composite)
    blocks = composite if isinstance(model, nn.ModuleList) or (isinstance(model, nn.Sequential) and repeats) else []
    inner = [block for child in children if child not in blocks for block in find_blocks(child)]
    return list(dict.fromkeys(blocks + inner))


def _is_composite(module: nn.Module) -> bool:
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
    return not is_container and any(True for child in module.children() for _ in child.parameters())


class BlockForward:
    """Stands in for a block's `forward`.

    The block stays the same module, so its parameters keep their names, and an engine's hooks stay outside the graph.
    """

    def __init__(self, block: nn.Module, compiler: Compiler, *, recompute: bool) -> None:
        self.block, self.compiler, self.recompute = block, compiler, recompute
        self.keeping_inputs: Callable[[], Any] = contextlib.nullcontext  # is entered where a recomputation saves them
        # Unbound, so that all blocks of a class share one graph, and a deep copy runs its own weights.
        self.function: Callable[..., Any] = getattr(block.forward, "__func__", _call_own_forward)
        self.stays_eager = False
        self.compiled_lengths: range | None = None  # for a block that gets one row: on others it runs eagerly
        self.while_recomputing: Any = contextlib.nullcontext()  # the context that the forward pass ran in
        self.own_forward = vars(block).get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner = self if self.function is _call_own_forward else self.block

        lengths = self.compiled_lengths if args and not torch.compiler.is_compiling() else None
        stays_eager = self.stays_eager or (lengths is not None and args[0].shape[-2] not in lengths)
        halves = None if stays_eager or torch.compiler.is_compiling() else self.compiler.halves
        is_eager = stays_eager or (halves is not None and not halves.compiles(self))

        def forward(*args: Any) -> Any:
            if is_eager:
                return self.function(owner, *args, **kwargs)
            return self.compiler.call(self.function, owner, *args, **kwargs)

        def call() -> Any:
            if self.recompute and torch.is_grad_enabled():
                contexts = contextlib.nullcontext(), self.while_recomputing
                with self.keeping_inputs():
                    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: contexts)
            return forward(*args)

        return halves.timed(self, (*args, *kwargs.values()), call) if halves and self.compiler.active else call()


def _call_own_forward(stand_in: BlockForward, *args: Any, **kwargs: Any) -> Any:
    assert stand_in.own_forward is not None
    return stand_in.own_forward(*args, **kwargs)
