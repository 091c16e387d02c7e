"""Attention for an encoder-decoder whose sources are one packed row, and whose targets are another.

Only attention itself sees padding: the packs are folded into rows as wide as the longest example, several short ones
to a row, and each target lies in the row of its source. A relative position's bias holds anywhere in such a row.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from truestep.engines.device_traits import traits_of
from truestep.kernels.cuda_attention import WITHOUT_CUDNN, lay_in_rows
from truestep.kernels.dropout import ATTENTION
from truestep.kernels.dropout import dropout as drop
from truestep.models.forward.attention import calls_so_far, objections

FOLDED = "truestep_folded"


class Fold(NamedTuple):
    owners: Tensor  # [rows, width]: whose token each place holds, or -1
    tokens: Tensor  # [rows x width]: which of the pack's. A gap repeats the one before it
    places: Tensor  # [the pack's tokens]: where each lies
    positions: Tensor  # [rows, width]: in its example

    @classmethod
    def of(cls, owners: Tensor) -> "Fold":
        is_filled = (owners >= 0).flatten()
        across = torch.arange(owners.shape[1]).expand_as(owners)
        starts = across.where(owners != owners.roll(1, 1), 0).cummax(1).values
        return cls(owners, is_filled.cumsum(0) - 1, is_filled.nonzero().flatten(), across - starts)

    def rows(self, packed: Tensor) -> Tensor:
        """From [1, heads, tokens, head's width] to [rows, heads, width, head's width]."""
        return packed[0].transpose(0, 1).index_select(0, self.tokens).unflatten(0, self.owners.shape).transpose(1, 2)


def fold(sources: Sequence[int], targets: Sequence[int]) -> tuple[Fold, Fold]:
    """Lays the sources and the targets out in rows, from their lengths."""
    source_rows = lay_in_rows(sources)
    examples = [np.unique(row[row >= 0]) for row in source_rows.numpy()]
    rows = [torch.from_numpy(np.repeat(own, np.take(targets, own))) for own in examples]
    return Fold.of(source_rows), Fold.of(nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1))


def folded_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head's width]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    source_fold: Fold,
    target_fold: Fold | None = None,  # only the decoder passes this
    position_bias: Tensor | None = None,  # [1, heads, width, width]
    **others: Any,
) -> tuple[Tensor, None]:
    if not torch.compiler.is_compiling():
        rules = [f"its attention takes {name}" for name in ("sliding_window", "softcap") if others.get(name)]
        calls_so_far().append(objections(attention_mask, others) + rules)
    queries = source_fold if target_fold is None else target_fold
    keys, kind = queries if module.is_causal else source_fold, query.device.type
    tokens = query.shape[2]
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
    query, key, value = queries.rows(query.to(dtype)), keys.rows(key.to(dtype)), keys.rows(value.to(dtype))
    own = queries.owners[:, None, :, None]
    visible = (own == keys.owners[:, None, None]) | (own < 0)  # a gap must see something, and is dropped later
    visible = visible.tril() if module.is_causal else visible
    bias = torch.where(visible, query.new_zeros(()) if position_bias is None else position_bias.to(dtype), -torch.inf)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if dropout and not traits_of(kind).fuses_attention_dropout:
        weights = ((query * scale) @ key.mT + bias).softmax(-1)
        output = drop(weights, ATTENTION, dropout, queries.tokens, keys.positions) @ value
    else:
        with sdpa_kernel(WITHOUT_CUDNN):
            output = nn.functional.scaled_dot_product_attention(query, key, value, bias, dropout, scale=scale)
    output = output.transpose(1, 2).flatten(0, 1).index_select(0, queries.places)
    return output.view(1, tokens, *output.shape[1:]), None  # which tells a compiler that the two counts are one


def supply_bias(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A hook that gives T5's first attention a bias for one row. It would make one for the whole pack."""
    if "source_fold" not in kwargs:
        return args, kwargs
    width = kwargs["target_fold" if module.is_causal else "source_fold"].owners.shape[1]
    bias = module.compute_bias(width, width) if module.has_relative_attention_bias else args[0].new_zeros(1, 1, 1, 1)
    return args, kwargs | {"position_bias": bias.contiguous()}


transformers.AttentionInterface.register(FOLDED, folded_attention)
