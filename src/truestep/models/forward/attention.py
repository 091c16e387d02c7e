"""The attention function that transformers' models call for a packed row."""

import contextlib
import contextvars
import operator
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from truestep.kernels import cuda_attention
from truestep.kernels.cuda_attention import Rules
from truestep.kernels.image_attention import ImageSpans, over_images
from truestep.kernels.open_prefixes import after_prefixes
from truestep.kernels.segment_attention import segment_attention
from truestep.kernels.tree_attention import TreeIndex, tree_attention
from truestep.models.forward.split import SplitRow

# transformers builds no mask for a name that it has no mask function for.
PACKED = "truestep_packed"
_UNDERSTOOD = frozenset(
    ["position_ids", "use_cache", "cache_position", "output_attentions", "output_hidden_states", "output_router_logits"]
)
_calls: contextvars.ContextVar[list[list[str]]] = contextvars.ContextVar("calls")


def packed_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, width]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    cu_seq_lens_q: Tensor | None = None,
    max_length_q: int = 0,
    attention_rows: Tensor | None = None,
    native_attention: bool = False,
    tree: TreeIndex | None = None,  # the bounds and rows above are then the unshared pack's
    split: SplitRow | None = None,  # the query, key and value are then this rank's tokens, and all else is the row's
    image_spans: ImageSpans | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if not torch.compiler.is_compiling() and (calls := _calls.get(None)) is not None:
        calls.append(objections(attention_mask, others))
        if cu_seq_lens_q is None or query.shape[0] != 1 or query.shape[2] != key.shape[2]:
            calls[-1].append("its attention does not get the examples' bounds")
            return query.new_zeros(query.shape[0], query.shape[2], query.shape[1], value.shape[3]), None
    assert cu_seq_lens_q is not None, "call a model that is set up for packs inside `own_attention`"
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
    # Not `tensor[0]`, whose backward pass copies the gradient.
    query, key, value = (tensor.squeeze(0).transpose(0, 1).to(dtype) for tensor in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    window = sliding_window if sliding_window and sliding_window < max_length_q else 0
    pack = (cu_seq_lens_q, max_length_q, attention_rows, native_attention)
    heads, among = query.shape[1], (0, 0)
    if split is not None:
        query, key, value = split.to_heads(query, key, value)
        among = split.heads_of(heads)[operator.index(split.rank)].start, heads
    rules = Rules(scale, causal, window, softcap or 0.0, dropout, *among)
    if tree is None:
        output = _over_pack(query, key, value, rules, *pack)
    else:
        key = after_prefixes(key, module.prefix_layer, "keys", tree.span, tree.positions)
        value = after_prefixes(value, module.prefix_layer, "values", tree.span, tree.positions)
        output = _over_tree(query, key, value, rules, tree, *pack)
    if image_spans is not None:
        output = over_images(output, query, key, value, image_spans, rules)
    return (output if split is None else split.to_tokens(output, heads))[None], None  # [1, tokens, heads, width]


def _over_tree(
    query: Tensor, key: Tensor, value: Tensor, rules: Rules, tree: TreeIndex,
    bounds: Tensor, longest: int, rows: Tensor | None, native: bool,
) -> Tensor:  # fmt: skip
    if rows is None and not rules.softcap and query.shape[-1] == value.shape[-1]:
        return tree_attention(query, key, value, tree, rules.scale, rules.window)
    prefix = key.shape[0] - query.shape[0]
    key, value = key.index_select(0, tree.rows), value.index_select(0, tree.rows)
    if rows is not None and cuda_attention.flash_takes(query, value, rules):
        return cuda_attention.flash(query, key, value, bounds, longest, rules, tree.bounds)
    # The other kernels need a query for each key. A prefix's are not kept, so any stand in for them.
    query = query.index_select(0, (tree.rows - prefix).clamp(min=0))
    return _over_pack(query, key, value, rules, bounds, longest, rows, native).index_select(0, tree.computed)


def _over_pack(
    query: Tensor, key: Tensor, value: Tensor, rules: Rules,
    bounds: Tensor, longest: int, rows: Tensor | None, native: bool,
) -> Tensor:  # fmt: skip
    if rows is not None:  # on a GPU
        if cuda_attention.flash_takes(query, value, rules):
            return cuda_attention.flash(query, key, value, bounds, longest, rules)
        if native and rules.softcap and not rules.dropout:
            return cuda_attention.flex(query, key, value, bounds, rules)
        if cuda_attention.in_rows_takes(rows, rules):
            return cuda_attention.in_rows(query, key, value, rows, rules)
    return segment_attention(query, key, value, bounds, native=native and rows is None, **rules._asdict())


transformers.AttentionInterface.register(PACKED, packed_attention)


@contextlib.contextmanager
def observed_calls() -> Iterator[list[list[str]]]:
    """For the start-up check: a list for each attention call, of what it was asked that packing cannot do."""
    token = _calls.set(calls := list[list[str]]())
    try:
        yield calls
    finally:
        _calls.reset(token)


def calls_so_far() -> list[list[str]]:
    """The attention calls of the check in progress. Outside a check, what is added to the list is dropped."""
    return _calls.get([])


def objections(mask: Tensor | None, others: dict[str, Any]) -> list[str]:
    found = ["it builds an attention mask of its own"] if mask is not None else []
    extra = [name for name, value in others.items() if isinstance(value, Tensor) and name not in _UNDERSTOOD]
    return found + [f"its attention takes {name}" for name in extra]
