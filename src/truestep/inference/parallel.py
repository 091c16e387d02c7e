"""Tensor parallelism: what is refused beforehand, and the check that the split model is still the same one."""

from typing import Any

import torch
from torch import nn

from truestep.engines.ranks import join_ranks
from truestep.errors import UsageError, first_line
from truestep.launch.environment import read_placement
from truestep.models.forward.check import Check

TIMEOUT_SECONDS = 1800


def check_heads(config: Any, size: int) -> None:
    if config is None:
        raise UsageError("Tensor parallelism splits only models from transformers. Drop tensor_parallel.")
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    if heads % size or key_heads % size:
        sizes = ", ".join(str(count) for count in range(1, key_heads + 1) if not key_heads % count + heads % count)
        raise UsageError(
            f"tensor_parallel {size} does not divide the model's {heads} attention heads and {key_heads} key-value "
            f"heads. Choose one of: {sizes}."
        )


def join_group(size: int) -> torch.device:
    """Joins the ranks that share the model, and returns this rank's device."""
    placement = read_placement()
    if (ranks := placement.world_size if placement else 1) != size:
        raise UsageError(
            f"tensor_parallel {size} needs {size} processes, and this job has {ranks}. "
            f"Start it with `truestep launch --num_processes {size}`."
        )
    with join_ranks(TIMEOUT_SECONDS) as joined:
        return joined.device


@torch.no_grad()
def split(model: Any, size: int, check: Check) -> nn.Module:
    from truestep.engines.zero.inference import split_across_ranks

    ids = torch.arange(5, 13)[None]
    inputs = dict.fromkeys(["input_ids", *(["decoder_input_ids"] if model.config.is_encoder_decoder else [])], ids)

    def output(on: torch.device) -> torch.Tensor:
        return model(**{name: value.to(on) for name, value in inputs.items()})[0].float()

    expected, remedy = output(model.device), "Run it on one device, in a smaller dtype if need be."
    try:
        model = split_across_ranks(model, size, model.dtype)
        found = output(check.device)
    except (AssertionError, ValueError, RuntimeError, AttributeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise UsageError(f"DeepSpeed cannot split {type(model).__name__}: {first_line(error)}. {remedy}") from error
    if not check.agrees(found, expected.to(found.device)):
        raise UsageError(f"{type(model).__name__} gives other outputs once DeepSpeed has split it. {remedy}")
    return model
