"""Hugging Face Trainer's flags, where truestep has another name for them or no use."""

from collections.abc import Callable, Mapping
from typing import Any

from truestep.config.fields import is_off, suggestion
from truestep.config.stated import Stated

RENAMED = {
    "activation_checkpointing": "gradient_checkpointing",
    "block_size": "max_seq_length",
    "chat_template_path": "chat_template",
    "evaluation_strategy": "eval_strategy",
    "hub_token": "token",
    "no_cuda": "use_cpu",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "torch_compile_backend": "compile",
    "torch_compile_mode": "compile_mode",
    "torch_dtype": "dtype",
    "torchdynamo": "compile",
    "use_auth_token": "token",
}

# Switches that stand for a value of another setting: (the setting, its value if on, its value if off).
SWITCHES: dict[str, tuple[str, str, str | None]] = {
    "bf16": ("mixed_precision", "bf16", None),
    "fp16": ("mixed_precision", "fp16", None),
    "fsdp": ("engine", "fsdp", None),
    "torch_compile": ("compile", "inductor", "off"),
}

# These cannot change the result, so they are ignored with a notice.
IGNORED = {
    "examples are packed, or padded only within a micro-batch": "group_by_length length_column_name pad_to_max_length",
    "the tokenized cache is keyed by content, under TRUESTEP_CACHE": "overwrite_cache preprocessing_num_workers",
    "truestep does that by itself": (
        "auto_find_batch_size average_tokens_across_devices ddp_backend ddp_find_unused_parameters "
        "eval_accumulation_steps include_num_input_tokens_seen include_tokens_per_second low_cpu_mem_usage "
        "remove_unused_columns save_safetensors use_fast_tokenizer"
    ),
    "it tunes a part of Trainer that truestep does not have": (
        "activation_checkpointing_kwargs bf16_full_eval dataloader_persistent_workers dataloader_pin_memory "
        "dataloader_prefetch_factor ddp_bucket_cap_mb fp16_full_eval fsdp_transformer_layer_cls_to_wrap "
        "gradient_checkpointing_kwargs skip_memory_metrics torch_empty_cache_steps use_cache use_liger_kernel"
    ),
    "every step is logged in the run's folder": (
        "disable_tqdm log_level log_level_replica log_on_each_node logging_dir logging_first_step "
        "logging_nan_inf_filter logging_strategy run_name"
    ),
    "a --test_file is scored wherever there is one, and `truestep predict` writes predictions": "do_predict",
    "a checkpoint always holds all that a resume needs": "save_only_model",
}

# What to do instead. Each is accepted when it is switched off (false, 0 or none).
UNSUPPORTED = {
    "--push_to_hub uploads the final model to the main branch.": "hub_always_push hub_revision hub_strategy",
    "Give a shorter --test_file.": "max_predict_samples",
    "A step's examples follow from --seed alone, and none is dropped.": (
        "data_seed dataloader_drop_last ignore_data_skip train_sampling_strategy"
    ),
    "Write a Trial with that loss.": "label_names",
    "Save the model that you want in a folder, and give that as --model_name_or_path.": (
        "config_name config_overrides ignore_mismatched_sizes model_type"
    ),
    "Data is memory-mapped, so it may be larger than memory without it.": "streaming",
    "Use --mixed_precision and --master_weights.": "fp16_backend fp16_opt_level half_precision_backend",
    "Use --engine fsdp, which shards each block.": "fsdp_config",
    "Use --optim adafactor.": "adafactor",
    "Several hosts need a shared filesystem.": "save_on_each_node",
    "Drop it.": (
        "dataloader_in_order dataloader_multiprocessing_context ddp_broadcast_buffers ddp_static_graph "
        "enable_jit_checkpoint eval_do_concat_batches eval_use_gather_object liger_kernel_config project "
        "restore_callback_states_from_checkpoint trackio_bucket_id trackio_space_id trackio_static_space_id "
        "accelerator_config batch_eval_metrics debug eval_delay full_determinism include_for_metrics "
        "keep_linebreaks optim_target_modules parallelism_config prediction_loss_only"
    ),
}

