"""Other launchers' variables."""

import os
import subprocess
import sys

import pytest

from truestep.errors import UsageError
from truestep.launch.environment import Placement, is_restart, read_placement

SRUN = "SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_PROCID=9 SLURM_NTASKS=11 SLURM_LOCALID=1 SLURM_NODEID=2"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK={} OMPI_COMM_WORLD_LOCAL_SIZE={}"


def export(variables):
    os.environ.update(variable.split("=") for variable in variables.split())


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize(
    ("variables", "placement", "address"),
    [
        ("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=first", (3, 4, 1, 2), "first"),
        ("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_SIZE=2", (1, 2, 1, 2), "127.0.0.1"),
        (f"{SRUN} SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_STEP_NODELIST=gpu[07-08,12],b1", (9, 11, 1, 3), "gpu07"),
        (f"{SRUN} RANK=0 WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=2", (0, 2, 0, 2), "127.0.0.1"),
        (OPEN_MPI.format(1, 2), (1, 2, 1, 2), "127.0.0.1"),
        ("PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2 MASTER_ADDR=first", (2, 4, 0, 2), "first"),
    ],
)
def test_a_launchers_variables_become_torchs(variables, placement, address):
    export(variables)
    assert read_placement() == Placement(*placement)
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    assert tuple(int(os.environ[name]) for name in names) == placement
    assert os.environ["MASTER_ADDR"] == address
    assert 1024 < int(os.environ["MASTER_PORT"]) < 32768
    assert read_placement() == Placement(*placement)


@pytest.mark.parametrize(
    ("variables", "gpus", "on_host"),
    [
        ("MASTER_ADDR=first", 1, (0, 1)),
        ("MASTER_ADDR=first", 2, (1, 2)),
        ("MASTER_ADDR=first", 0, (0, 1)),
        ("CUDA_VISIBLE_DEVICES=3", 1, (0, 4)),
        ("MASTER_ADDR=localhost", 8, (3, 4)),
    ],
)
def test_a_rank_that_is_told_no_local_rank_takes_a_gpu_that_it_sees(monkeypatch, variables, gpus, on_host):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    export(f"RANK=3 WORLD_SIZE=4 {variables}")
    assert read_placement() == Placement(3, 4, *on_host)
    assert os.environ["LOCAL_RANK"] == str(on_host[0])


@pytest.mark.parametrize(
    "variables",
    [
        "",
        "ENVIRONMENT=BATCH SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0",
        "SLURM_STEP_ID=4294967290 SLURM_PROCID=0 SLURM_NTASKS=8",
        "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=1",
    ],
)
def test_a_shell_a_batch_script_and_a_lone_task_are_no_ranks(variables):
    export(variables)
    assert read_placement() is None


@pytest.mark.parametrize(
    ("variables", "words"),
    [(OPEN_MPI.format(0, 1), "MASTER_ADDR"), ("RANK=2 WORLD_SIZE=2", "rank 2 of 2"), ("RANK=a WORLD_SIZE=2", "RANK=a")],
)
def test_a_broken_environment_is_refused(variables, words):
    export(variables)
    with pytest.raises(UsageError, match=words):
        read_placement()


def test_restarts_and_requeues():
    export("TORCHELASTIC_RESTART_COUNT=0")
    assert not is_restart()
    export("SLURM_RESTART_COUNT=1")
    assert is_restart()


def test_under_another_launcher_an_error_is_shown_once(tmp_path):
    code = (
        "from truestep.errors import UsageError; from truestep.launch.failures import reporting_failures\n"
        "with reporting_failures(): raise UsageError('No such column.')"
    )
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", code],
            env=os.environ | {"RANK": str(rank), "WORLD_SIZE": "3", "TMPDIR": str(tmp_path)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(3)
    ]
    assert "".join(rank.communicate(timeout=60)[1] for rank in ranks) == "Error: No such column.\n"
    assert [rank.returncode for rank in ranks] == [2, 2, 2]
    assert not list(tmp_path.glob("truestep-*"))
