"""Resolves `accelerate launch`'s flags and config file into what to start, where, and with which variables."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep.config.accelerate import BACKENDS
from truestep.config.fields import is_off, suggestion
from truestep.config.files import read_yaml
from truestep.config.resolve import check_backend
from truestep.config.stated import Stated
from truestep.errors import UsageError
from truestep.launch.devices import count_gpus
from truestep.launch.environment import first_slurm_host
from truestep.launch.settings import FORWARDED, Cluster, ProcessSettings, ScriptSettings, variables_for

GROUPS = (ProcessSettings, ScriptSettings)

# These say nothing that truestep's launcher needs.
NEEDLESS = (
    "quiet", "same_network", "role", "monitor_interval", "main_training_function", "deepspeed_multinode_launcher"
)  # fmt: skip
# Refused by how their names begin, unless they are switched off.
UNSUPPORTED = {
    ("tpu", "no_tpu", "vm", "env", "downcast_bf16", "command"): "TPUs are not supported.",
    ("use_megatron_lm", "megatron_lm_"): "Megatron-LM is not supported.",
    ("use_parallelism_config", "parallelism_config"): "Give the script's trainer sequence_parallel_size or shard_size.",
    ("fp8_", "ipex", "use_xpu"): "truestep runs in fp32, bf16 and fp16, on CUDA and CPUs.",
    ("aws_", "mpirun_", "deepspeed_hostfile", "deepspeed_exclusion_filter", "deepspeed_inclusion_filter"): (
        "Run the command on each host yourself, or through srun."
    ),
}
_ENGINES = ("use_deepspeed", "use_fsdp", "multi_gpu")
_PARADIGMS = {"DEEPSPEED": ["use_deepspeed"], "FSDP": ["use_fsdp"], "MULTI_GPU": [], "MULTI_CPU": ["cpu"], "NO": []}
_DEEPSPEED_SETTINGS = ("deepspeed_config_file", "zero_stage", "offload_optimizer_device", "offload_param_device")


@dataclass(frozen=True)
class Launch:
    processes: ProcessSettings
    ranks_here: int
    cluster: Cluster | None
    variables: dict[str, str]
    notices: list[str]


def why_unsupported(name: str) -> str | None:
    return next((why for prefixes, why in UNSUPPORTED.items() if name.startswith(prefixes)), None)


def resolve_launch(flags: Mapping[str, Any], config_file: str | None) -> Launch:
    stated, forwarded = _read(flags, lambda name: f"--{name}")
    if config_file is None and (config_file := _default_config_file()):
        stated.notices.append(f"Using {config_file}, as accelerate launch does.")
    if config_file:
        in_file, forwarded_in_file = _read(_flattened(config_file, stated), lambda name: f"{name} in {config_file}")
        in_file.override(stated)
        stated, forwarded = in_file, forwarded_in_file | forwarded
    _resolve_paradigm(stated, config_file)
    _check_dynamo(stated)
    cluster = _cluster(stated)
    if not re.fullmatch(r"[0-3]|\d+:[0-3](,\d+:[0-3])*", stated["tee"]):
        stated.problems.append(f"--tee cannot be {stated['tee']!r}: it should be 0 to 3, or RANK:N pairs.")
    processes = stated.build(ProcessSettings)

    variables = variables_for(stated.build(ScriptSettings)) | forwarded
    if processes.cpu or processes.gpu_ids != "all":
        variables["CUDA_VISIBLE_DEVICES"] = "" if processes.cpu else processes.gpu_ids
    gpus = 0 if processes.cpu else count_gpus()
    if gpus and processes.gpu_ids != "all":
        gpus = len(processes.gpu_ids.split(","))
    if processes.multi_gpu and not gpus:
        stated.notices.append("There is no GPU here, so --multi_gpu runs its ranks on the CPU.")
    # Without this, each CPU rank of an Accelerate script trains alone. With it, Accelerate drops DeepSpeed and FSDP.
    if not (gpus or stated["use_deepspeed"] or stated["use_fsdp"]):
        variables["ACCELERATE_USE_CPU"] = "true"
    if processes.num_cpu_threads_per_process:
        variables["OMP_NUM_THREADS"] = str(processes.num_cpu_threads_per_process)
    ranks_here = (processes.num_processes or 0) // processes.num_machines or gpus or 1
    return Launch(processes, ranks_here, cluster, variables, stated.notices)


def _read(given: Mapping[str, Any], origin: Callable[[str], str]) -> tuple[Stated, dict[str, str]]:
    stated, forwarded = Stated(GROUPS), {}
    for name, value in given.items():
        if value is None or value in ("", "auto") or name in NEEDLESS:
            continue
        if name in stated.homes:
            is_word = name in ("mixed_precision", "dynamo_backend") or name.endswith("_device")
            stated.state(name, ("no" if value is False else str(value).lower()) if is_word else value, origin(name))
        elif name in FORWARDED:
            if name.startswith("fsdp") or not is_off(value):
                forwarded[FORWARDED[name]] = str(value).lower() if isinstance(value, bool) else str(value)
        elif not (why := why_unsupported(name)):
            stated.problems.append(f"{origin(name)} is not a setting.{suggestion(name, [*stated.homes, *FORWARDED])}")
        elif not is_off(value):
            stated.problems.append(f"{origin(name)} cannot be used. {why}")
    return stated, forwarded


def _default_config_file() -> str | None:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "huggingface"
    path = Path(home).expanduser() / "accelerate" / "default_config.yaml"
    return str(path) if path.is_file() else None


def _flattened(path: str, flags: Stated) -> dict[str, Any]:
    """The file's keys under their flags' names."""
    config = read_yaml(path)
    kind = str(config.pop("distributed_type", None) or "NO").upper()
    place = config.pop("compute_environment", "LOCAL_MACHINE")
    if kind not in _PARADIGMS or place != "LOCAL_MACHINE":
        problem = f"distributed_type {kind}" if kind not in _PARADIGMS else f"compute_environment {place}"
        raise UsageError(f"{path} asks for {problem}. truestep launch runs {', '.join(_PARADIGMS)} on LOCAL_MACHINE.")
    chosen = [name for name in _ENGINES if flags[name]] or _PARADIGMS[kind]
    blocks = {"deepspeed_config": "", "fsdp_config": "fsdp_", "dynamo_config": "dynamo_"}
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if key not in blocks:
            flat["cpu" if key == "use_cpu" else key] = value
        elif not isinstance(value or {}, dict):
            raise UsageError(f"{key} in {path} cannot be {value!r}: it should hold indented keys.")
        elif key == "dynamo_config" or f"use_{key.removesuffix('_config')}" in chosen:
            flat |= {blocks[key] + str(name).removeprefix(blocks[key]): item for name, item in (value or {}).items()}
    if not is_off(flat.pop("fp16", False)):  # from before mixed_precision
        flat.setdefault("mixed_precision", "fp16")
    return flat | dict.fromkeys(chosen, True)


def _resolve_paradigm(stated: Stated, config_file: str | None) -> None:
    for name in _DEEPSPEED_SETTINGS:
        if stated[name] not in (None, "none"):
            stated.state("use_deepspeed", True, stated.origins[name])
    chosen = [stated.origins[name] for name in _ENGINES if stated[name]]
    if len(chosen) > 1:
        stated.problems.append(f"{' and '.join(chosen)} ask for different engines. Keep one.")
    if path := stated["deepspeed_config_file"]:
        origin = stated.origins["deepspeed_config_file"]
        places = [Path(path).expanduser(), Path(config_file or ".").parent / path]
        if found := next((place for place in places if place.is_file()), None):
            stated.replace("deepspeed_config_file", str(found), origin)
        else:
            stated.problems.append(f"{origin}: {path} does not exist. Give its path as --deepspeed_config_file.")


def _check_dynamo(stated: Stated) -> None:
    if backend := stated["dynamo_backend"]:
        stated.problems += check_backend(BACKENDS.get(backend, backend), stated.origins["dynamo_backend"])
        stated.values["dynamo_backend"] = "NO" if backend == "off" else backend.upper()


def _cluster(stated: Stated) -> Cluster | None:
    hosts, ranks = stated["num_machines"], stated["num_processes"]
    if hosts == 1:
        return None
    if "SLURM_STEP_ID" in os.environ and "SLURM_NODEID" in os.environ:
        # One command line reaches every host, so a stated rank cannot tell them apart unless the shell made it.
        if stated.origins.get("machine_rank") != "--machine_rank":
            stated.replace("machine_rank", os.environ["SLURM_NODEID"], "SLURM_NODEID")
        stated.fill("main_process_ip", first_slurm_host(), "SLURM's list of hosts")
    rank, address = stated["machine_rank"], stated["main_process_ip"]
    problems = {
        f"{ranks} processes do not divide among {hosts} hosts. --num_processes counts those of all hosts.": (
            ranks and ranks % hosts
        ),
        "Several hosts need --machine_rank: 0 on the first, 1 on the next, and so on.": (
            rank is None and stated["rdzv_backend"] == "static"
        ),
        f"{stated.describe('machine_rank')}, but the hosts are numbered 0 to {hosts - 1}.": (rank or 0) >= hosts,
        "Several hosts need --main_process_ip, the address of host 0.": not address,
        f"This needs {hosts} hosts, but {stated.describe('main_process_ip')} is no host's address. Give that of "
        "host 0, or use --num_machines 1.": address and address.isdecimal(),
        "Several hosts need a fixed --main_process_port, not 0.": stated["main_process_port"] == 0,
    }
    stated.problems += [problem for problem, applies in problems.items() if applies]
    options = dict(stated["rdzv_conf"] or {})
    heartbeat = options.pop("heartbeat_timeout", 30)
    if not isinstance(heartbeat, int | float) or heartbeat < 1:
        stated.problems.append(f"heartbeat_timeout in --rdzv_conf cannot be {heartbeat!r}: give seconds, at least 1.")
    port = stated["main_process_port"] or 29500
    return Cluster(hosts, rank, address, port, stated["rdzv_backend"], options, heartbeat)
