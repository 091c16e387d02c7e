"""The fast paths for a loss that calls its model on padded batches."""

from collections.abc import Callable
from typing import Any

from torch import nn

from truestep.engines.base import Engine
from truestep.engines.losses import Losses


def packed_loss(
    engine: Engine, loss: Callable[[nn.Module, Any], Losses], batch: Any
) -> Callable[[nn.Module, Any], Losses]:
    """`loss(model, batch)` with packing and the fused head, as far as they give the same on this padded `batch`.

    Every rank must call this, with the same batch. It should have two or more rows of different lengths.
    """
    from truestep.models.forward.padded.loss import fastest_loss  # which imports transformers

    return fastest_loss(engine, loss, batch)
