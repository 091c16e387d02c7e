"""Examples as a model's inputs: one packed row, or padded rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.data.example import IGNORED, Example
from truestep.kernels.cuda_attention import lay_in_rows


@dataclass(frozen=True)
class Shape:
    packed: bool
    pad_id: int
    max_length: int  # no example is longer. It is the same in every batch, so that it causes no recompile
    first_position: int = 0
    on_gpu: bool = False
    native_attention: bool = False  # a compiled kernel is ready: short_attention.py, or FlexAttention on a GPU


def collate(examples: Sequence[Example], shape: Shape) -> dict[str, Any]:
    """`inputs` go to the model. The other tensors index its output, flattened to [rows x tokens, width]."""
    lengths = np.array([len(example.input_ids) for example in examples])
    starts = np.cumsum(lengths) - lengths if shape.packed else np.arange(len(examples)) * lengths.max()

    def lay_out(rows: Sequence[Any], filler: int) -> Tensor:
        if shape.packed:
            return torch.from_numpy(np.concatenate(rows, dtype=np.int64))[None]
        padded = np.full((len(rows), lengths.max()), filler, dtype=np.int64)
        padded[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(rows)
        return torch.from_numpy(padded)

    inputs: dict[str, Any] = {"input_ids": lay_out([example.input_ids for example in examples], shape.pad_id)}
    if examples[0].token_type_ids is not None:
        inputs["token_type_ids"] = lay_out([example.token_type_ids for example in examples], 0)
    if shape.packed:
        inputs["position_ids"] = lay_out([np.arange(length) for length in lengths], 0) + shape.first_position
        inputs["cu_seq_lens_q"] = torch.tensor([*starts, lengths.sum()], dtype=torch.int32)
        inputs["max_length_q"] = max(shape.max_length, int(lengths.max()))
        inputs["native_attention"] = shape.native_attention
        if shape.on_gpu:
            inputs["attention_rows"] = lay_in_rows(lengths.tolist())
    else:
        inputs["attention_mask"] = lay_out([np.ones(length, dtype=np.int64) for length in lengths], 0)
    batch: dict[str, Any] = {"inputs": inputs, "first": torch.from_numpy(starts)}
    if examples[0].labels is not None:
        # A token predicts the next one's label, and an example's last token predicts nothing.
        shifted = lay_out([np.append(example.labels[1:], IGNORED) for example in examples], IGNORED).flatten()  # type: ignore[index]
        batch["labelled"] = (shifted != IGNORED).nonzero().flatten()
        batch["targets"] = shifted[batch["labelled"]]
        return batch
    # transformers' decoders classify by the last token that is not the padding token.
    ends = [max(np.flatnonzero(np.asarray(example.input_ids) != shape.pad_id), default=0) for example in examples]
    batch["last"] = torch.from_numpy(starts + np.array(ends))
    if examples[0].target is not None:
        batch["targets"] = torch.tensor([example.target for example in examples])
    return batch