OPTIMIZERS = {
    **dict.fromkeys(["adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused"], "adamw"),
    "lion_32bit": "lion",
}
# The same, on bitsandbytes' kernels or torchao's. A Trainer script builds these itself.
_OTHER_OPTIMIZERS = {
    **dict.fromkeys(["adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit"], "adamw_8bit"),
    "paged_adamw_32bit": "adamw",
}
_WAYS_TO_SAY_NONE = {
    "max_steps": ("-1",),
    "save_total_limit": ("0", "-1"),
    "resume_from_checkpoint": ("true", "none"),
    "token": ("true",),
}
# These were once taken only when switched off.
_MAY_BE_OFF = "cache_dir dtype hub_model_id model_revision test_file token tokenizer_name validation_split_percentage"
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_WHY_IGNORED = {name: why for why, names in IGNORED.items() for name in names.split()}
_REMEDIES = {name: remedy for remedy, names in UNSUPPORTED.items() for name in names.split()}


def other_names(stated: Stated) -> list[str]:
    """The names of Trainer's that mean something to a command with these settings."""
    names = [name for name, target in RENAMED.items() if target in stated.homes]
    names += [name for name, (target, _, _) in SWITCHES.items() if target in stated.homes]
    if "learning_rate" in stated.homes:
        names += [*_WHY_IGNORED, *_REMEDIES, "local_rank"]
    return [name for name in names if name not in stated.homes]


def state_all(stated: Stated, given: Mapping[str, Any], origin: Callable[[str], str]) -> None:
    """States what one source gives, under truestep's names or Trainer's."""
    others = other_names(stated)
    for name, value in given.items():
        if value is None:
            continue
        if name in stated.homes:
            _state(stated, name, value, origin(name))
        elif name not in others:
            stated.problems.append(f"{origin(name)} is not a setting.{suggestion(name, [*stated.homes, *others])}")
        elif name in RENAMED:
            _state(stated, RENAMED[name], value, origin(name))
        elif name in _WHY_IGNORED:
            stated.notices.append(f"{origin(name)} is ignored: {_WHY_IGNORED[name]}.")
        elif name in _REMEDIES and not is_off(value):
            stated.problems.append(f"{origin(name)} is not supported. {_REMEDIES[name]}")
    for name in SWITCHES:
        if name in others and given.get(name) is not None:
            _state_switch(stated, name, given[name], origin(name))
    if "torch_compile_mode" in given and "compile" in stated.homes:
        stated.fill("compile", "inductor", origin("torch_compile_mode"))


def _state(stated: Stated, name: str, value: Any, origin: str) -> None:
    """Trainer's ways to spell a value become truestep's."""
    text = str(value).lower()
    if name == "optim":
        value = (OPTIMIZERS | _OTHER_OPTIMIZERS).get(text, text)
        if text.startswith("paged_") and value != text:
            stated.notices.append(f"{origin} {text} is taken as {value}: its state is never paged out to the host.")
    elif name in _MAY_BE_OFF.split() and is_off(value[0] if isinstance(value, list) and value else value):
        value = getattr(stated.homes[name], name)
    elif name == "dtype":
        value = _DTYPES.get(text, value)
    elif name in ("label_smoothing_factor", "neftune_noise_alpha") and is_off(value):
        value = 0
    elif name == "compile" and is_off(value):
        value = "off"
    elif name == "warmup_steps" and 0 < _number(value) < 1:
        name = "warmup_ratio"
    elif text in _WAYS_TO_SAY_NONE.get(name, ()):
        value = None
    elif name in ("report_to", "lora_target_modules", "lora_modules_to_save", "mix_weights"):
        words = value if isinstance(value, list | tuple) else [value]
        value = [part.strip() for word in words for part in str(word).split(",")]
    stated.state(name, value, origin)


def _state_switch(stated: Stated, name: str, value: Any, origin: str) -> None:
    target, if_on, if_off = SWITCHES[name]
    if is_off(value):
        if if_off:
            stated.state(target, if_off, origin)
        elif target == "mixed_precision":
            stated.precisions_off[name] = origin
    elif name == "fsdp" and "offload" in str(value):
        stated.problems.append(f"{origin} cannot offload. Use --zero_stage 3 --offload_param_device cpu.")
    elif name != "fsdp" and str(value).lower() not in ("true", "yes", "1"):
        stated.problems.append(f"{origin} cannot be {value!r}: it should be true or false.")
    elif name != "torch_compile" or stated[target] in ("auto", "off"):  # a backend given beside it stays
        stated.state(target, if_on, origin)


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return float("nan")
