"""How a job of two real ranks ends when something goes wrong."""

import os
import signal
import time
from pathlib import Path

import pytest

TWO = ("launch", "--num_processes", 2)
STOPS_TOGETHER = """
    wait_for(lambda: asked or Path("stop").exists())
    if asked:
        Path("draft").with_suffix(f".{rank}").write_text(str(asked[0]))
        Path("draft").with_suffix(f".{rank}").rename("stop")
    time.sleep(0.3 + 1.2 * rank)
    Path(f"saved-{rank}").touch()
    raise Interrupted("Stopped at step 7.", int(Path("stop").read_text()))
"""


@pytest.mark.quick
def test_an_error_ends_the_job_within_seconds_with_its_rank_and_no_process_left(start, script):
    job = start(*TWO, script("""
        Path(f"pid-child-{rank}").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        if rank == 1:
            raise KeyError("the real cause")
        time.sleep(600)
    """))  # fmt: skip
    job.rank_pids()
    job.finish(seconds=10)
    assert job.code == 1
    assert job.stderr.startswith("Error on rank 1:\nTraceback")
    assert job.stderr.count("KeyError: 'the real cause'") == 1
    job.assert_nothing_is_left()


def test_the_cause_is_shown_although_a_peers_reset_came_first(start, script):
    job = start(*TWO, script("""
        if rank == 0:
            raise RuntimeError("Read error [127.0.0.1]:4242: Connection reset by peer")
        time.sleep(1.5)
        raise ValueError("the real cause")
    """)).finish()  # fmt: skip
    assert "rank 1" in job.stderr and "the real cause" in job.stderr
    assert "reset" not in job.stderr


@pytest.mark.parametrize(
    ("death", "code", "words"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", 1, "Error on rank 1: It was killed by SIGKILL"),
        ("print('its stack', file=sys.stderr); os._exit(3)", 3, "its stack\nError on rank 1: It exited with code 3"),
    ],
)
def test_a_rank_that_dies_is_named(start, script, death, code, words):
    job = start(*TWO, script(f"if rank == 1: {death}\ntime.sleep(600)")).finish()
    assert job.code == code
    assert words in job.stderr
    job.assert_nothing_is_left()


def test_a_usage_error_is_shown_once_and_never_restarted(start, script):
    job = start(*TWO, "--max_restarts", 3, script("raise UsageError('No such column.')")).finish()
    assert (job.code, job.stderr) == (2, "Error: No such column.\n")
    assert not Path("pid-1-0").exists()


def test_an_error_that_the_script_handles_is_no_failure(start, script):
    job = start(*TWO, script("""
        try:
            with reporting_failures():
                raise UsageError("handled")
        except UsageError:
            time.sleep(0.3)
    """)).finish()  # fmt: skip
    assert (job.code, job.stderr) == (0, "")


@pytest.mark.parametrize(("allowed", "code"), [(1, 1), (2, 0)])
def test_max_restarts(start, script, allowed, code):
    job = start(*TWO, "--max_restarts", allowed, script("""
        assert is_restart() == (attempt > 0)
        if attempt < 2:
            raise OSError(f"attempt {attempt}")
    """)).finish()  # fmt: skip
    assert job.code == code
    assert job.stderr.count("Restarting the ranks") == allowed
    assert "OSError: attempt 1" in job.stderr


def test_a_requested_restart_is_not_counted(start, script):
    job = start(*TWO, script("""
        if attempt < 2:
            raise RestartNeeded("Out of memory.") if rank else RuntimeError("Connection closed by peer")
    """)).finish()  # fmt: skip
    assert (job.code, job.stderr) == (0, "Out of memory.\nRestarting the ranks.\n" * 2)


@pytest.mark.parametrize(
    ("number", "target"),
    [(signal.SIGTERM, "launcher"), (signal.SIGINT, "launcher"), (signal.SIGUSR1, "launcher"), (signal.SIGTERM, "rank")],
)
def test_a_signal_lets_every_rank_stop_by_itself(start, script, number, target):
    job = start(*TWO, "--max_restarts", 1, script(STOPS_TOGETHER))
    pids = job.rank_pids()
    os.kill(job.pid if target == "launcher" else pids[1], number)
    job.finish()
    assert (job.code, job.stderr) == (128 + number, "Stopped at step 7.\n")
    assert Path("saved-0").exists() and Path("saved-1").exists()


def test_a_second_ctrl_c_kills(start, script):
    job = start(*TWO, script("wait_for(lambda: asked); Path('asked').touch(); time.sleep(600)"))
    job.rank_pids()
    os.kill(job.pid, signal.SIGINT)
    for _ in range(1000):
        if Path("asked").exists():
            break
        time.sleep(0.02)
    os.kill(job.pid, signal.SIGINT)
    job.finish(seconds=10)
    assert job.code == 130
    assert job.stderr.startswith("Killed the ranks.")
    job.assert_nothing_is_left()


def test_no_rank_outlives_a_killed_launcher(start, script):
    job = start(*TWO, script("time.sleep(600)"))
    job.rank_pids()
    os.kill(job.pid, signal.SIGKILL)
    job.finish().assert_nothing_is_left()
