"""Every key of a DeepSpeed config, by its dotted path, and what truestep does with it.

A test keeps these tables in step with the installed DeepSpeed, which takes seconds to import.
"""

from typing import Any

from truestep.config.fields import Count, Natural, NonNegative

ZERO = "zero_optimization."


def _under(prefix: str, names: str, value: Any) -> dict[str, Any]:
    return {prefix + name: value for name in names.split()}


# Keys that are a setting of truestep's.
SETTINGS = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    ZERO + "stage": "zero_stage",
    ZERO + "offload_optimizer.device": "offload_optimizer_device",
    ZERO + "offload_param.device": "offload_param_device",
}

# Keys that become settings by a rule of their own.
TRANSLATED = {
    *_under("optimizer.", "type params", None),
    *_under("scheduler.", "type params", None),
    *_under("", "fp16.enabled bf16.enabled torch_autocast.enabled torch_autocast.dtype", None),
    *_under("compile.", "enabled disable backend kwargs", None),
    *_under(ZERO, "offload_optimizer.nvme_path offload_param.nvme_path", None),
}

# Options for speed and memory that go to DeepSpeed as they are, with their types.
PASSED_ON: dict[str, Any] = {
    **_under("", "wall_clock_breakdown memory_breakdown dump_state disable_allgather", bool),
    **_under(
        ZERO,
        "contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce allgather_partitions overlap_comm "
        "round_robin_gradients memory_efficient_linear log_trace_cache_warnings enable_sanity_checks "
        "stage3_use_all_reduce_for_fetch_params stage3_allgather_sequential",
        bool,
    ),
    **_under(
        ZERO,
        "allgather_bucket_size sub_group_size stage3_prefetch_bucket_size stage3_param_persistence_threshold "
        "stage3_model_persistence_threshold stage3_max_live_parameters stage3_max_reuse_distance",
        Natural,
    ),
    ZERO + "reduce_bucket_size": Count,
    **_under(ZERO + "leaf_module.", "classes names name_suffixes", list[str]),
    **_under(ZERO + "offload_param.", "buffer_count buffer_size max_in_cpu", Natural),
    **_under(ZERO, "offload_param.pin_memory offload_optimizer.pin_memory", bool),
    **_under(ZERO + "offload_optimizer.", "pipeline_read pipeline_write fast_init", bool),
    ZERO + "offload_optimizer.buffer_count": Natural,
    **_under("aio.", "block_size queue_depth intra_op_parallelism", Count),
    **_under("aio.", "single_submit overlap_events use_gds", bool),
    "fp16.loss_scale": NonNegative,
    **_under("fp16.", "initial_scale_power hysteresis", Natural),
    **_under("fp16.", "loss_scale_window min_loss_scale", Count),
    "fp16.consecutive_hysteresis": bool,
    **_under("flops_profiler.", "enabled detailed", bool),
    **_under("flops_profiler.", "profile_step module_depth top_modules", int),
    "flops_profiler.recompute_fwd_factor": float,
    "flops_profiler.output_file": str,
    **_under("comms_logger.", "enabled verbose prof_all debug", bool),
    "comms_logger.prof_ops": list[str],
}

# The engine fills these from the model's hidden size. Any other "auto" means the flag, or the default.
FILLED_BY_ENGINE = set(
    _under(ZERO, "reduce_bucket_size stage3_prefetch_bucket_size stage3_param_persistence_threshold", None)
)

# Other spellings that DeepSpeed takes today.
ALIASES = {
    "bfloat16": "bf16",
    **{
        ZERO + name: f"{ZERO}stage3_{name}"
        for name in (
            "prefetch_bucket_size", "param_persistence_threshold", "model_persistence_threshold",
            "max_live_parameters", "max_reuse_distance", "gather_16bit_weights_on_model_save",
            "module_granularity_threshold", "use_all_reduce_for_fetch_params", "allgather_sequential",
        )
    },
}  # fmt: skip

# Old keys: the keys that they are today, and their value there where true is not it.
LEGACY: dict[str, tuple[tuple[str, ...], str | None]] = {
    ZERO + "cpu_offload": ((ZERO + "offload_optimizer.device",), "cpu"),
    **_under(ZERO, "cpu_offload_param cpu_offload_params", ((ZERO + "offload_param.device",), "cpu")),
    ZERO + "cpu_offload_use_pin_memory": (
        (ZERO + "offload_optimizer.pin_memory", ZERO + "offload_param.pin_memory"),
        None,
    ),
    ZERO + "stage3_gather_fp16_weights_on_model_save": ((ZERO + "stage3_gather_16bit_weights_on_model_save",), None),
    "aio.thread_count": (("aio.intra_op_parallelism",), None),
    "allgather_size": ((ZERO + "allgather_bucket_size",), None),
}

# What these ask for or allow is always so.
ALREADY_SO = {
    *_under("", "zero_allow_untested_optimizer fp32_allreduce bf16.check_grad_overflow bf16.check_overflow", None),
    *_under(ZERO, "stage3_gather_16bit_weights_on_model_save ignore_unused_parameters load_from_fp32_weights", None),
}

# With these values, keys that are otherwise refused or ignored ask for nothing amiss.
HARMLESS = {"gradient_allreduce_op": "mean", ZERO + "mics_shard_size": -1, "communication_data_type": "fp32"}

