"""Where this process stands among the ranks, from whichever launcher started it."""

import os
import re
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from truestep.errors import UsageError
from truestep.launch.devices import count_gpus

LOOPBACK = "127.0.0.1"

# Each launcher's rank, world size, local rank and local world size.
_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # the batch script's and salloc's shell are numbered from here


@dataclass(frozen=True)
class Placement:
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int


def read_placement() -> Placement | None:
    """None where no launcher started this process. Else it also exports what `env://` rendezvous reads."""
    placement = _from_torch() or _from_mpi() or _from_slurm()
    if placement is None:
        return None
    if not 0 <= placement.rank < placement.world_size:
        raise UsageError(f"The environment names rank {placement.rank} of {placement.world_size}. Check the launcher.")
    if "MASTER_ADDR" not in os.environ:
        os.environ["MASTER_ADDR"] = _chief_address(placement)
    # Jobs and steps that share a host get different ports.
    job = _integer("SLURM_JOB_ID", default=0) * 16 + _integer("SLURM_STEP_ID", default=0)
    os.environ.setdefault("MASTER_PORT", str(10000 + job % 20000 if job else 29500))
    os.environ.update(
        RANK=str(placement.rank),
        WORLD_SIZE=str(placement.world_size),
        LOCAL_RANK=str(placement.local_rank),
        LOCAL_WORLD_SIZE=str(placement.local_world_size),
    )
    if placement.local_world_size > 1 and _usable_cores() == os.cpu_count():  # else the launcher has bound each rank
        os.environ.setdefault("OMP_NUM_THREADS", str(threads_per_rank(placement.local_world_size)))
    return placement


def is_restart() -> bool:
    """Whether a launcher or SLURM has started this job again by itself."""
    return any(_integer(name, default=0) > 0 for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))


def threads_per_rank(local_world_size: int) -> int:
    import psutil

    physical = psutil.cpu_count(logical=False) or _usable_cores()
    return max(1, min(physical, _usable_cores()) // local_world_size)


def put_scripts_on_path() -> None:
    """DeepSpeed builds its ops with the `ninja` on PATH, which a venv that is not activated lacks."""
    scripts, path = sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)
    if scripts not in path.split(os.pathsep) and Path(scripts).is_dir():
        os.environ["PATH"] = scripts + os.pathsep + path


def first_slurm_host() -> str | None:
    """`gpu[07-09,12],cpu1` gives gpu07."""
    hosts = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST") or ""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0] or None


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _integer(*names: str, default: int) -> int:
    for name in names:
        if value := os.environ.get(name):
            if not value.isdecimal():
                raise UsageError(f"{name}={value} in the environment is not a whole number. Unset it, or mend it.")
            return int(value)
    return default


def _from_torch() -> Placement | None:
    """torchrun, deepspeed, accelerate launch and truestep launch."""
    if not (os.environ.get("RANK") and os.environ.get("WORLD_SIZE")):
        return None
    rank, world_size = _integer("RANK", default=0), _integer("WORLD_SIZE", default=1)
    on_host = _integer("LOCAL_WORLD_SIZE", "LOCAL_SIZE", default=_slurm_tasks_on_host() or 0)
    is_one_host = os.environ.get("MASTER_ADDR", LOOPBACK) in (LOOPBACK, "localhost")
    local_rank = _integer("LOCAL_RANK", "SLURM_LOCALID", default=-1)
    if local_rank >= 0 or on_host or (is_one_host and not os.environ.get("CUDA_VISIBLE_DEVICES")):
        on_host = on_host or world_size
        return Placement(rank, world_size, local_rank if local_rank >= 0 else rank % max(on_host, 1), on_host)
    # A pod is told only its rank. It has a rank for each GPU that it sees, or else one.
    gpus = max(min(count_gpus(), world_size), 1)
    return Placement(rank, world_size, rank % gpus, world_size if is_one_host else gpus)


def _from_mpi() -> Placement | None:
    for names in _MPI_VARIABLES:
        if all(name in os.environ for name in names) and _integer(names[1], default=1) > 1:
            return Placement(*(_integer(name, default=0) for name in names))
    return None


def _from_slurm() -> Placement | None:
    """Only srun's tasks: a batch script has most of these variables too, and a lone task may start its own ranks."""
    world_size = _integer("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default=1)
    is_batch_script = "SLURM_STEP_ID" not in os.environ and os.environ.get("ENVIRONMENT") == "BATCH"
    is_shell = not os.environ.get("SLURM_STEP_ID", "0").isdecimal() or (
        _integer("SLURM_STEP_ID", default=0) >= _FIRST_SPECIAL_SLURM_STEP
    )
    if "SLURM_PROCID" not in os.environ or world_size == 1 or is_batch_script or is_shell:
        return None
    rank = _integer("SLURM_PROCID", default=0)
    on_host = _slurm_tasks_on_host() or max(1, world_size // _integer("SLURM_NNODES", default=1))
    return Placement(rank, world_size, _integer("SLURM_LOCALID", default=rank % on_host), on_host)


def _slurm_tasks_on_host() -> int | None:
    """`4(x2),3` means 4, 4 and 3 tasks."""
    spec = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE") or ""
    counts = [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", spec) for _ in range(int(times or 1))]
    host = _integer("SLURM_NODEID", default=0)
    return counts[host] if host < len(counts) else None


def _chief_address(placement: Placement) -> str:
    if placement.local_world_size == placement.world_size:
        return LOOPBACK
    if host := first_slurm_host():
        return host
    raise UsageError("The ranks are on several hosts, but MASTER_ADDR is not set. Set it to the first host's address.")
