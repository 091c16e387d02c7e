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

RELEASES = [path.parent for path in Path(__file__).parent.glob("*/api.json")]
MEASURED = ("seconds", "bytes")
jobs = pytest.mark.parametrize("name", programs.RANKS)


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "release")


def run_in(folder, name, output_dir):
    with contextlib.chdir(folder):
        return programs.run(name, output_dir)


def weights(folder):
    (file,) = folder.glob("*model.safetensors")
    return load_file(file)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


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
    before = files(release / name / "finished")
    assert set(run_ranks(programs.RANKS[name], run_in, release, name, f"{name}/finished")) == {0}
    assert files(release / name / "finished") == before


@jobs
def test_a_checkpoint_exports_the_recorded_model(release, name):
    run, exported = release / name / "finished", release / "exported"
    step = read_json(run / "run.json")["final_step"]
    assert main(["export", str(run / f"checkpoint-{step}"), "--output_dir", str(exported)]) == 0
    torch.testing.assert_close(weights(exported), weights(run), rtol=0, atol=0)
    if name == "chat-lora":
        model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(release / "llama"), exported)
        torch.testing.assert_close(peft.get_peft_model_state_dict(model), weights(run), rtol=0, atol=0)
    elif name != "deepspeed-trial":
        auto = transformers.AutoModelForCausalLM if name == "causal-lm" else transformers.AutoModelForSequenceClassification
        assert not auto.from_pretrained(exported, output_loading_info=True)[1]["missing_keys"]


@jobs
def test_the_report_shows_both_runs(release, name, capsys):
    runs, page = [release / name / state for state in ("stopped", "finished")], release / "report.html"
    assert main(["report", *map(str, runs), "--output_file", str(page), "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["runs"]) == 2
    last_loss = [line["loss"] for line in read_lines(runs[1]) if "loss" in line][-1]
    assert f"{last_loss:.4g}" in page.read_text()
