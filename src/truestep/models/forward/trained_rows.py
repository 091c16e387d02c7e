"""peft's trainable tokens on the fast path. peft itself copies the whole table, and makes a gradient for all of it."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn

from truestep.kernels.lm_head import TrainedRows
from truestep.patching import patched


def plain_layer(table: Any) -> Any:
    """The embeddings or the head themselves, without the wrapper in which peft keeps the trained rows."""
    return table.token_adapter.base_layer if hasattr(table, "token_adapter") else table


def trained_rows(table: Any) -> TrainedRows | None:
    return _rows_of(table.token_adapter) if hasattr(table, "token_adapter") else None


def looking_rows_up_directly(model: Any) -> contextlib.AbstractContextManager[None]:
    layer = getattr(model.get_input_embeddings(), "token_adapter", None)
    if layer is None or not isinstance(layer.base_layer, nn.Embedding):
        return contextlib.nullcontext()
    return patched(layer, "forward", functools.partial(_embed, layer))


def _rows_of(layer: Any) -> TrainedRows | None:
    if layer.disable_adapters:
        return None
    (name,) = layer.token_indices
    values = layer.trainable_tokens_delta[name].clone()  # ZeRO-3 frees the parameter before the backward pass
    return TrainedRows(values, torch.tensor(layer.token_indices[name], device=values.device))


def _embed(layer: Any, ids: Tensor) -> Tensor:
    frozen = layer.base_layer(ids)
    if (rows := _rows_of(layer)) is None:
        return frozen
    is_trained, places = (ids[..., None] == rows.tokens).max(-1)
    trained = nn.functional.embedding(places, rows.values).to(frozen.dtype)
    scale = torch.as_tensor(getattr(layer.base_layer, "embed_scale", 1)).to(frozen)  # Gemma and BART scale their rows
    return torch.where(is_trained[..., None], trained * scale, frozen)
