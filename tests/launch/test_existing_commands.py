"""Commands that people already have, run as they are written, in fresh interpreters."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.jobs import read_json, read_steps
from tests.support.models import text_rows, write_rows

SHARED = Path(os.environ.get("TRUESTEP_SHARED", Path(__file__).parents[3] / "shared")).absolute()
JOB = (
    "--model_name_or_path bert-base-cased --task_name mrpc --do_train --do_eval --max_seq_length 128 "
    "--per_device_train_batch_size 16 --learning_rate 5e-5 --num_train_epochs 3 --output_dir out --overwrite_output_dir"
)
TRAINER_SCRIPT = """
import json, pathlib
import deepspeed, torch
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # saves this test a minute of C++ compiling
(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
rows = [{"input_ids": [4, 5, 6], "labels": [4, 5, 6]}] * 16
trainer = Trainer(AutoModelForCausalLM.from_pretrained("model"), arguments, train_dataset=rows)
trainer.train()
if trainer.is_world_process_zero():
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    seen = [trainer.model_wrapped.zero_optimization_stage(), arguments.world_size, graphs > 0]
    pathlib.Path("seen").write_text(json.dumps(seen))
"""


@pytest.fixture
def glue(tiny_model):
    """Local folders under the Hub's names, so that the real loading code finds a tiny model and 40 rows."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    Path("bert-base-cased").symlink_to(tiny_model("bert", labels=2))
    folder = Path("nyu-mll/glue")
    folder.mkdir(parents=True)
    rows = [
        {"sentence1": row["first"], "sentence2": row["second"], "label": row["label"]} for row in text_rows(49, 0, 2)
    ]
    write_rows(folder / "train.jsonl", rows[:40])
    write_rows(folder / "validation.jsonl", rows[40:])
    splits = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "validation")]
    (folder / "README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': 'mrpc', 'data_files': splits}])}\n---\n"
    )


def run(command):
    """As from a shell whose venv is not activated."""
    program, *arguments = command.split()
    executable = Path(sysconfig.get_path("scripts"), program)
    result = subprocess.run([executable, *arguments], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def assert_glue_was_trained():
    assert [step["examples"] for step in read_steps(Path("out"))] == [32, 8] * 3
    assert read_json(Path("out/eval_results.json"))["eval_samples"] == 9
    return read_json(Path("out/run.json"))


def test_accelerates_command(glue):
    run(
        "truestep launch --num_processes=2 --mixed_precision=bf16 --use_deepspeed --gradient_accumulation_steps=1 "
        "--gradient_clipping=1 --zero3_init_flag=True --zero3_save_16bit_model=False --zero_stage=3 "
        f"--offload_optimizer_device=none --offload_param_device=none -m truestep train {JOB} --bf16"
    )
    layout = assert_glue_was_trained()["layout"]
    assert (layout["zero_stage"], layout["mixed_precision"], layout["num_processes"]) == (3, "bf16", 2)


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the shared folder")
def test_torchruns_command(glue):
    os.environ["PET_MASTER_PORT"] = str(free_port())
    Path("ds_config_zero2.json").symlink_to(SHARED / "configs/deepspeed/huggingface-transformers-ds_config_zero2.json")
    run(f"torchrun --nnodes 1 --nproc-per-node 2 -m truestep train {JOB} --deepspeed ds_config_zero2.json")
    resolved = assert_glue_was_trained()
    assert (resolved["layout"]["zero_stage"], resolved["layout"]["offload_optimizer_device"]) == (2, "cpu")
    assert resolved["recipe"]["lr_scheduler_type"] == "WarmupLR"


def test_train_starts_its_own_ranks_compiles_under_deepspeed_and_prints_only_json(glue):
    os.environ["ACCELERATE_DYNAMO_BACKEND"] = "AOT_EAGER"  # as `truestep launch --dynamo_backend aot_eager` leaves it
    result = run(f"truestep train {JOB} --num_processes 2 --zero_stage 2 --json")
    assert isinstance(json.loads(result.stdout), dict)
    assert_glue_was_trained()
    compiled = read_json(Path("out/compile.json"))
    assert (compiled["backend"], compiled["used"]) == ("aot_eager", True) and compiled["graphs"] > 0


def test_a_trainer_script_gets_its_zero_stage_and_its_compilation(tiny_model):
    Path("model").symlink_to(tiny_model("llama"))
    Path("script.py").write_text(TRAINER_SCRIPT)
    run(
        "truestep launch --num_processes 2 --use_deepspeed --zero_stage 1 --dynamo_backend eager script.py "
        "--output_dir out --max_steps 1 --save_strategy no --ddp_backend gloo"
    )
    assert read_json(Path("seen")) == [1, 2, True]


def test_sruns_variables_join_the_ranks():
    code = (
        "from truestep.launch.environment import read_placement; read_placement()\n"
        "import torch.distributed as dist; dist.init_process_group('gloo')\n"
        "print(dist.get_rank(), dist.get_world_size()); dist.barrier(); dist.destroy_process_group()"
    )
    step = {"SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_NNODES": "1", "MASTER_PORT": str(free_port())}
    tasks = [
        subprocess.Popen(
            [sys.executable, "-c", code],
            env=os.environ | step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    assert [task.communicate(timeout=120)[0] for task in tasks] == ["0 2\n", "1 2\n"]
