"""truestep replaces only what it wrote, never an input, and a finished model only when asked."""

import contextlib
import os
import pty
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support import toy
from tests.support.jobs import read_json, train, try_train
from tests.support.models import text_rows, token_rows, write_rows
from tests.support.ranks import run_ranks, try_ranks
from tests.support.toy import fit
from truestep import Batch
from truestep.cli.main import main
from truestep.errors import UsageError


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my own {name}")
    return {name: f"my own {name}".encode() for name in names}


@pytest.fixture
def job(tmp_path, tiny_model):
    (run := tmp_path / "run").mkdir()
    rows = write_rows(tmp_path / "rows.jsonl", token_rows(8))
    return {"model_name_or_path": tiny_model("llama"), "train_file": rows, "max_steps": 1, "output_dir": run}


@pytest.mark.quick(cases=1)
@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_finished_model_without_checkpoints_is_replaced_only_when_asked(tmp_path, elsewhere):
    run = tmp_path / "run"
    run_ranks(1, fit, run, steps=2)
    shutil.move(run / "checkpoint-2", tmp_path)
    before, options = contents(run), {"latest_checkpoint": tmp_path / "checkpoint-2"} if elsewhere else {}
    with pytest.raises(UsageError, match="holds a finished run"):
        run_ranks(1, fit, run, steps=3, **options)
    assert contents(run) == before
    run_ranks(1, fit, run, steps=3, overwrite=True, **options)
    assert contents(run)["model.safetensors"] != before["model.safetensors"]


def test_a_finished_model_is_not_replaced_by_an_earlier_checkpoints(tmp_path):
    run_ranks(1, fit, tmp_path, steps=4, checkpoint_period=Batch(2))
    shutil.rmtree(tmp_path / "checkpoint-4")
    with pytest.raises(UsageError, match="not its last checkpoint"):
        run_ranks(1, fit, tmp_path, steps=2)


def test_files_that_are_not_in_the_way_outlive_a_run_and_its_overwriting(job):
    run = job["output_dir"]
    names = ["tensorboard/events.out.tfevents.1.mine", ".notes.partial", "profile-rank0.json", "eval_results.json"]
    own = put(run, *names, "logs/mine.log", "README.md", "model_backup.safetensors")
    job["train_file"] = job["train_file"].rename(run / "samples.jsonl")
    own["samples.jsonl"] = job["train_file"].read_bytes()
    for overwrite in (False, True):
        train(**job, report_to="tensorboard", overwrite_output_dir=overwrite)
        assert own.items() <= contents(run).items()
        assert len(list(run.glob("tensorboard/*"))) == 2  # the first run's own is gone


@pytest.mark.parametrize("name", ["tokenizer.json", "special_tokens_map.json", "logs/rank-0.log", "run.json"])
def test_a_file_in_the_way_is_refused_and_with_the_flag_renamed(job, name):
    run = job["output_dir"]
    own = put(run, name)
    code, output = try_train(**job)
    assert (code, contents(run)) == (2, own) and f"holds {name}, which truestep did not write" in output
    assert "is now set-aside-" in train(**job, overwrite_output_dir=True)
    assert (run / name).with_name(f"set-aside-{os.path.basename(name)}").read_bytes() == own[name]  # noqa: PTH119


@pytest.mark.parametrize(("flag", "name"), [("train_file", "metrics.jsonl"), ("config", "config.json")])
def test_an_input_is_never_replaced(job, flag, name):
    path = job["output_dir"] / name
    path.write_bytes(job["train_file"].read_bytes() if flag == "train_file" else b'{"seed": 1}')
    before = contents(job["output_dir"])
    code, output = try_train(**job | {flag: path}, overwrite_output_dir=True)
    assert (code, contents(job["output_dir"])) == (2, before) and "is an input of this run" in output


