"""Examples as a model's inputs: one packed row, or padded rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.data.example import Example
from truestep.kernels.cuda_attention import lay_in_rows
from truestep.kernels.dropout import token_keys


@dataclass(frozen=True)
class Shape:
    packed: bool
    pad_id: int
    max_length: int  # no example is longer. It is the same in every batch, so that it causes no recompile
    first_position: int = 0
    in_rows: bool = False  # a pack comes with `attention_rows`, for a GPU's kernels
    native_attention: bool = False  # a compiled kernel is ready: short_attention.py, or FlexAttention on a GPU


def lay_out(rows: Sequence[Any], filler: int, shape: Shape) -> Tensor:
    """A value for each token of each example, as [rows, tokens]."""
    if shape.packed:
        return torch.from_numpy(np.concatenate(rows, dtype=np.int64))[None]
    lengths = np.array([len(row) for row in rows])
    padded = np.full((len(rows), lengths.max()), filler, dtype=np.int64)
    padded[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(rows)
    return torch.from_numpy(padded)


def starts_of(examples: Sequence[Example], shape: Shape) -> np.ndarray:
    """Where each example begins in the model's output, flattened to [rows x tokens, width]."""
    lengths = np.array([len(example.input_ids) for example in examples])
    return np.cumsum(lengths) - lengths if shape.packed else np.arange(len(examples)) * lengths.max()


def dropout_keys(seeds: list[int], lengths: list[int], shape: Shape) -> list[Tensor]:
    """The dropout keys of all tokens, flattened, and of each example's first, which is used after pooling."""
    keys, starts = token_keys(seeds, lengths), np.cumsum(lengths) - lengths
    laid_out = torch.from_numpy(keys) if shape.packed else lay_out(np.split(keys, starts[1:]), 1, shape).flatten().int()
    return [laid_out, torch.from_numpy(keys[starts])]


def model_inputs(examples: Sequence[Example], shape: Shape) -> dict[str, Any]:
    lengths = [len(example.input_ids) for example in examples]
    inputs: dict[str, Any] = {"input_ids": lay_out([example.input_ids for example in examples], shape.pad_id, shape)}
    if examples[0].token_type_ids is not None:
        inputs["token_type_ids"] = lay_out([example.token_type_ids for example in examples], 0, shape)
    if not shape.packed:
        return inputs | {"attention_mask": lay_out([np.ones(length, dtype=np.int64) for length in lengths], 0, shape)}
    inputs["position_ids"] = lay_out([np.arange(length) for length in lengths], 0, shape) + shape.first_position
    inputs["cu_seq_lens_q"] = torch.tensor([*starts_of(examples, shape), sum(lengths)], dtype=torch.int32)
    inputs["max_length_q"] = max(shape.max_length, *lengths)
    inputs["native_attention"] = shape.native_attention
    return inputs | {"attention_rows": lay_in_rows(lengths)} if shape.in_rows else inputs
