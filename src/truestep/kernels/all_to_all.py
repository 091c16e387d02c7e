"""The collective of sequence parallelism, between a rank's rows of all columns and all rows of its own columns.

As operators, the two directions break no compiled graph, and run on fake tensors. Each is the other's backward pass.
Every rank has as many rows, so the last ones may be padding. `widths` has each rank's number of columns.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from truestep.kernels import internals

_TAGS = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("truestep::to_columns", mutates_args=(), tags=_TAGS)
def to_columns(own: Tensor, like: Tensor, widths: Sequence[int], rank: int, group: str) -> Tensor:
    """From [own rows, all columns] to [all rows, own columns]. The result has as many rows as `like`."""
    outgoing = torch.cat([part.flatten() for part in own.split(list(widths), 1)])
    arrived, sent = own.new_empty(len(widths) * len(own), widths[rank]), [len(own) * width for width in widths]
    dist.all_to_all_single(arrived.view(-1), outgoing, [sent[rank]] * len(sent), sent, internals.process_group(group))
    return arrived.resize_(len(like), widths[rank])


@torch.library.custom_op("truestep::to_rows", mutates_args=(), tags=_TAGS)
def to_rows(own: Tensor, like: Tensor, widths: Sequence[int], rank: int, group: str) -> Tensor:
    """From [all rows, own columns] to [own rows, all columns], of which `like` has as many. Padding gets zeros."""
    outgoing = torch.nn.functional.pad(own, (0, 0, 0, len(widths) * len(like) - len(own))).flatten()
    arrived, received = own.new_empty(len(like) * sum(widths)), [len(like) * width for width in widths]
    dist.all_to_all_single(arrived, outgoing, received, [received[rank]] * len(widths), internals.process_group(group))
    return torch.cat([part.view(len(like), -1) for part in arrived.split(received)], 1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.rows, ctx.ranks = inputs[0].shape[0], inputs[2:]


def _backward_by(other: Any) -> Any:
    return lambda ctx, gradient: (other(gradient, gradient.new_empty(ctx.rows, 0), *ctx.ranks), *[None] * 4)


to_columns.register_fake(lambda own, like, widths, rank, group: own.new_empty(like.shape[0], widths[rank]))
to_rows.register_fake(lambda own, like, widths, rank, group: own.new_empty(like.shape[0], sum(widths)))
to_columns.register_autograd(_backward_by(to_rows), setup_context=_save)
to_rows.register_autograd(_backward_by(to_columns), setup_context=_save)
