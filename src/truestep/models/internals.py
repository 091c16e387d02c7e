"""Every use of transformers' private names, and of its process-wide switch for ZeRO-3."""

import contextlib
from collections.abc import Iterator
from typing import Any

import transformers


def attention_of(config: Any) -> str:
    return config._attn_implementation


def set_attention(config: Any, name: str) -> None:
    """The model's own setter checks much, and takes too long for each decoding step."""
    config._attn_implementation = name


def can_replace_attention(model: Any) -> bool:
    return model._can_set_attn_implementation()


def has_model_for(auto_class: Any, config: Any) -> bool:
    return type(config) in auto_class._model_mapping or bool(getattr(config, "auto_map", None))


def initialise(model: Any, module: Any, new: list[Any]) -> None:
    """Draws the `new` ones among the module's own parameters."""
    from transformers.initialization import guard_torch_init_functions

    for parameter in module.parameters(recurse=False):
        parameter._is_hf_initialized = not any(parameter is other for other in new)
    with guard_torch_init_functions():
        model._init_weights(module)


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
