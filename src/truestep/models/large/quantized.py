"""Frozen weights in 4 bits, through bitsandbytes, and models whose files are quantized already."""

from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import AutoQuantizationConfig

from truestep.engines.four_bit import is_packed
from truestep.errors import require_extra
from truestep.models.kinds import ModelKind


def method_of(config: Any) -> str | None:
    """How the files that this config describes are quantized."""
    stated = _stated(config)
    return (
        str(stated.get("quant_method", "bitsandbytes")).lower().rpartition(".")[2].replace("_", "") if stated else None
    )


def has_4_bits(config: Any) -> bool:
    """Whether those files are in bitsandbytes' 4 bits."""
    return method_of(config) == "bitsandbytes" and bool(_stated(config).get("load_in_4bit"))


def _stated(config: Any) -> dict[str, Any]:
    stated = getattr(config, "quantization_config", None) or {}
    return stated if isinstance(stated, dict) else stated.to_dict()


def loading_options(
    config: Any,
    kind: ModelKind,
    stored: dict[str, Any] | None,
    *,
    in_4bit: bool,
    dtype: torch.dtype,
    device: torch.device | None,
) -> dict[str, Any]:
    """The arguments with which `from_pretrained` quantizes a model, or loads one that is quantized."""
    if not (in_4bit or stored or method_of(config) == "bitsandbytes"):
        return {}
    require_extra("4bit", ["bitsandbytes"], "A quantized model")
    options = {"device_map": {"": device or torch.device("cpu")}}
    if method_of(config):
        return options
    if stored:
        return options | {"quantization_config": AutoQuantizationConfig.from_dict(dict(stored))}
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    if kind.sized_by_labels:  # such a head is trained whole, and transformers spares only its last parameter
        nf4.llm_int8_skip_modules = ["classifier", "score"]
    return options | {"quantization_config": nf4}


def settle(model: Any, absent: Collection[str], dtype: torch.dtype) -> None:
    """Readies a loaded model. A layer that the files lack is going to be trained, so it becomes a plain one."""
    for name, layer in list(model.named_modules()):
        if not type(layer).__module__.startswith("bitsandbytes"):
            continue
        if f"{name}.weight" in absent:
            shape = (layer.in_features, layer.out_features, layer.bias is not None)
            model.set_submodule(name, nn.Linear(*shape, device=model.device, dtype=dtype))
        elif hasattr(layer, "compute_dtype"):
            layer.compute_dtype, layer.compute_type_is_set = dtype, True
    keep_layout(model)


def keep_layout(model: Any) -> None:
    """Or, on some CPUs, the first evaluation would repack the weights for a bf16 kernel that has no backward pass."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False


def compute_in(model: Any, dtype: torch.dtype) -> None:
    """Casts a quantized model, which transformers refuses to do. The quantized values stay as they are."""
    loaded, model.config.dtype = model.config.dtype, dtype
    for parameter in model.parameters():
        if is_packed(parameter):
            parameter.quant_state.dtype = dtype
        elif parameter.dtype == loaded:
            parameter.data = parameter.data.to(dtype)
    settle(model, (), dtype)


def dequantized(model: Any) -> Any:
    """The model with plain weights, in fp32."""
    # transformers leaves a linear layer where GPT-2 has a Conv1D, whose weight is stored transposed.
    transposed = [name for name, layer in model.named_modules() if getattr(layer, "source_cls", None) is Conv1D]
    model = model.dequantize(torch.float32).float()
    for name in transposed:
        linear = model.get_submodule(name)
        with torch.device("meta"):
            layer = Conv1D(linear.out_features, linear.in_features)
        layer.weight, layer.bias = nn.Parameter(linear.weight.T.contiguous()), linear.bias
        model.set_submodule(name, layer)
    return model
