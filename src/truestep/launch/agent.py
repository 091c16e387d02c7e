"""One attempt of one host's ranks, under torch's elastic agent, with truestep's rules for when it is over."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import LogsSpecs, SubprocessContext
from typing_extensions import override

from truestep.launch.failures import STOP_SIGNALS, Failure, first_cause, read_record
from truestep.launch.hosts import OneHost

# How long the other ranks may go on after the first failure, by its kind.
_GRACE_SECONDS = {
    "interrupted": 20.0,  # they are stopping too, and may still be closing files
    "lost_peer": 5.0,  # only a symptom: the rank at fault has yet to say why
}
_USUAL_GRACE_SECONDS = 1.0  # enough for ranks that hang together to write their stacks


class Agent(LocalElasticAgent):
    """torch's agent answers a failure with SIGTERM, which a rank takes as a request to checkpoint with its peers."""

    def __init__(self, spec: WorkerSpec, logs: LogsSpecs, hosts: OneHost, records: Path) -> None:
        super().__init__(spec, logs)
        self._hosts, self._records = hosts, records
        self._number = len(hosts.own.attempts) - 1
        self._exits: dict[int, Failure] = {}
        self._first_failure_at: float | None = None
        self._forwarded = 0

    @override
    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        """Returns only once the attempt is over on this host."""
        processes = self._processes()
        while not self._is_over(processes):
            time.sleep(worker_group.spec.monitor_interval)
        # A rank can be stuck on its way out, with the true cause already recorded.
        records = [read_record(self._records, process.pid) for process in processes.values() if process.poll() is None]
        self._hosts.own.attempts[self._number].failures = [*self._exits.values(), *filter(None, records)]
        if self._first_failure_at is not None or self._hosts.own.is_aborting:
            self._kill()
        return super()._monitor_workers(worker_group)

    def _is_over(self, processes: dict[int, subprocess.Popen[bytes]]) -> bool:
        self._hosts.check_contact()
        self._forward_signals(processes)
        codes = {rank: process.poll() for rank, process in processes.items()}
        for rank, code in codes.items():
            if code and rank not in self._exits:
                self._exits[rank] = read_record(self._records, processes[rank].pid) or self._death(rank, code)
        self._hosts.own.attempts[self._number].failures = list(self._exits.values())
        if cause := first_cause(self._hosts.failures(self._number)):
            self._first_failure_at = self._first_failure_at or time.monotonic()
            if time.monotonic() - self._first_failure_at > _GRACE_SECONDS.get(cause.kind, _USUAL_GRACE_SECONDS):
                return True
        return self._hosts.own.is_aborting or None not in codes.values()

    def _forward_signals(self, processes: dict[int, subprocess.Popen[bytes]]) -> None:
        received = self._hosts.own.signals or self._hosts.signals()[:1]
        for number in received[self._forwarded :]:
            self._forwarded += 1
            for process in processes.values():
                process.send_signal(number)  # not to its group: its loaders must last until the step ends

    def _death(self, rank: int, code: int) -> Failure:
        """A rank that ended without a record."""
        number = -code if code < 0 else code - 128
        if number in STOP_SIGNALS and self._hosts.signals():
            message = f"Stopped by {signal.Signals(number).name}."
            return Failure(rank, time.time(), 128 + number, message, "interrupted")
        if code > 0:
            message = f"It exited with code {code}: see its output above."
            return Failure(rank, time.time(), code, message, "exited")
        message = f"It was killed by {signal.strsignal(number)} ({signal.Signals(number).name})."
        if number == signal.SIGKILL:
            message = "It was killed by SIGKILL, which often means that the host ran out of memory."
        kind = "exited" if number == signal.SIGABRT else "killed"  # gloo and NCCL abort when they lose a peer
        return Failure(rank, time.time(), 128 + number if number in STOP_SIGNALS else 1, message, kind)

    def _processes(self) -> dict[int, subprocess.Popen[bytes]]:
        if not isinstance(self._pcontext, SubprocessContext):
            return {}
        workers = self.get_worker_group().workers
        return {
            workers[local].global_rank: handler.proc for local, handler in self._pcontext.subprocess_handlers.items()
        }

    def _kill(self) -> None:
        processes = self._processes().values()
        for process in processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # each rank leads a group, with its loaders and compilers
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)

    @override
    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        if any(process.poll() is None for process in self._processes().values()):
            self._kill()
        super()._shutdown(*args, **kwargs)

    @override
    def _exit_barrier(self) -> None:
        """The hosts wait for each other themselves, because that wait must end if one fails or is lost."""
