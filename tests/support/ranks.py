"""Runs a function on real ranks. They are forked from a server that has done the slow imports, so a start is cheap."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import tempfile
import threading
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

ON_CUDA = os.environ.get("TRUESTEP_TEST_DEVICE") == "cuda"
multiprocessing.set_forkserver_preload(["tests.support.preload"])


@functools.cache
def _processes():
    """CUDA does not survive a fork. If one of the server's imports has started it, each rank starts afresh."""
    forks = multiprocessing.get_context("forkserver")
    if not ON_CUDA:
        return forks
    (probe := forks.Process(target=_use_cuda)).start()
    probe.join()
    return multiprocessing.get_context("spawn") if probe.exitcode else forks


def _use_cuda():
    import torch

    torch.ones(1, device="cuda").item()


@dataclass
class Outcome:
    exit_code: int
    value: Any = None
    error: BaseException | None = None
    output: str = ""


def run_ranks(size, function, *args, timeout=600, **kwargs):
    """Every rank's result of `function(*args, **kwargs)`, which must be importable. A rank's error is raised here."""
    outcomes = try_ranks(size, function, *args, timeout=timeout, **kwargs)
    for outcome in sorted(outcomes, key=lambda outcome: outcome.error is None or "gloo" in str(outcome.error)):
        if outcome.error is not None:
            outcome.error.add_note(outcome.output[-6000:])
            raise outcome.error
        assert outcome.exit_code == 0, f"a rank ended with {outcome.exit_code}\n{outcome.output[-6000:]}"
    return [outcome.value for outcome in outcomes]


def try_ranks(size, function, *args, timeout=600, as_launcher=False, **kwargs):
    """Every rank's Outcome. One that is left waiting fails the test, unless it is ended as a launcher would."""
    with tempfile.TemporaryDirectory() as name:
        folder, call = Path(name), pickle.dumps((function, args, kwargs))
        ranks = [
            _processes().Process(target=_rank, args=(rank, size, folder, dict(os.environ), call))
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout
        while (alive := [process for process in ranks if process.is_alive()]) and time.monotonic() < deadline:
            if len(alive) < size:
                deadline = min(deadline, time.monotonic() + (0.2 if as_launcher else 60))
            wait([process.sentinel for process in alive], deadline - time.monotonic())
        for process in alive:
            process.kill()
            process.join()
        outputs = [(folder / f"{rank}.log").read_text(errors="replace") for rank in range(size)]
        assert as_launcher or not alive, f"{len(alive)} ranks were left running\n" + "\n".join(
            o[-3000:] for o in outputs
        )
        outcomes = []
        for rank, process in enumerate(ranks):
            result = folder / f"{rank}.pickle"
            value, error = pickle.loads(result.read_bytes()) if result.exists() else (None, None)
            outcomes.append(Outcome(process.exitcode, value, error, outputs[rank]))
        return outcomes


def _rank(rank, size, folder, environment, call):
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    import torch
    import torch.distributed as dist

    if size > 1:
        # With too few GPUs, ranks share them. NCCL refuses that, and gloo carries CUDA tensors too.
        devices = torch.cuda.device_count() if ON_CUDA else size
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % devices))
        os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        backend = "nccl" if ON_CUDA and devices >= size else "gloo"
        dist.init_process_group(backend, store=dist.FileStore(str(folder / "store"), size), rank=rank, world_size=size)
    function, args, kwargs = pickle.loads(call)
    try:
        result = pickle.dumps((function(*args, **kwargs), None))
    except BaseException as error:
        traceback.print_exc()
        result = pickle.dumps((None, RuntimeError(repr(error))))
        with contextlib.suppress(Exception):
            pickle.loads(exact := pickle.dumps((None, error)))
            result = exact
    (folder / f"{rank}.pickle").write_bytes(result)


def keep_the_chief_eager():
    """Call it on each rank. The others compile as their layout says."""
    import torch.distributed as dist

    from truestep.compile.compiler import Compiler

    if dist.is_initialized() and dist.get_rank() == 0:
        Compiler.call = lambda _, function, *args, **kwargs: function(*args, **kwargs)


def finish_saving():
    """Call it before a planned death. A tiny model's steps can outrun the checkpoint that is written meanwhile."""
    for thread in threading.enumerate():
        if thread.name == "checkpoint":
            thread.join()