def test_evaluating_replaces_only_an_evaluation(tmp_path, job):
    run, other = job["output_dir"], tmp_path / "scores"
    train(**job, validation_file=job["train_file"])
    held_out = write_rows(tmp_path / "other.jsonl", token_rows(4, seed=1))
    evaluation = {"model_name_or_path": run, "validation_file": held_out, "do_train": False}
    own = put(other, "eval_results.json")
    assert try_train(**evaluation, output_dir=other)[0] == 2 and contents(other) == own
    (other / "eval_results.json").unlink()
    for _ in range(2):
        train(**evaluation, output_dir=other)
    train(**evaluation, output_dir=run)
    names = ("eval_results.json", "set-aside-eval_results.json")
    assert [read_json(run / name)["eval_samples"] for name in names] == [4, 8]


def test_what_a_user_puts_among_or_in_checkpoints_outlives_them(tmp_path):
    options = {"checkpoint_period": Batch(1), "save_total_limit": 1}
    run_ranks(1, fit, tmp_path, steps=2, **options)
    put(tmp_path, "checkpoint-1/mine.txt", "checkpoint-2/export/model.bin")
    run_ranks(1, fit, tmp_path, steps=4, **options)
    assert (tmp_path / "checkpoint-1/mine.txt").exists() and not (tmp_path / "checkpoint-2").exists()
    assert list(contents(tmp_path / "set-aside-checkpoint-2")) == ["export/model.bin"]


def test_a_finished_run_writes_a_deleted_model_again(tmp_path):
    run_ranks(1, fit, tmp_path, steps=2)
    before = contents(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert "Wrote its missing model.safetensors" in try_ranks(2, fit, tmp_path, steps=2)[0].output
    assert contents(tmp_path) == before


def run_in(folder, arguments):
    with contextlib.chdir(folder):
        return main(arguments)


def test_a_tilde_is_expanded_before_any_guard_and_a_url_is_refused(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    before = contents(shutil.copytree(tiny_model("bert", labels=3), home / "bert"))
    write_rows(home / "rows.jsonl", text_rows(6))
    (work := tmp_path / "work").mkdir()
    (home / "job.yaml").write_text("output_dir: ~/bert\nmax_steps: 1\ntext_columns: first\ncompile: off\n")
    job = ["train", "--config=~/job.yaml", "--model_name_or_path=~/bert", "--train_file=~/rows.jsonl"]
    commands = [
        ([*job, "--overwrite_output_dir"], 2),
        ([*job, "--output_dir=s3://bucket/run"], 2),
        ([*job, "--output_dir=~/run"], 0),
        (["export", "~/run", "--output_dir=gs://bucket/model"], 2),
        (["export", "~/run", "--output_dir=~/model"], 0),
    ]
    assert [run_ranks(1, run_in, work, command)[0] for command, _ in commands] == [code for _, code in commands]
    assert contents(home / "bert") == before and not list(work.iterdir()) and (home / "model/config.json").exists()


def test_a_write_protected_run_gives_a_writable_model(tmp_path, job):
    train(**job)
    for path in (run := job["output_dir"]).rglob("*"):
        path.chmod(path.stat().st_mode & 0o555)
    assert run_ranks(1, main, ["export", str(run), "--output_dir", str(tmp_path / "model")]) == [0]
    assert all(path.stat().st_mode & 0o200 for path in [tmp_path / "model", *(tmp_path / "model").iterdir()])


def fit_under_nohup(folder):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    return fit(folder, steps=3, callbacks=[toy.SignalAt(1, signal.SIGHUP)])


def test_nohup_is_heeded(tmp_path):
    run_ranks(1, fit_under_nohup, tmp_path)
    assert read_json(tmp_path / "run.json")["final_step"] == 3


def test_closing_the_terminal_saves(job):
    settings = job | {"max_steps": 10**6, "compile": "off", "report_to": "none", "logging_steps": 1}
    command = [sys.executable, "-m", "truestep", "train", *(f"--{name}={value}" for name, value in settings.items())]
    terminal, its_end = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}

    def on_the_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
        os.login_tty(its_end)

    process = subprocess.Popen(command, preexec_fn=on_the_terminal, env=environment)
    os.close(its_end)
    try:
        while b"loss" not in os.read(terminal, 1 << 16):
            pass
        os.close(terminal)
        assert process.wait(120) == 128 + signal.SIGHUP
    finally:
        process.kill()
    assert read_json(job["output_dir"] / "run.json")["status"] == "stopped"
    assert list(job["output_dir"].glob("checkpoint-*/manifest.json"))
