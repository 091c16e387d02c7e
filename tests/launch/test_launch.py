"""What `truestep launch` hands its ranks, and what it refuses."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from tests.support.jobs import read_json, train
from tests.support.models import token_rows, write_rows
from truestep.cli.main import main
from truestep.launch.environment import threads_per_rank
from truestep.launch.resolve import resolve_launch

SHARED = Path(os.environ.get("TRUESTEP_SHARED", Path(__file__).parents[3] / "shared")).absolute()
DUMP = "Path(f'seen-{rank}').write_text(json.dumps({'argv': sys.argv[1:], **os.environ}))"


def seen(rank):
    return json.loads(Path(f"seen-{rank}").read_text())


@pytest.mark.quick
def test_flags_become_accelerates_variables_and_the_rest_goes_to_the_script(start, script):
    os.environ["PATH"] = os.defpath
    os.environ.pop("OMP_NUM_THREADS", None)
    flags = (
        "--num-processes=2 --mixed_precision bf16 --zero_stage=3 --zero3_init_flag=True --gradient_clipping 0.5 "
        "--dynamo_backend inductor --dynamo_mode max-autotune --dynamo_use_dynamic False --dynamo_use_fullgraph"
    )
    assert start("launch", *flags.split(), script(DUMP), "--num-processes", "x", "-m").finish().code == 0
    assert {name: value for name, value in seen(1).items() if name.startswith("ACCELERATE")} == {
        "ACCELERATE_MIXED_PRECISION": "bf16",
        "ACCELERATE_USE_DEEPSPEED": "true",
        "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3",
        "ACCELERATE_DEEPSPEED_ZERO3_INIT": "true",
        "ACCELERATE_GRADIENT_CLIPPING": "0.5",
        "ACCELERATE_DYNAMO_BACKEND": "INDUCTOR",
        "ACCELERATE_DYNAMO_MODE": "max-autotune",
        "ACCELERATE_DYNAMO_USE_DYNAMIC": "false",
        "ACCELERATE_DYNAMO_USE_FULLGRAPH": "true",
    }
    assert seen(1)["argv"] == ["--num-processes", "x", "-m"]
    assert seen(1)["OMP_NUM_THREADS"] == str(threads_per_rank(2))
    assert "glibc.malloc.tcache_count=0" in seen(1)["GLIBC_TUNABLES"]
    assert seen(1)["PATH"].split(os.pathsep)[0] == sysconfig.get_path("scripts")


def test_a_module_runs_with_the_users_thread_count_and_the_launchers_own_streams(start, script):
    os.environ["OMP_NUM_THREADS"] = "5"
    script("print(os.environ['OMP_NUM_THREADS'], os.path.samefile('/dev/stdout', 'command-0.out'))")
    assert start("launch", "--cpu", "-m", "script").finish().stdout == "5 True\n"


def test_a_single_host_listens_on_loopback_only_and_each_attempt_has_a_clean_store(start, script):
    job = start("launch", "--num_processes", 2, "--max_restarts", 1, script("""
        import psutil, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        assert total.item() == 2 and attempt == 1
        sockets = psutil.Process().net_connections() + psutil.Process().parent().net_connections()
        listening = [socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN]
        Path(f"seen-{rank}").write_text(json.dumps(listening))
        dist.barrier()
        dist.destroy_process_group()
    """)).finish(seconds=120)  # fmt: skip
    assert job.code == 0, job.stderr
    inherited = [socket.laddr.ip for socket in psutil.Process().net_connections() if socket.status == "LISTEN"]
    assert len(seen(0)) >= 2  # the store, and gloo
    assert set(seen(0) + seen(1)) - set(inherited) <= {"127.0.0.1"}


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ("", "nothing to launch"),
        ("absent.py", "absent.py does not exist"),
        ("--num_proceses 2 -m x", "Did you mean --num_processes?"),
        ("--tpu -m x", "--tpu cannot be used"),
        ("--megatron_lm_tp_degree=2 -m x", "Megatron-LM is not supported"),
        ("--mixed_precision fp8 -m x", "'no', 'bf16' or 'fp16'"),
        ("--use_fsdp --zero_stage 2 -m x", "different engines"),
        ("--dynamo_backend inducter -m x", "Did you mean inductor?"),
        ("--num_machines 2 --num_processes 3 --machine_rank 0 --main_process_ip 127.0.0.1 -m x", "do not divide"),
        ("--num_machines 2 --num_processes 2 --machine_rank 0 -m x", "need --main_process_ip"),
        ("--config_file absent.yaml -m x", "Cannot read absent.yaml"),
    ],
)
def test_mistakes_are_refused(capsys, argv, words):
    assert main(["launch", *argv.split()]) == 2
    assert words in capsys.readouterr().err


def test_flags_override_the_config_file_and_the_default_file_is_used():
    path = Path(os.environ["HF_HOME"], "accelerate", "default_config.yaml")
    path.parent.mkdir(parents=True)
    path.write_text(
        "distributed_type: DEEPSPEED\nnum_processes: 8\nmixed_precision: no\n"
        "deepspeed_config: {zero_stage: 3, gradient_accumulation_steps: auto}\ndynamo_config: {backend: EAGER}\n"
    )
    launch = resolve_launch({"num_processes": "2", "use_fsdp": "true"}, None)
    assert launch.ranks_here == 2
    assert launch.variables == {
        "ACCELERATE_USE_FSDP": "true",
        "ACCELERATE_MIXED_PRECISION": "no",
        "ACCELERATE_DYNAMO_BACKEND": "EAGER",
    }
    assert str(path) in launch.notices[0]


def test_slurm_names_the_hosts():
    os.environ.update(SLURM_STEP_ID="0", SLURM_NODEID="1", SLURM_JOB_NODELIST="gpu[07-08]")
    cluster = resolve_launch({"num_machines": "2", "num_processes": "4"}, None).cluster
    assert (cluster.rank, cluster.address) == (1, "gpu07")


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the shared folder")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("trl-deepspeed_zero2", ("deepspeed", 2, "bf16")),
        ("trl-deepspeed_zero3", ("deepspeed", 3, "bf16")),
        ("trl-fsdp1", ("fsdp", None, "bf16")),
        ("trl-fsdp2", ("fsdp", None, "bf16")),
        ("trl-multi_gpu", ("torch", None, "bf16")),
        ("trl-single_gpu", ("torch", None, "bf16")),
        ("accelerate-deepspeed", "zero_stage1_config.json does not exist"),
        ("accelerate-multi_node", "needs 2 hosts"),
    ],
)
def test_a_public_accelerate_config_trains_or_says_why_not(name, expected, tiny_model, tmp_path):
    path = str(SHARED / "configs" / "accelerate" / f"huggingface-{name}.yaml")
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            resolve_launch({}, path)
        return
    launch = resolve_launch({}, path)
    os.environ.update(launch.variables)
    model, rows = tiny_model("llama", num_hidden_layers=1), write_rows(tmp_path / "rows.jsonl", token_rows(6))
    settings = {"model_name_or_path": model, "train_file": rows, "max_steps": 2, "mixed_precision": None}
    train(min(2, launch.ranks_here), **settings, output_dir=tmp_path / "run")
    layout = read_json(tmp_path / "run" / "run.json")["layout"]
    assert (layout["engine"], layout["zero_stage"], layout["mixed_precision"]) == expected


@pytest.mark.parametrize(("given", "starts"), [({}, 2), ({"GLIBC_TUNABLES": "glibc.malloc.perturb=0"}, 1)])
def test_a_lone_cpu_run_starts_again_without_malloc_caches(tmp_path, given, starts):
    (tmp_path / "sitecustomize.py").write_text("import os; print('tunables', os.getenv('GLIBC_TUNABLES'), flush=True)")
    environment = {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"} | given
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tmp_path), environment.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "truestep", "train", "--use_cpu", "--help"]
    output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    seen = [line for line in output.splitlines() if line.startswith("tunables")]
    assert len(seen) == starts and given.get("GLIBC_TUNABLES", "tcache_count=0") in seen[-1]
    assert output.count("usage:") == 1
