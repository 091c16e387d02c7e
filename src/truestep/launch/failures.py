"""How a rank's error reaches the user once: through truestep's launcher where there is one. Imports no torch."""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import re
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import TracebackType

from typing_extensions import override

from truestep.errors import Interrupted, RestartNeeded, TruestepError, UsageError
from truestep.launch.capture_output import flush_streams, say

# The launcher's folder for its ranks' records.
RECORDS_VARIABLE = "TRUESTEP_FAILURE_RECORDS"

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)

# What a rank sees when the fault is another rank's.
_LOST_PEER = re.compile(
    r"Connection (reset|closed) by (remote )?peer|Connection was likely closed|Broken pipe|Connection refused"
    r"|remote process exited|ncclRemoteError|Failed to recv|gloo/transport"
)
_STARTED = time.time()


@dataclasses.dataclass(frozen=True)
class Failure:
    rank: int
    time: float
    exit_code: int
    message: str
    # Recorded by the rank: usage, restart, interrupted, deliberate, exception, lost_peer. Else exited or killed.
    kind: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, KeyboardInterrupt):
            error = Interrupted("Interrupted.", signal.SIGINT)
        rank = int(os.environ.get("RANK", 0))
        if isinstance(error, TruestepError):
            kinds = {UsageError: "usage", RestartNeeded: "restart", Interrupted: "interrupted"}
            kind = next((name for base, name in kinds.items() if isinstance(error, base)), "deliberate")
            return cls(rank, time.time(), error.exit_code, str(error), kind)
        kind = "lost_peer" if isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)) else "exception"
        return cls(rank, time.time(), 1, "".join(traceback.format_exception(error)).rstrip(), kind)

    @override
    def __str__(self) -> str:
        if self.kind == "interrupted":
            return self.message
        if self.kind == "usage":
            return f"Error: {self.message}"
        separator = "\n" if "\n" in self.message else " "
        return f"Error on rank {self.rank}:{separator}{self.message}"

    def as_error(self) -> TruestepError:
        """The error that the process which started the ranks raises."""
        if self.kind == "interrupted":
            return Interrupted(self.message, self.exit_code - 128)
        return UsageError(self.message) if self.kind == "usage" else TruestepError(str(self))


def first_cause(failures: Iterable[Failure]) -> Failure | None:
    """The earliest failure. A lost peer is only a symptom, and a kill comes first, as peers notice it before we do."""
    order = {"killed": -1, "lost_peer": 1}
    return min(failures, key=lambda failure: (order.get(failure.kind, 0), failure.time), default=None)


@contextlib.contextmanager
def reporting_failures() -> Iterator[None]:
    """Wraps a rank's whole body. An error still propagates; if no caller handles it, it is shown once."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if _record(error) or isinstance(error, TruestepError):
            _report_if_unhandled(error)
        raise


def heeded_stop_signals() -> list[signal.Signals]:
    """Under nohup, a closed terminal stops nothing."""
    return [number for number in STOP_SIGNALS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]


@contextlib.contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Ctrl-C and SLURM signal every process of a job. A C++ compiler inherits this mask, and so finishes its work."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def report(error: BaseException) -> int:
    """Has the error that ends this process shown once for the job, and gives the exit code."""
    exit_code = Failure.of(error).exit_code
    if _record(error):
        flush_streams()
        # The interpreter's shutdown is skipped, as it can wait for ever on a collective that the other ranks have left.
        os._exit(exit_code)
    if _is_first_on_host(str(error)):
        say(str(error) if isinstance(error, Interrupted) else f"Error: {error}")
    return exit_code


def read_record(folder: Path, pid: int) -> Failure | None:
    path = folder / f"{pid}.json"
    return Failure(**json.loads(path.read_text())) if path.exists() else None


def _record(error: BaseException) -> bool:
    """Leaves the error for truestep's launcher, if that started this very process."""
    launcher, _, folder = os.environ.get(RECORDS_VARIABLE, "").partition(":")
    if launcher != str(os.getppid()):
        return False
    if getattr(error, "_truestep_recorded", False):
        return True
    draft = Path(folder) / f"{os.getpid()}.draft"
    try:
        draft.write_text(json.dumps(dataclasses.asdict(Failure.of(error))))
        draft.replace(draft.with_suffix(".json"))
    except OSError:  # a full disk, say: the rank then prints its error itself
        return False
    error._truestep_recorded = True  # type: ignore[attr-defined]
    return True


def _report_if_unhandled(error: BaseException) -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], unhandled: BaseException, trace: TracebackType | None) -> None:
        if unhandled is error and not (hasattr(sys, "ps1") or sys.flags.inspect):  # never end an interactive session
            sys.exit(report(error))
        previous(kind, unhandled, trace)

    sys.excepthook = hook


def _is_first_on_host(message: str) -> bool:
    """Under another launcher the ranks may share no process group yet, so they sign a file, and the first speaks."""
    ranks_here, rank = os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("WORLD_SIZE", "1")), os.environ.get("RANK")
    if rank is None or ranks_here == "1":
        return True
    job = (os.getuid(), os.getppid(), os.environ.get("MASTER_PORT"), os.environ.get("TORCHELASTIC_RESTART_COUNT"))
    path = Path(tempfile.gettempdir()) / f"truestep-{hashlib.sha256(repr((job, message)).encode()).hexdigest()[:24]}"
    try:
        with path.open("a+") as sheet:
            fcntl.flock(sheet, fcntl.LOCK_EX)
            sheet.seek(0)
            signed = sheet.read().split()
            if rank in signed or os.fstat(sheet.fileno()).st_mtime < _STARTED - 2:  # an earlier job's
                sheet.truncate(0)
                signed = []
            print(rank, file=sheet, flush=True)
            if str(len(signed) + 1) == ranks_here:
                path.unlink()
    except OSError:
        return True
    return not signed
