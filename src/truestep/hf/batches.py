"""A collator's batch, of which little is known: its rows, its lengths and its padding."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.data.example import IGNORED

# The entries of a batch that are padded together. Any other entry is left as it is.
_SOURCE = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "special_tokens_mask")
_TARGET = ("labels", "decoder_input_ids", "decoder_attention_mask")


def has_rows(batch: Any, count: int) -> bool:
    """Whether every entry has a row for each example, or is the same for all."""
    if isinstance(batch, Mapping):
        return all(has_rows(value, count) for value in batch.values())
    if isinstance(batch, Tensor | list):
        return getattr(batch, "ndim", 1) > 0 and len(batch) == count
    return batch is None or isinstance(batch, str | numbers.Number)


def take_rows(batch: Any, rows: Sequence[int]) -> Any:
    if isinstance(batch, Mapping):
        return {name: take_rows(value, rows) for name, value in batch.items()}
    if isinstance(batch, list):
        return [batch[row] for row in rows]
    return batch[list(rows)] if isinstance(batch, Tensor) else batch


def tokens_by_row(batch: Mapping[str, Any]) -> list[int] | None:
    """Counts each row's tokens without its padding. Returns None for a batch that holds no tokens."""
    if not isinstance(ids := batch.get("input_ids"), Tensor) or ids.dim() < 2:
        return None
    mask = batch.get("attention_mask")
    real = mask.ne(0) if isinstance(mask, Tensor) and mask.shape == ids.shape else torch.ones_like(ids)
    return real.flatten(1).sum(1).tolist()


def length_of(example: Any) -> int | None:
    """An example's tokens or audio samples, where they can be seen before it is collated."""
    for name in ("input_ids", "input_values") if isinstance(example, Mapping) else ():
        if hasattr(values := example.get(name), "__len__") and len(values):
            mask = example.get("attention_mask")
            rows = values if mask is None else mask
            rows = rows if np.ndim(rows[0]) else [rows]
            return sum(len(row) if mask is None else int(torch.as_tensor(row).count_nonzero()) for row in rows)
    return None


def trimmed(batch: Mapping[str, Any], *, has_decoder: bool) -> dict[str, Any]:
    """Cuts off the columns on the right that hold only padding. With a decoder, the labels have their own length."""
    cut = dict(batch)
    groups = {"attention_mask": _SOURCE, "labels": _TARGET} if has_decoder else {"attention_mask": (*_SOURCE, "labels")}
    for lead, names in groups.items():
        if not isinstance(like := batch.get(lead), Tensor) or like.dim() < 2:
            continue
        members = {
            name: each for name in names if isinstance(each := batch.get(name), Tensor) and each.shape == like.shape
        }
        if lead == "attention_mask" and "input_ids" not in members:
            continue
        telling = (name for name in members if name == "labels" or name.endswith("attention_mask"))
        marks = [members[name].ne(IGNORED if name == "labels" else 0) for name in telling]
        used = torch.stack(marks).flatten(0, -2).any(0).nonzero()
        width = int(used.max()) + 1 if len(used) else 1
        cut |= {name: each[..., :width].contiguous() for name, each in members.items()}
    return cut
