"""Runs the `truestep` command in a forked process, which saves each test the import of torch."""

import multiprocessing
import os
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

import truestep.launch.agent  # noqa: F401 (imported once, before the forks)
from truestep.cli.main import main

# What each test's script starts with. It imports no torch, so a rank starts in a tenth of a second.
PRELUDE = """
import json, os, signal, subprocess, sys, time
from pathlib import Path
from truestep.errors import *
from truestep.launch.environment import is_restart
from truestep.launch.failures import reporting_failures

rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
asked = []
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda number, frame: asked.append(number))

def wait_for(condition):
    while not condition():
        time.sleep(0.01)

Path(f"pid-{attempt}-{rank}.tmp").write_text(str(os.getpid()))
Path(f"pid-{attempt}-{rank}.tmp").rename(f"pid-{attempt}-{rank}")
wait_for(lambda: all(Path(f"pid-{attempt}-{peer}").exists() for peer in range(int(os.environ["WORLD_SIZE"]))))
with reporting_failures():
"""


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Command:
    def __init__(self, argv, folder, name):
        self.folder = folder
        self._out, self._err = folder / f"{name}.out", folder / f"{name}.err"
        self._process = multiprocessing.get_context("fork").Process(target=self._run, args=([*map(str, argv)],))
        self._process.start()
        self.pid = self._process.pid

    def _run(self, argv):
        for descriptor, path in ((1, self._out), (2, self._err)):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
        sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", 1, closefd=False) for descriptor in (1, 2))
        sys.exit(main(argv))

    def finish(self, seconds=60):
        wait_for(lambda: not self._process.is_alive(), seconds)
        self.code, self.stdout, self.stderr = self._process.exitcode, self._out.read_text(), self._err.read_text()
        return self

    def rank_pids(self, count=2):
        paths = [self.folder / f"pid-0-{rank}" for rank in range(count)]
        wait_for(lambda: all(path.exists() for path in paths))
        return [int(path.read_text()) for path in paths]

    def assert_nothing_is_left(self):
        pids = [int(path.read_text()) for path in self.folder.glob("pid-*")]
        assert pids
        wait_for(lambda: not any(map(is_running, pids)), seconds=5)


@pytest.fixture(autouse=True)
def plain_environment(tmp_path, monkeypatch):
    """No launcher's variables, no default Accelerate config, and whatever a test exports is undone."""
    before = dict(os.environ)
    for name in before:
        if name.startswith(("SLURM_", "ACCELERATE_", "MASTER_", "LOCAL_", "TORCHELASTIC_", "GLOO_", "NCCL_")):
            del os.environ[name]
    for name in ("RANK", "WORLD_SIZE"):
        os.environ.pop(name, None)
    os.environ["HF_HOME"] = str(tmp_path / "hf")
    monkeypatch.chdir(tmp_path)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def start(tmp_path):
    commands = []

    def start(*argv):
        commands.append(Command(argv, tmp_path, f"command-{len(commands)}"))
        return commands[-1]

    yield start
    for command in commands:
        command._process.kill()


@pytest.fixture
def script(tmp_path):
    def write(body):
        path = Path(tmp_path / "script.py")
        path.write_text(PRELUDE + textwrap.indent(textwrap.dedent(body), "    "))
        return path

    return write
