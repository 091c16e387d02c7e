"""The type that a model computes in, where the user names none."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import yaml
from torch import nn

from truestep.engines.hardware import DTYPES
from truestep.loop.record.own_files import read_record
from truestep.models.origin import file_at

# In the card's front matter, which goes with an export or an upload. In the config, later runs would inherit it.
CARD_KEY = "truestep_mixed_precision"


def precision_in(record: Mapping[str, Any]) -> str | None:
    """The mixed precision that a run's record or a checkpoint's state names."""
    return record.get("layout", {}).get("mixed_precision")


def precision_at(name: str, revision: str | None) -> str | None:
    """The mixed precision of the run that made a folder's or a repository's model, if that is known."""
    if precision := precision_in(read_record(Path(name))):
        return precision
    if card := file_at(name, "README.md", revision):
        with contextlib.suppress(OSError, ValueError, yaml.YAMLError):  # it may be anyone's
            return (huggingface_hub.metadata_load(card) or {}).get(CARD_KEY)
    return None


def gpu_dtype(precision: str | None, stored: torch.dtype | None, notify: Callable[[str], None]) -> torch.dtype:
    stored = stored or torch.float32
    if precision not in ("bf16", "fp16") or DTYPES[precision] == stored:
        return stored
    if precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        notify("The model was trained in bf16, which this GPU lacks, so it computes in the type of its files.")
        return stored
    notify(f"The model computes in {precision}, as it did in training. To choose another type, set dtype.")
    return DTYPES[precision]


def cast(model: nn.Module, dtype: torch.dtype | None) -> nn.Module:
    """As `from_pretrained` does, this leaves RoPE's frequencies in fp32: 16 bits cannot tell late positions apart."""
    if dtype is None or (getattr(model, "is_quantized", False) and model.dtype == dtype):
        return model
    exact = {name: buffer for name, buffer in model.named_buffers() if name.endswith("inv_freq")}
    model.to(dtype)
    for name, buffer in exact.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer)
    return model