# These cannot change the result, and cannot apply here: why.
IGNORED: dict[str, str] = {
    **_under(
        "",
        "steps_per_print tensorboard wandb csv_monitor comet log_level timers",
        "--logging_steps and --report_to control logging",
    ),
    **_under(
        "",
        f"checkpoint datastates {ZERO}elastic_checkpoint {ZERO}pipeline_loading_checkpoint",
        "truestep has its own checkpoint format",
    ),
    **_under(
        "",
        "seq_parallel_communication_data_type data_types prescale_gradients "
        "gradient_predivide_factor fp16.auto_cast fp16.fp16_master_weights_and_grads bf16.immediate_grad_update "
        "bf16.bf16_master_weights_and_grads bf16.bf16_optimizer_states torch_autocast.lower_precision_safe_modules",
        "--master_weights and --optim say how weights, gradients and optimizer state are kept",
    ),
    **_under(
        "",
        "fp16.opt_level bf16.auto_cast bf16.loss_scale bf16.initial_scale_power bf16.loss_scale_window "
        "bf16.hysteresis bf16.min_loss_scale",
        "DeepSpeed never read it",
    ),
    "communication_data_type": "gradients are reduced in the run's precision, or in fp32 if it says so",
    "activation_checkpointing": "it only tunes DeepSpeed's own checkpoint function; see --gradient_checkpointing",
    **_under(
        "",
        "pipeline tensor_parallel sequence_parallel_size data_parallel_size expert_parallel hybrid_engine autotuning "
        f"use_data_before_expert_parallelism {ZERO}zero_hpz_partition_size",
        "truestep arranges the ranks itself; see --sequence_parallel_size and --shard_size",
    ),
    **_under(
        "compile.",
        "deepcompile autoep_non_moe free_activation free_activation_threshold offload_activation offload_opt_states "
        "offload_activation_pin_memory double_buffer symmetric_memory debug_log offload_parameters passes "
        "sync_before_reduce sync_after_reduce sync_before_allgather sync_after_allgather keep_int_input_tensors "
        "keep_all_input_tensors",
        "truestep compiles each block itself, not through DeepCompile; see --compile",
    ),
    **_under(
        "",
        "managed_gradient_accumulation zero_force_ds_cpu_optimizer optimizer.legacy_fusion vocabulary_size "
        "disable_python_gc deterministic_mode",
        "truestep runs the step itself, with torch's optimizer",
    ),
    **_under(
        ZERO,
        "reflow compute_grad_norm retain_gpu_grad_partition_until_step legacy_stage1 parameter_alignment "
        "override_module_apply save_muon_momentum_buffer_in_memory stage3_module_granularity_threshold "
        "offload_optimizer.ratio offload_optimizer.super_offload offload_optimizer.cpuadam_cores_perc",
        "truestep runs the step itself, with torch's optimizer",
    ),
}

# Refused where they are switched on: why.
REFUSED: dict[str, str] = {
    **_under(
        "",
        "nebula compression_training amp quantize_training sparse_gradients eigenvalue sparse_attention elasticity "
        f"graph_harvesting curriculum_learning progressive_layer_drop {ZERO}mics_shard_size "
        f"{ZERO}mics_hierarchical_params_gather {ZERO}zeropp_loco_param",
        "DeepSpeed has removed it",
    ),
    **_under(
        "",
        f"weight_quantization {ZERO}zero_quantized_weights {ZERO}zero_quantized_nontrainable_weights "
        f"{ZERO}zero_quantized_gradients",
        "DeepSpeed cannot take the exact step with quantized weights or gradients",
    ),
    ZERO + "zenflow": "it delays some updates, so DeepSpeed cannot take the exact step with it",
    "gradient_allreduce_op": "a sum over ranks makes the step depend on their number, so it cannot be exact",
    **_under("", "data_efficiency dataloader_drop_last", "it drops examples or tokens, so the step cannot be exact"),
}

KEYS = {*SETTINGS, *TRANSLATED, *PASSED_ON, *ALIASES, *LEGACY, *ALREADY_SO, *IGNORED, *REFUSED} - {"bfloat16"}
BLOCKS = {key.rsplit(".", depth)[0] for key in KEYS for depth in range(1, key.count(".") + 1)}

# Each scheduler's parameters.
_WARM_UP = ("warmup_num_steps", "warmup_type", "last_batch_iteration")
SCHEDULERS = {
    "WarmupLR": ("warmup_min_lr", "warmup_max_lr", *_WARM_UP),
    "WarmupDecayLR": ("warmup_min_lr", "warmup_max_lr", "total_num_steps", *_WARM_UP),
    "WarmupCosineLR": ("warmup_min_ratio", "cos_min_ratio", "total_num_steps", *_WARM_UP),
    "LRRangeTest": (
        "lr_range_test_min_lr", "lr_range_test_step_size", "lr_range_test_step_rate", "lr_range_test_staircase",
        "last_batch_iteration",
    ),
    "OneCycle": (
        "cycle_min_lr", "cycle_max_lr", "decay_lr_rate", "cycle_first_step_size", "cycle_second_step_size",
        "cycle_first_stair_count", "cycle_second_stair_count", "decay_step_size", "cycle_momentum", "cycle_min_mom",
        "cycle_max_mom", "decay_mom_rate", "last_batch_iteration",
    ),
}  # fmt: skip
