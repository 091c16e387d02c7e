"""Runs a command as a job's ranks: starts them, restarts them, and says once how they ended."""

import contextlib
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truestep.errors import Interrupted, TruestepError, UsageError, first_line
from truestep.launch import rank_wrapper
from truestep.launch.capture_output import say
from truestep.launch.devices import count_gpus, import_torch_quietly
from truestep.launch.environment import LOOPBACK, put_scripts_on_path, threads_per_rank
from truestep.launch.failures import RECORDS_VARIABLE, Failure, first_cause, heeded_stop_signals
from truestep.launch.internals import NO_MALLOC_CACHES
from truestep.launch.settings import Cluster
from truestep.patching import exported

if TYPE_CHECKING:
    from truestep.launch.hosts import OneHost

# Each requested restart halves the micro-batch, so a rank that asks for more of them is going round in circles.
_MOST_REQUESTED_RESTARTS = 30
_ABORTED = "Killed the ranks. Work since the last checkpoint is lost."


def run_ranks(command: Sequence[str], ranks_here: int, **options: Any) -> int:
    """`supervise`, for a command: says why the job failed, and gives its exit code."""
    if cause := supervise(command, ranks_here, **options):
        say(str(cause))
    return cause.exit_code if cause else 0


def supervise(
    command: Sequence[str],
    ranks_here: int,
    *,
    max_restarts: int = 0,
    variables: Mapping[str, str] | None = None,
    cluster: Cluster | None = None,
    port: int = 0,
    log_dir: str | None = None,
    tee: str = "0",
) -> Failure | None:
    """Gives the cause, if the job fails. `port` is for the ranks of a single host; 0 takes a free one."""
    put_scripts_on_path()
    # Python's own handler for Ctrl-C would wait for the rendezvous, which blocks in native code.
    with _handling(dict.fromkeys([signal.SIGINT] if cluster else [], signal.SIG_DFL)):
        import_torch_quietly()
        from truestep.launch.hosts import meet

        with _quiet_agent(), meet(cluster) as hosts, tempfile.TemporaryDirectory(prefix="truestep-") as scratch:
            defaults = {"OMP_NUM_THREADS": str(threads_per_rank(ranks_here)), **hosts.network_variables()}
            if (variables or {}).get("CUDA_VISIBLE_DEVICES") == "" or not count_gpus():
                defaults["GLIBC_TUNABLES"] = NO_MALLOC_CACHES
            exports = {name: value for name, value in defaults.items() if name not in os.environ}
            exports[RECORDS_VARIABLE] = f"{os.getpid()}:{scratch}"
            exports["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGQUIT"  # torch kills the ranks on any signal listed here
            job = _Supervisor(command, ranks_here, max_restarts, hosts, Path(scratch), port, log_dir or scratch, tee)
            with exported({**exports, **(variables or {})}), _handling(job.signal_handlers()):
                return job.run()


@dataclass(frozen=True)
class _Supervisor:
    command: Sequence[str]
    ranks_here: int
    max_restarts: int
    hosts: "OneHost"
    records: Path
    port: int
    log_dir: str
    tee: str

    def signal_handlers(self) -> dict[signal.Signals, Any]:
        def note(number: int, frame: object) -> None:
            own = self.hosts.own
            if number == signal.SIGQUIT or (number == signal.SIGINT and number in own.signals):
                own.is_aborting = True
            own.signals.append(signal.SIGTERM if number == signal.SIGHUP else number)

        return dict.fromkeys([*heeded_stop_signals(), signal.SIGQUIT], note)

    def run(self) -> Failure | None:
        failed = requested = 0
        while True:
            cause = self._attempt(failed + requested)
            received = self.hosts.signals()
            if self.hosts.own.is_aborting:
                raise Interrupted(_ABORTED, received[-1])
            if cause is None and received:
                raise Interrupted(f"Stopped by {signal.Signals(received[0]).name}.", received[0])
            if cause is None:
                return None
            if received or cause.kind == "interrupted" or cause.exit_code == UsageError.exit_code:
                break
            if cause.kind == "restart" and requested < _MOST_REQUESTED_RESTARTS:
                requested += 1
                say(f"{cause.message}\nRestarting the ranks.")
            elif cause.kind != "restart" and failed < self.max_restarts:
                failed += 1
                say(f"{cause}\nRestarting the ranks ({failed} of {self.max_restarts}).")
            else:
                break
        return cause

    def _attempt(self, number: int) -> Failure | None:
        from torch.distributed.elastic.agent.server.api import WorkerSpec
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException, Std
        from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

        from truestep.launch.agent import Agent
        from truestep.launch.hosts import Attempt

        hosts = self.hosts
        # Each attempt gets a new store, because a new rank would find a dead rank's address in the old store.
        store = _serve_store(hosts.is_local, self.port if number == 0 else 0) if hosts.rank == 0 else None
        attempt = Attempt(port=store.port if store else 0)
        hosts.own.attempts.append(attempt)
        hosts.wait_for_all(lambda state: len(state.attempts) > number)
        if hosts.own.is_aborting:
            return None
        port = hosts.states[0].attempts[number].port
        rendezvous = StaticTCPRendezvous(hosts.address_of_first(), port, hosts.rank, len(hosts.states), "truestep", 60)
        counts = (f"TORCHELASTIC_RESTART_COUNT={number}", f"TORCHELASTIC_MAX_RESTARTS={self.max_restarts}")
        arguments = ("-S", "-P", rank_wrapper.__file__, str(os.getpid()), *counts, "--", *self.command)
        spec = WorkerSpec(
            "default", self.ranks_here, rendezvous, entrypoint=sys.executable, args=arguments, max_restarts=0
        )
        try:
            Agent(spec, DefaultLogsSpecs(self.log_dir, tee=Std.from_str(self.tee)), hosts, self.records).run()
        except SignalException as error:
            raise Interrupted(_ABORTED, error.sigval) from None
        except RuntimeError as error:
            if len(hosts.states) == 1:
                raise
            raise TruestepError(f"The hosts could not start their ranks together: {first_line(error)}.") from None
        attempt.is_over = True
        hosts.wait_for_all(lambda state: state.attempts[number].is_over)
        return first_cause(hosts.failures(number))


def _serve_store(is_local: bool, port: int) -> Any:
    """Left to itself, torch's store listens on every interface."""
    from torch.distributed import TCPStore

    try:
        if not is_local and socket.has_dualstack_ipv6():
            listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        else:
            listener = socket.create_server((LOOPBACK if is_local else "", port))
    except OSError as error:
        raise UsageError(f"Cannot listen on port {port}: {error.strerror}. Drop --main_process_port.") from None
    port = listener.getsockname()[1]
    # multi_tenant lets the rendezvous share this server instead of starting its own.
    return TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


@contextlib.contextmanager
def _quiet_agent() -> Iterator[None]:
    before = (logger := logging.getLogger("torch.distributed.elastic")).level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(before)


@contextlib.contextmanager
def _handling(handlers: Mapping[signal.Signals, Any]) -> Iterator[None]:
    handlers = handlers if threading.current_thread() is threading.main_thread() else {}  # only it may set them
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
