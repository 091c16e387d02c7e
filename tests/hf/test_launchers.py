"""examples/trainer_script.py under each launcher, and its upload."""

import os
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

import datasets
import pytest
from safetensors.torch import load_file

from tests.hf.scripts import assert_same
from tests.launch.test_existing_commands import free_port
from tests.support.hub import start_hub
from tests.support.jobs import read_json
from tests.support.models import text_rows, write_rows
from tests.support.ranks import run_ranks

SCRIPT = Path(__file__).parents[2] / "examples/trainer_script.py"
BIN = Path(sysconfig.get_path("scripts"))
ARGUMENTS = "--model_name_or_path model --train_file rows.jsonl --optim sgd --learning_rate 0.1 --max_steps 2"
LAUNCHERS = {
    "torchrun": ("--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}", "--deepspeed zero2.json", 2),
    "accelerate": ("launch --multi_gpu --num_processes 2 --main_process_port {port} --mixed_precision no", "", None),
    "truestep": ("launch --num_processes 2 --use_deepspeed --zero_stage 3", "", 3),
}


def run(folder, start, more, environment=os.environ):
    environment = environment | {"HF_HOME": str(folder / "home"), "GLOO_SOCKET_IFNAME": "lo"}
    command = [*start, *ARGUMENTS.split(), *more.split()]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_as_it_was(folder):
    os.chdir(folder)
    datasets.config.HF_DATASETS_CACHE = folder / "home/datasets"
    sys.argv = ["before.py", *ARGUMENTS.split(), "--output_dir", "before", "--per_device_train_batch_size", "8"]
    runpy.run_path("before.py", run_name="__main__")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_model):
    """With the result of the script as it was, on one process."""
    folder = tmp_path_factory.mktemp("launched")
    (folder / "model").symlink_to(tiny_model("bert", labels=3))
    write_rows(folder / "rows.jsonl", [{"text": row["first"], "label": f"c{row['label']}"} for row in text_rows(30)])
    (folder / "zero2.json").write_text('{"zero_optimization": {"stage": 2}, "train_batch_size": "auto"}')
    (folder / "before.py").write_text(SCRIPT.read_text().replace("from truestep.hf import", "from transformers import"))
    run_ranks(1, run_as_it_was, folder)
    return folder


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_script_ends_as_before_under_each_launcher(folder, launcher):
    options, more, stage = LAUNCHERS[launcher]
    start = [BIN / launcher, *options.format(port=free_port()).split(), SCRIPT]
    printed = run(
        folder, start, f"{more} --output_dir {launcher} --per_device_train_batch_size 2 --gradient_accumulation_steps 2"
    )
    assert printed.count("***** eval metrics *****") == 1
    layout = read_json(folder / launcher / "run.json")["layout"]
    assert (layout["num_processes"], layout["zero_stage"]) == (2, stage)
    assert_same(*(load_file(folder / name / "model.safetensors") for name in (launcher, "before")))
    ours, theirs = (read_json(folder / name / "all_results.json") for name in (launcher, "before"))
    assert ours.keys() == theirs.keys()
    assert_same(*([each[name] for name in ("train_loss", "eval_loss", "eval_accuracy")] for each in (ours, theirs)))


def test_the_script_uploads_its_model_and_card(folder):
    server, environment = start_hub(folder)
    with server:
        more = "--output_dir run --push_to_hub --hub_token writer --save_steps 1"
        run(folder, [sys.executable, SCRIPT], more, environment)
        server.shutdown()
    assert server.files["model.safetensors"] == (folder / "run/model.safetensors").read_bytes()
    assert b"Accuracy" in server.files["README.md"] and server.private
    assert server.files.keys().isdisjoint(["run.json", "metrics.jsonl", "events.jsonl", "compile.json"])
    assert not [name for name in server.files if "checkpoint" in name]
