"""A rank's fault in a real run, under the real launcher."""

import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.checkpoint.soak import soak
from tests.support import toy
from tests.support.jobs import read_steps
from tests.support.reference import assert_same_weights


def launch(tmp_path, fault, *flags):
    command = [
        "launch",
        "--num_processes",
        "2",
        *flags,
        "-m",
        "tests.checkpoint.faulty_script",
        str(tmp_path / "run"),
        fault,
    ]
    root = Path(__file__).parents[2]
    result = subprocess.run(
        [sys.executable, "-m", "truestep", *command], capture_output=True, text=True, timeout=180, cwd=root
    )
    assert not [file for file in tmp_path.glob("*.pid") if psutil.pid_exists(int(file.stem))]
    return result


@pytest.mark.parametrize(
    ("fault", "shown"),
    [
        *((place, f"ValueError: trouble in {place}") for place in ("evaluation", "saving")),
        ("exit", "It exited with code 7"),
        ("sleep", "time.sleep(600)"),
    ],
)
def test_a_fault_ends_the_job_and_is_shown_with_its_rank(tmp_path, fault, shown):
    result = launch(tmp_path, fault)
    assert result.returncode == (7 if fault == "exit" else 1)
    after_rank_1 = re.split(r"[Rr]ank 0", re.split(r"[Rr]ank 1\b", result.stderr, maxsplit=1)[1])[0]
    assert shown in after_rank_1, result.stderr
    assert "Connection" not in result.stderr


@pytest.mark.parametrize(
    ("fault", "flags", "shown"),
    [("training", ["--max_restarts", "1"], "trouble in training"), ("memory", [], "at most 2 examples")],
)
def test_a_restart_goes_on_from_the_last_checkpoint(tmp_path, fault, flags, shown):
    result = launch(tmp_path, fault, *flags)
    assert result.returncode == 0, result.stderr
    assert shown in result.stderr
    assert "Resuming from" in result.stdout
    assert [line["step"] for line in read_steps(tmp_path / "run")] == [1, 2, 3, 4, 5, 6]
    assert_same_weights(toy.final_weights(tmp_path / "run"), toy.reference(6)[0])


def test_a_short_soak(tmp_path):
    _, resumed_from = soak(tmp_path, kills=4)  # it compares the end with an unbroken run's
    assert len(resumed_from) > 1 and max(resumed_from) >= 2  # the kills came at several steps, some after a save
