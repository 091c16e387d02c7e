"""Every use of transformers' private names, and of its process-wide switches."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers

from truestep.patching import exported, patched


def attention_of(config: Any) -> str:
    return config._attn_implementation


def set_attention(config: Any, name: str) -> None:
    """Sets it directly, because the model's `set_attn_implementation` is too slow to call at each decoding step."""
    config._attn_implementation = name


def can_replace_attention(model: Any) -> bool:
    return model._can_set_attn_implementation()


def has_model_for(auto_class: Any, config: Any) -> bool:
    return type(config) in auto_class._model_mapping or bool(getattr(config, "auto_map", None))


def loads_only_text(config: Any) -> bool:
    """Whether AutoModelForCausalLM would leave out a multimodal model's other parts."""
    kind = transformers.AutoModelForCausalLM._model_mapping.get(type(config), None)
    return kind is not None and kind.config_class is type(config.get_text_config())


def initialise(model: Any, module: Any, new: list[Any]) -> None:
    """Initialises those of the module's own parameters that are in `new`, and leaves the others as they are."""
    from transformers.initialization import guard_torch_init_functions

    for parameter in module.parameters(recurse=False):
        parameter._is_hf_initialized = not any(parameter is other for other in new)
    with guard_torch_init_functions():
        model._init_weights(module)


def uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def save_remote_code(model: Any, config: Any, folder: Path) -> None:
    if getattr(model, "_auto_class", None) is not None:
        transformers.dynamic_module_utils.custom_object_save(model, folder, config=config)


def saved_names(model: Any) -> tuple[set[str], set[str]]:
    """The tensors that save_pretrained writes, each tied one once, and those that it is told to leave out."""
    unwanted = set(model._keys_to_ignore_on_save or ())
    return {name for name, _ in model.named_parameters()} - unwanted, unwanted


def as_published(model: Any) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Returns a function that gives the model's tensors the names and shapes that they have in its files."""
    from transformers.core_model_loading import revert_weight_conversion

    def convert(tensors: dict[str, Any]) -> dict[str, Any]:
        # safetensors takes no views.
        converted = revert_weight_conversion(model, tensors).items()
        return {
            name: each.contiguous() if each._base is None else each.contiguous().clone() for name, each in converted
        }

    return convert


def default_generation_settings() -> dict[str, Any]:
    return transformers.GenerationConfig._get_default_generation_params()


@contextlib.contextmanager
def sharded_loading(deepspeed_config: dict[str, Any] | None) -> Iterator[None]:
    """Has transformers build models under `zero.Init`. The switch is global, so it is on no longer than needed."""
    if deepspeed_config is None:
        yield
        return
    from transformers.integrations import deepspeed as integration

    switch = integration.HfDeepSpeedConfig(deepspeed_config)  # transformers holds it only weakly
    try:
        yield
    finally:
        del switch
        integration.unset_hf_deepspeed_config()


def experts_under_autocast() -> contextlib.AbstractContextManager[None]:
    """Autocast leaves out `grouped_mm`, so experts with fp32 weights would compute in fp32, and on a GPU one by one."""
    from transformers.integrations import moe

    own = moe._grouped_mm

    def grouped_mm(input: torch.Tensor, weight: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
        kind, is_aligned = weight.device.type, not (weight.shape[1] % 8 or weight.shape[2] % 8)  # to 16 bytes
        if weight.dtype == torch.float32 and is_aligned and torch.is_autocast_enabled(kind):
            weight = weight.to(torch.get_autocast_dtype(kind))
        return own(input, weight, offs)  # which gives the input the weight's type

    return patched(moe, "_grouped_mm", grouped_mm)


@contextlib.contextmanager
def reading_by_tensor() -> Iterator[None]:
    """Makes transformers load a model one tensor at a time.

    Left alone, it reads ahead, and every page that it has read stays in memory until the last file is through. On a GPU
    it also reserves room for the whole model.
    """
    from transformers import modeling_utils

    with (
        exported({"HF_DEACTIVATE_ASYNC_LOAD": "1"}),
        patched(modeling_utils, "caching_allocator_warmup", lambda *_, **__: None),
        patched(modeling_utils, "safe_open", _Reopened),
    ):
        yield


class _Reopened:
    """A safetensors file, or one of its slices. Each tensor that is read has a mapping of its own."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._open: Callable[[], Any] = lambda: safetensors.safe_open(*arguments, **options)

    def get_slice(self, name: str) -> "_Reopened":
        part = _Reopened()
        part._open = lambda: self._open().get_slice(name)
        return part

    def __getitem__(self, index: Any) -> Any:
        return self._open()[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._open(), name)

    def __enter__(self) -> "_Reopened":
        return self

    def __exit__(self, *_: object) -> None:
        pass
