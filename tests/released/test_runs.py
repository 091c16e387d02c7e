"""Runs that a release wrote still resume to that release's own result, export and report."""

import contextlib
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.released import programs
from tests.support.jobs import read_json, read_lines
from tests.support.ranks import run_ranks
from truestep.cli.main import main

RUNS = {path.parent.name: path.parents[1] for path in sorted(Path(__file__).parent.glob("*/*/stopped"))}  # and their releases
MEASURED = ("seconds", "bytes", "runtime", "per_second")
BASES = {"chat-lora": "llama", "dropout": "llama", "qlora": "wide-llama"}  # of the adapters
CLASSIFIERS = dict.fromkeys(["classifier", "early-stopping", "trainer-script"], "ForSequenceClassification")
HEADS = CLASSIFIERS | {"tagging": "ForTokenClassification", "embeddings": ""}  # others are language models
jobs = pytest.mark.parametrize("name", programs.RANKS)


@pytest.fixture
def release(name, tmp_path):
    return shutil.copytree(RUNS[name], tmp_path / "release")


def run_in(folder, name, output_dir):
    with contextlib.chdir(folder):
        return programs.run(name, output_dir)


def weights(folder):
    (file,) = folder.glob("*model.safetensors")
    return load_file(file)


def files(folder, without):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name not in without}


@pytest.mark.quick(cases=1)
@jobs
def test_a_stopped_run_resumes_to_the_recorded_end(release, name):
    stopped, finished = release / name / "stopped", release / name / "finished"
    before = read_lines(stopped)
    assert set(run_ranks(programs.RANKS[name], run_in, release, name, f"{name}/stopped")) == {0}
    assert read_lines(stopped)[: len(before)] == before  # with their times, so they were not run again
    for found, recorded in zip(read_lines(stopped), read_lines(finished), strict=True):
        expected = {key: value for key, value in recorded.items() if not key.endswith(MEASURED)}
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(weights(stopped), weights(finished), rtol=0, atol=1e-5)
    assert read_json(stopped / "run.json")["final_step"] == read_json(finished / "run.json")["final_step"]


@jobs
def test_a_finished_run_is_known_for_one_and_left_alone(release, name):
    # A script's Trainer records each call, and saves when it is told to.
    rewritten = ("run.json", "events.jsonl", "compile.json", "training_args.bin") if name == "trainer-script" else ()
    before = files(release / name / "finished", rewritten)
    assert set(run_ranks(programs.RANKS[name], run_in, release, name, f"{name}/finished")) == {0}
    assert files(release / name / "finished", rewritten) == before


@jobs
def test_a_checkpoint_exports_the_recorded_model(release, name):
    run, exported = release / name / "finished", release / "exported"
    step = read_json(run / "run.json")["final_step"]
    assert main(["export", str(run / f"checkpoint-{step}"), "--output_dir", str(exported)]) == 0
    torch.testing.assert_close(weights(exported), weights(run), rtol=0, atol=0)
    if name in BASES:
        model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(release / BASES[name]), exported)
        torch.testing.assert_close(peft.get_peft_model_state_dict(model), weights(run), rtol=0, atol=0)
    elif name != "deepspeed-trial":
        auto = getattr(transformers, f"AutoModel{HEADS.get(name, 'ForCausalLM')}")
        assert not auto.from_pretrained(exported, output_loading_info=True)[1]["missing_keys"]


@jobs
def test_the_report_shows_both_runs(release, name, capsys):
    runs, page = [release / name / state for state in ("stopped", "finished")], release / "report.html"
    assert main(["report", *map(str, runs), "--output_file", str(page), "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["runs"]) == 2
    last_loss = [line["loss"] for line in read_lines(runs[1]) if "loss" in line][-1]
    assert f"{last_loss:.4g}" in page.read_text()
