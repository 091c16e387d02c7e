"""The check for a GPU machine, rehearsed."""

import json
import subprocess
import sys
from pathlib import Path

from scripts import gpu_check

SCRIPT = Path(gpu_check.__file__)


def check(folder, *flags):
    return subprocess.run([sys.executable, SCRIPT, "--out", folder, *flags], capture_output=True, text=True, cwd="/")


def test_the_rehearsal_goes_through_every_stage(tmp_path):
    done = check(tmp_path, "--device", "cpu", "--small")
    assert done.returncode == 0, done.stdout + done.stderr
    stages = gpu_check.Results(tmp_path).stages()
    assert {name: lines[-1]["status"] for name, lines in stages.items()} == {
        "machine": "rehearsal",
        **dict.fromkeys(gpu_check.STAGES, "passed"),
    }
    assert not [line for lines in stages.values() for line in lines if "error" in line.get("figures", {})]
    files = [line["test"].partition("::")[0] for lines in stages.values() for line in lines if "test" in line]
    marked = [path for path in SCRIPT.parents[1].glob("tests/*/test_*.py") if "mark.gpu" in path.read_text()]
    assert sorted(files) == sorted(str(path.relative_to(SCRIPT.parents[1])) for path in marked)
    # The same job for all: without dropout and LoRA's random start, they reach the same loss.
    for job, contenders in (("llama", 6), ("agent", 4)):
        losses = [line["figures"]["loss"] for line in stages[job] if "loss" in line.get("figures", {})]
        assert len(losses) == contenders and max(losses) - min(losses) < 0.01
    assert (tmp_path / "summary.md").read_text().count("planned_over_measured") == 4
    assert "first_save_pause_seconds" in (tmp_path / "summary.md").read_text()


def test_a_failed_stage_is_written_down_and_the_next_one_runs(tmp_path, monkeypatch, capsys):
    def run_tests(stage, options, results, seconds):
        results.add(stage, test="a", outcome="skipped", reason="no libaio")
        if stage == "kernels":
            raise subprocess.TimeoutExpired("pytest", 1)
        return True

    monkeypatch.setattr(gpu_check, "run_tests", run_tests)
    monkeypatch.setattr(gpu_check.signal, "signal", lambda *_: None)
    monkeypatch.setattr(gpu_check, "set_up", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["", "--out", str(tmp_path), "--device", "cpu", "--stages", "kernels", "rest"])
    assert gpu_check.main() == 1
    assert "Failed: kernels." in capsys.readouterr().out
    summary = (tmp_path / "summary.md").read_text()
    assert "## kernels: out of time" in summary and "## rest: passed" in summary
    assert "- skipped: `a`: no libaio" in summary
    assert all(json.loads(line)["stage"] for line in (tmp_path / "results.jsonl").read_text().splitlines())
