"""The check for a GPU machine, rehearsed."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu
from scripts import gpu_check

SCRIPT = Path(gpu_check.__file__)


def check(folder, *flags):
    command = [sys.executable, SCRIPT, "--out", folder, "--device", "cpu", *flags]
    return subprocess.run(command, capture_output=True, text=True, cwd="/")


@pytest.mark.slow
def test_the_rehearsal_goes_through_every_stage(tmp_path):
    results = gpu_check.Results(tmp_path)
    results.add("llama", name="trainer:no_cudnn", figures=(earlier := {"tokens_per_second": 1.0, "peak_gb": 1.0}))
    done = check(tmp_path, "--small", "--seconds", "inf")
    assert done.returncode == 0, done.stdout + done.stderr
    assert {results.status(stage) for stage in gpu_check.STAGES} == {"passed"}
    assert not [line for line in results.lines() if "error" in line.get("figures", {})]
    # Nothing that has a result runs again.
    assert results.figures("llama")["trainer:no_cudnn"] == earlier
    files = [line["test"].partition("::")[0] for line in results.lines() if "test" in line]
    marked = [path for path in SCRIPT.parents[1].glob("tests/*/test_*.py") if "mark.gpu" in path.read_text()]
    assert sorted(files) == sorted(str(path.relative_to(SCRIPT.parents[1])) for path in marked)
    # The same job for all: without dropout and LoRA's random start, they reach the same loss.
    for job, contenders in (("llama", 9), ("8b", 4), ("agent", 4)):
        losses = [figures["loss"] for figures in results.figures(job).values() if "loss" in figures]
        assert len(losses) == contenders and max(losses) - min(losses) < 0.01
    summary = (tmp_path / "summary.md").read_text()
    assert summary.count("planned_over_measured") == 6 and summary.count("verdict, lean") == 2
    assert "first_save_pause_seconds" in summary


def test_a_further_call_goes_on_where_the_last_one_stopped(tmp_path, monkeypatch, capsys):
    outcomes, stages = iter(["failed", "unfinished", "passed", "passed"]), []

    def run_tests(stage, options, results, seconds):
        stages.append(stage)
        assert seconds < 540
        if (status := next(outcomes)) == "failed":
            results.add(stage, test="a", outcome="failed", reason="too far apart")
        return status

    def call(*flags):
        monkeypatch.setattr(sys, "argv", ["", "--out", str(tmp_path), "--device", "cpu", *flags])
        return gpu_check.main(), capsys.readouterr().out

    monkeypatch.setattr(gpu_check, "run_tests", run_tests)
    monkeypatch.setattr(gpu_check.signal, "signal", lambda *_: None)
    monkeypatch.setattr(gpu_check, "set_up", lambda *_: None)
    monkeypatch.setattr(gpu, "describe_machine", lambda: {"gpus": []})
    both = ("--stages", "sample", "tests")
    code, output = call(*both)
    assert code == 1 and "Failed: sample." in output and "To go on with tests" in output
    assert "- failed: `a`: too far apart" in (tmp_path / "summary.md").read_text()
    assert call(*both)[0] == 1
    assert call(*both, "--retry")[0] == 0
    assert stages == ["sample", "tests", "tests", "sample"]
    with pytest.raises(SystemExit, match="of another machine, or of a rehearsal"):
        call("--small")
