"""A block's MLP on a long row, a tile of tokens at a time. Its wide activations then exist for one tile only."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from truestep.kernels.dropout import drawing_by_tile
from truestep.patching import patched

_NAMES = ("mlp", "feed_forward", "block_sparse_moe")


def mlp_of(block: nn.Module) -> nn.Module | None:
    return next((getattr(block, name) for name in _NAMES if hasattr(block, name)), None)


@contextlib.contextmanager
def tiled_mlps(blocks: Sequence[Any], tokens: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for block, mlp in ((block, mlp) for block in blocks if (mlp := mlp_of(block))):
            stack.enter_context(patched(mlp, "forward", functools.partial(_in_tiles, mlp.forward, block, tokens)))
        yield


def _in_tiles(forward: Callable[..., Any], block: Any, tokens: int, hidden: Tensor, *rest: Any) -> Any:
    """`hidden` is [1, tokens, width]."""
    if torch.compiler.is_compiling() or hidden.shape[-2] <= tokens:
        return forward(hidden, *rest)
    contexts = contextlib.nullcontext(), getattr(block.forward, "while_recomputing", contextlib.nullcontext())
    recomputed = functools.partial(checkpoint, forward, use_reentrant=False, context_fn=lambda: contexts)
    outputs = []
    for tile, draws in zip(hidden.split(tokens, -2), drawing_by_tile(tokens), strict=False):
        with draws:
            outputs.append((recomputed if torch.is_grad_enabled() else forward)(tile, *rest))
    return torch.cat(outputs, -2)
