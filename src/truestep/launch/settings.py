"""`truestep launch`'s settings, which are `accelerate launch`'s, and what they export to the ranks."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pydantic

from truestep.config.fields import Count, LocalPath, Natural, NonNegative, Settings, setting
from truestep.config.layout import CompileMode, Offload, ZeroStage


@dataclass(frozen=True)
class Cluster:
    """Where the hosts of a job meet."""

    hosts: int
    rank: int | None
    address: str
    port: int
    backend: str
    options: dict[str, Any]
    heartbeat_timeout: float


@dataclass(frozen=True, kw_only=True)
class ProcessSettings(Settings):
    """Processes and hosts."""

    num_processes: Count | None = setting(None, "Ranks, over all hosts. Default: one for each GPU, else for each host.")
    num_cpu_threads_per_process: Count | None = setting(None, "Default: OMP_NUM_THREADS, else a share of the cores.")
    cpu: bool = setting(False, "Leave the GPUs unused.")
    multi_gpu: bool = setting(False, "Plain data parallel, whatever the config file says.")
    gpu_ids: str = setting("all", "The GPUs to use, with commas between them.")
    max_restarts: Natural = setting(0, "Restart the ranks this many times after a failure.")
    num_machines: Count = setting(1, "Hosts. Run the same command on each.")
    machine_rank: Natural | None = setting(None, "This host's number, from 0. Default: SLURM's.")
    main_process_ip: str | None = setting(None, "The address of host 0. Default: SLURM's first host.")
    main_process_port: Annotated[int, pydantic.Field(ge=0, lt=2**16)] | None = setting(
        None, "Default: a free port on one host, and 29500 on several."
    )
    rdzv_backend: Literal["static", "c10d"] = setting("static", "torch's rendezvous. c10d numbers the hosts itself.")
    rdzv_conf: dict[str, Any] | None = setting(
        None, "Its options, such as timeout=600. heartbeat_timeout=30 is the seconds after which a host is lost."
    )
    log_dir: LocalPath | None = setting(None, "The folder for --tee.")
    tee: str = setting("0", "Copy the ranks' stdout (1), stderr (2) or both (3) to files, as torchrun does.")


@dataclass(frozen=True, kw_only=True)
class ScriptSettings(Settings):
    """What the script is handed."""

    mixed_precision: Literal["no", "bf16", "fp16"] | None = setting(None, "The precision.")
    gradient_accumulation_steps: Count | None = setting(None, "Micro-batches in a step.")
    gradient_clipping: NonNegative | None = setting(None, "Clip the global gradient norm to this.")
    dynamo_backend: str | None = setting(None, "A torch.compile backend, or no.")
    dynamo_mode: CompileMode | None = setting(None, "torch.compile's mode.")
    dynamo_use_fullgraph: bool | None = setting(None, "Make a graph break an error.")
    dynamo_use_dynamic: bool | None = setting(None, "One graph for all shapes.")
    dynamo_use_regional_compilation: bool | None = setting(None, "Compile block by block, as truestep always does.")
    use_deepspeed: bool = setting(False, "Use DeepSpeed. A stage, an offload or a DeepSpeed config implies it.")
    deepspeed_config_file: str | None = setting(None, "A DeepSpeed JSON config.")
    zero_stage: ZeroStage | None = setting(None, "DeepSpeed's ZeRO stage, 0 to 3.")
    offload_optimizer_device: Offload | None = setting(None, "Where ZeRO keeps the optimizer's state.")
    offload_param_device: Offload | None = setting(None, "Where ZeRO-3 keeps the parameters.")
    offload_optimizer_nvme_path: LocalPath | None = setting(None, "The folder for the optimizer's state on NVMe.")
    offload_param_nvme_path: LocalPath | None = setting(None, "The folder for the parameters on NVMe.")
    zero3_init_flag: bool | None = setting(None, "Build the model in shards, as truestep always does on ZeRO-3.")
    zero3_save_16bit_model: bool | None = setting(None, "Save the whole model, as truestep always does.")
    use_fsdp: bool = setting(False, "Use FSDP. Accelerate's --fsdp_* flags are exported too.")


# Flags of Accelerate's that only a script built on it reads: their variables.
FORWARDED = {
    **{
        f"fsdp_{name}": f"FSDP_{name.upper()}"
        for name in (
            "version", "offload_params", "min_num_params", "sharding_strategy", "reshard_after_forward",
            "auto_wrap_policy", "backward_prefetch", "state_dict_type", "forward_prefetch", "use_orig_params",
            "cpu_ram_efficient_loading", "sync_module_states", "activation_checkpointing",
            "activation_checkpointing_offload", "ignored_modules",
        )
    },
    "fsdp_transformer_layer_cls_to_wrap": "FSDP_TRANSFORMER_CLS_TO_WRAP",
    "fsdp_backward_prefetch_policy": "FSDP_BACKWARD_PREFETCH",
    "deepspeed_moe_layer_cls_names": "ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES",
    "debug": "ACCELERATE_DEBUG_MODE",
    "enable_cpu_affinity": "ACCELERATE_CPU_AFFINITY",
}  # fmt: skip

_IRREGULAR_VARIABLES = {
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "zero3_init_flag": "ACCELERATE_DEEPSPEED_ZERO3_INIT",
}


def variables_for(script: ScriptSettings) -> dict[str, str]:
    """Only what was stated, so that the script's own flags and defaults decide the rest."""
    variables = {}
    for field in dataclasses.fields(script):
        value = getattr(script, field.name)
        if value != field.default:
            prefix = "ACCELERATE_DEEPSPEED_" if field.name.startswith(("zero", "offload")) else "ACCELERATE_"
            text = str(value).lower() if isinstance(value, bool) else str(value)
            variables[_IRREGULAR_VARIABLES.get(field.name, prefix + field.name.upper())] = text
    return variables
