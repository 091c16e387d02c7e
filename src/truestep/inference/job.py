"""What the commands share: an engine on each rank, rows assigned to the ranks, and one output in order."""

import contextlib
import dataclasses
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from truestep.compile.compiler import Compiler
from truestep.compile.tuner import CompileTuner
from truestep.config.layout import Layout
from truestep.data.readers.files import find_files
from truestep.data.readers.table import Row, Table, plural
from truestep.data.store.cache import file_digest
from truestep.engines.agreement import on_chief
from truestep.engines.hardware import is_out_of_memory
from truestep.engines.ranks import Ranks, join_ranks
from truestep.errors import Interrupted, TruestepError
from truestep.inference import parallel
from truestep.inference.engine import as_dtype
from truestep.inference.loading import ModelSource, fingerprint, open_model
from truestep.inference.output import Output, Result
from truestep.inference.placed import PlacedModel
from truestep.inference.settings import EngineSettings, FileSettings
from truestep.kernels.matmul import fastest_matmuls
from truestep.loop import signals
from truestep.loop.record.display import Display
from truestep.models.kinds import ModelKind

# Given this rank's numbered rows, takes one step of work at a time, and yields the rows that the step finished.
Work = Callable[[Iterator[tuple[int, Row]]], Iterator[list[Result]]]

_SECONDS_APART = 2.0  # ranks work on their own for so long between meetings
_ROWS_AHEAD = 50_000  # a rank that leads by more waits, which bounds the rows in memory
_LESS_MEMORY = "Lower --batch_size, or use a smaller --dtype or --tensor_parallel. Finished rows are kept."


@contextlib.contextmanager
def open_job(
    settings: EngineSettings, kind_for: Callable[[Any], ModelKind], stream: TextIO, remedy: str = _LESS_MEMORY
) -> Iterator["InferenceJob"]:
    assert settings.model_name_or_path is not None
    with join_ranks(parallel.TIMEOUT_SECONDS) as ranks:
        display = Display(stream if ranks.is_chief else None)
        compiler = Compiler(Layout(compile=settings.compile), ranks.device, display.notice)
        with (
            contextlib.closing(compiler),
            fastest_matmuls(ranks.device, compiler, display.notice),
            open_model(
                settings.model_name_or_path, settings.trust_remote_code, display.notice, settings.model_revision
            ) as source,
        ):
            source.require(kind := kind_for(source.config))
            if settings.tensor_parallel > 1:
                parallel.check_heads(source.config, settings.tensor_parallel)
            try:
                yield InferenceJob(settings, kind, source, ranks, display, compiler)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                raise TruestepError(f"Out of memory. {remedy}") from None


@dataclasses.dataclass
class InferenceJob:
    settings: EngineSettings
    kind: ModelKind
    source: ModelSource
    ranks: Ranks
    display: Display
    compiler: Compiler

    def __post_init__(self) -> None:
        self._tuner = CompileTuner(self.compiler, self.ranks.device.type)
        # Ranks that split a model all work on every row.
        self._share, self.shares = (self.ranks.rank, self.ranks.size) if self.settings.tensor_parallel == 1 else (0, 1)
        self.written = self.resumed = 0  # rows in the output: now, and before this start
        self.tokens = 0
        self._seconds = 0.0

    def load_model(self, *, writes_rows: bool = False) -> PlacedModel:
        with self.display.waiting(f"loading {self.source.name}"):
            model = self.source.model(as_dtype(self.settings.dtype), self.ranks.device, self.kind)
        if writes_rows and self.ranks.is_chief:  # only the journal needs the fingerprint, which reads every weight
            self._fingerprint = [fingerprint(model), self.source.settings_digest(model)]
        return PlacedModel(model, self.ranks.device, self.settings.tensor_parallel, self.compiler, self.display.notice)

    def time_step(self, seconds: float, size: int, steps_left: float, *, by_halves: bool = True) -> None:
        """Tells `--compile auto` a step's time. Ranks share no graph, so each may decide for itself."""
        if not self._tuner.decided:
            self._tuner.by_halves = by_halves
            self._tuner.record(seconds, size, steps_left, self._tuner.eager_share(), failed=bool(self.compiler.failure))

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        self.ranks.barrier()
        started, compiling = time.perf_counter(), self.compiler.seconds
        yield
        self._seconds = time.perf_counter() - started - (self.compiler.seconds - compiling)

    def summary(self, rows: int) -> dict[str, Any]:
        tokens = sum(self.ranks.allgather(self.tokens)[: self.shares])
        report = self.compiler.report()
        counts = {"rows": rows, "resumed_rows": self.resumed, "tokens": tokens, "seconds": round(self._seconds, 3)}
        return counts | {
            "compile_seconds": report["compile_seconds"],
            "compile": report,
            "notices": self.display.notices,
        }

    def write_rows(
        self, files: FileSettings, table: Table, total: int, header: str, choices: dict[str, Any], work: Work
    ) -> Any:
        """Runs `work` on the rows that the output lacks. Gives the chief every row's value."""
        assert files.input_file is not None and files.output_file is not None
        path, inputs = Path(files.output_file), find_files(files.input_file)[0]

        def open_output() -> Output:
            reader = {name: value for name, value in vars(files).items() if not name.endswith("_file")}
            identity = {"model": self._fingerprint, "input": list(map(file_digest, inputs))}
            return Output(path, header, identity | {"settings": [reader, choices]})

        output = on_chief(self.ranks, open_output)
        try:
            self.written, ahead = self.ranks.broadcast((len(output.values), set(output.waiting)) if output else (0, ()))
            first, self.resumed = self.written, self.written + len(ahead)
            if self.resumed:
                self.display.notice(f"Resuming {path}: {self.resumed:,} of {plural(total, 'row')} are done.")
            own = (
                (number, row)
                for number, row in enumerate(table)
                if number >= first and number % self.shares == self._share and number not in ahead
            )
            with signals.deferred(), self.timed(), self.display.progress("rows", self.written, total):
                stop = self._work_together(work(own), output, total)
        finally:
            if output:
                output.close(complete=self.written == total)
        if self.written < total and stop:
            kept = f"{path} has the first {self.written:,} of {plural(total, 'row')}"
            raise Interrupted(f"Stopped by {signal.Signals(stop).name}. {kept}. The same command resumes.", stop)
        if self.written != total:
            raise TruestepError(f"{table.name} changed while it was read. Start again, with a new --output_file.")
        return output.values if output else None

    def _work_together(self, steps: Iterator[list[Result]], output: Output | None, total: int) -> int:
        """Works until all ranks are done, or one has had a signal. Returns the signal's number, or 0."""
        done, latest = False, 0
        while True:
            finished: list[Result] = []
            meeting = time.monotonic() + (_SECONDS_APART if self.shares > 1 else 0)
            while not done and (latest - self.written < _ROWS_AHEAD or self.written % self.shares == self._share):
                step = next(steps, None)
                done = step is None
                finished += step or []
                latest = finished[-1].row if finished else latest
                if time.monotonic() >= meeting or signals.received():
                    break
            reports = self.ranks.allgather((finished, done, signals.received()))
            results = [result for theirs, _, _ in reports[: self.shares] for result in theirs]
            if results:
                on_chief(self.ranks, lambda: output.add(results) if output else None)  # noqa: B023  # called at once
                self.written = self.ranks.broadcast(len(output.values) if output else 0)
                self.display.advance(self.written, total)
            stop = max(number for _, _, number in reports)
            if stop or all(is_done for _, is_done, _ in reports):
                return stop
