"""What each field that TRL's configs add to TrainingArguments means here: honoured, harmless or refused."""

import dataclasses
from collections.abc import Callable
from typing import Any

import transformers

from truestep.errors import UsageError

# Read by the parts of TRL's trainers that are inherited, or given to a task as its setting of the same name.
HONOURED = frozenset(
    [
        "activation_offloading",
        "assistant_only_loss", "beta", "center_rewards_coefficient", "chat_template_kwargs", "chat_template_path",
        "completion_only_loss", "dataset_kwargs", "dataset_num_proc", "dataset_text_field", "desirable_weight",
        "disable_dropout", "discopop_tau", "ds3_gather_for_generation", "eos_token", "epsilon", "epsilon_high",
        "eval_packing", "generation_batch_size", "importance_sampling_level", "label_smoothing", "log_completions",
        "log_unique_prompts", "loss_type", "loss_weights", "mask_truncated_completions", "max_completion_length",
        "max_length", "max_tool_calling_iterations", "model_init_kwargs", "num_completions_to_print", "num_generations",
        "num_generations_eval", "num_iterations", "packing", "packing_strategy", "pad_token", "reward_weights",
        "router_aux_loss_coef", "scale_rewards", "shuffle_dataset", "steps_per_generation", "temperature", "top_k",
        "top_p", "truncation_mode", "trust_remote_code", "undesirable_weight", "vllm_importance_sampling_cap",
        "vllm_importance_sampling_clip_max", "vllm_importance_sampling_correction", "vllm_importance_sampling_mode",
    ]
)  # fmt: skip
# These cannot change the result, so they are ignored with a notice.
_HARMLESS = {
    "micro-batches are packed without padding": "pad_to_multiple_of padding_free",
    "truestep decides when the reference is run": "precompute_ref_batch_size precompute_ref_log_probs",
    "truestep generates by itself": (
        "cache_implementation transformers_continuous_batching_config use_transformers_continuous_batching "
        "use_transformers_paged use_vllm vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_group_port "
        "vllm_max_model_length vllm_mode vllm_model_impl vllm_server_base_url vllm_server_host vllm_server_port "
        "vllm_server_timeout vllm_tensor_parallel_size"
    ),
    "the rollouts have no images": "log_multimodal",
}
HARMLESS = {name: why for why, names in _HARMLESS.items() for name in names.split()}
# TRL's own code acts on these while the trainer is made.
SWITCHED_OFF = ("activation_offloading", "precompute_ref_log_probs", "use_transformers_continuous_batching", "use_vllm")


def changed_fields(args: Any) -> dict[str, Any]:
    """The fields that TRL adds, where they differ from its defaults. A subclass's fields are left to the script."""
    config = next((kind for kind in type(args).__mro__ if kind.__module__.startswith("trl.")), None)
    inherited, changed = transformers.TrainingArguments.__dataclass_fields__, {}
    for field in dataclasses.fields(config) if config else ():
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        is_unset = (value := getattr(args, field.name)) is None and default == "auto"
        if field.name not in inherited and value != default and not is_unset:
            changed[field.name] = value
    return changed


def screen(args: Any, notify: Callable[[str], None]) -> None:
    changed, config = changed_fields(args), type(args).__name__
    if refused := [f"{name}={changed[name]!r}" for name in changed if name not in HONOURED and name not in HARMLESS]:
        raise UsageError(f"{config}({', '.join(refused)}) is not supported. Drop it, or keep TRL's trainer.")
    for name in filter(HARMLESS.get, changed):
        notify(f"{config}({name}=...) is ignored: {HARMLESS[name]}.")
