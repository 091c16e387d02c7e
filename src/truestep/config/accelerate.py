"""What `accelerate launch` and `truestep launch` export for a script, read as settings."""

from collections.abc import Mapping
from typing import Any

from truestep.config.stated import Stated

VARIABLES = {
    "ACCELERATE_MIXED_PRECISION": "mixed_precision",
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "gradient_accumulation_steps",
    "ACCELERATE_GRADIENT_CLIPPING": "max_grad_norm",
    "ACCELERATE_DEEPSPEED_CONFIG_FILE": "deepspeed",
    "ACCELERATE_DEEPSPEED_ZERO_STAGE": "zero_stage",
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "offload_optimizer_device",
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "offload_param_device",
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_NVME_PATH": "nvme_path",
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_NVME_PATH": "nvme_path",
    "ACCELERATE_DYNAMO_BACKEND": "compile",
    "ACCELERATE_DYNAMO_MODE": "compile_mode",
    "ACCELERATE_DYNAMO_USE_FULLGRAPH": "compile_fullgraph",
    "ACCELERATE_DYNAMO_USE_DYNAMIC": "compile_dynamic",
}
_SIZES = ("dp_replicate_size", "dp_shard_size", "tp_size", "cp_size", "sp_size")
_PATHS = ("deepspeed", "nvme_path")
BACKENDS = {"no": "off", "aot_ts_nvfuser": "nvfuser", "nvprims_nvfuser": "nvfuser"}
_UNSUPPORTED = {
    "ACCELERATE_USE_MEGATRON_LM": "Drop --use_megatron_lm.",
    "FSDP_OFFLOAD_PARAMS": "Offload with --use_deepspeed --zero_stage 3 --offload_param_device cpu.",
}

# `accelerate launch` exports these when it was given nothing, so they give way to any other source.
DEFAULTS = {"mixed_precision": "no", "compile": "off", "compile_mode": "default", "compile_fullgraph": False}


def state_parallelism(config: Mapping[str, Any], stated: Stated, origin: str) -> None:
    """Takes the sizes in accelerate's ParallelismConfig. Both of its ways to split a row are our one."""
    copies, shards, tensor, context, sequence = (int(config.get(name) or 1) for name in _SIZES)
    if tensor > 1:
        stated.problems.append(f"tp_size in {origin} is not supported: truestep splits rows, and no matrix. Drop it.")
    if context * sequence > 1:
        stated.state("sequence_parallel_size", context * sequence, origin)
    if copies > 1 and shards * context > 1:
        stated.state("shard_size", shards * context * sequence, origin)


def read_exports(environ: Mapping[str, str], like: Stated) -> Stated:
    exported = Stated(like.groups)

    def is_on(variable: str) -> bool:
        return environ.get(variable, "").lower() in ("true", "1", "yes")

    for variable, name in VARIABLES.items():
        value = environ.get(variable, "") if name in _PATHS else environ.get(variable, "").lower()
        if value not in ("", "auto") and (value != "none" or name.startswith("offload")):
            exported.state(name, BACKENDS.get(value, value) if name == "compile" else value, variable)
    for variable, name, meaning in (
        ("ACCELERATE_USE_DEEPSPEED", "engine", "deepspeed"),
        ("ACCELERATE_USE_FSDP", "engine", "fsdp"),
        ("FSDP_ACTIVATION_CHECKPOINTING", "gradient_checkpointing", "true"),
        ("ACCELERATE_USE_CPU", "use_cpu", "true"),
    ):
        if is_on(variable) and name in exported.homes:
            exported.state(name, meaning, variable)
    if is_on("ACCELERATE_USE_PARALLELISM_CONFIG"):
        sizes = {name: environ.get(f"PARALLELISM_CONFIG_{name.upper()}", "1") for name in _SIZES}
        state_parallelism(sizes, exported, "accelerate's parallelism_config")
    exported.problems += [f"{name} is not supported. {remedy}" for name, remedy in _UNSUPPORTED.items() if is_on(name)]
    if exported["zero_stage"] == 3 and environ.get("ACCELERATE_DEEPSPEED_ZERO3_INIT", "").lower() == "false":
        exported.notices.append("zero3_init_flag false is ignored: on ZeRO-3 a model is always built in shards.")
    if is_on("ACCELERATE_USE_FSDP"):
        for variable in ("FSDP_SHARDING_STRATEGY", "FSDP_RESHARD_AFTER_FORWARD"):
            if environ.get(variable, "true").lower() not in ("true", "full_shard", "1"):
                exported.notices.append(f"{variable}={environ[variable]} is ignored: each block is fully sharded.")
    return exported
