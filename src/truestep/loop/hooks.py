"""What goes on around the loop's steps. Each concern is a hook, and they are called in a fixed order."""

import contextlib
import math
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from typing_extensions import override

from truestep.loop.callbacks import Callback
from truestep.loop.context import Context, state_of
from truestep.loop.options import FitOptions
from truestep.loop.record.metrics_log import MetricsLog
from truestep.loop.record.own_files import COMPILE_REPORT, PROFILES
from truestep.loop.state import LoopState
from truestep.loop.steps.source import StepSource

Metrics = dict[str, Any]
MAX_SKIPPED_IN_A_ROW = 10
MAX_SKIPPED_SHARE = 0.25


class Hook:
    """Every method runs on every rank."""

    def __init__(self, state: LoopState) -> None:
        self.state = state

    def active(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context that is entered before the first step and left at the end, also after an error."""
        return contextlib.nullcontext()

    def before_step(self) -> None: ...

    def after_step(self, metrics: Metrics) -> None:
        """A hook may add to the step's metrics here, and the later hooks see what it added."""

    def after_report(self, means: Metrics) -> None: ...

    def after_evaluation(self, metrics: Metrics) -> None: ...

    def before_save(self) -> None: ...

    def after_save(self) -> None:
        """Runs once a save has begun. The checkpoint may still be on its way to the disk."""


class Timing(Hook):
    """Adds the slowest rank's time and the fullest rank's peak memory to each step's metrics."""

    @override
    def before_step(self) -> None:
        self._started = time.perf_counter()

    @override
    def after_step(self, metrics: Metrics) -> None:
        ranks = self.state.ranks
        if ranks.device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(ranks.device)
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        seconds, memory = ranks.max([time.perf_counter() - self._started, peak])
        metrics |= {"seconds": seconds, "peak_memory_bytes": int(memory)}


class CompileTuning(Hook):
    @contextlib.contextmanager
    @override
    def active(self) -> Iterator[None]:
        try:
            yield
        finally:
            report = self.state.compiler.report()
            for reason in report["reasons"]:
                self.state.notice(reason)
            with contextlib.suppress(OSError):
                self.state.folder.write(COMPILE_REPORT, report)

    @override
    def after_step(self, metrics: Metrics) -> None:
        state = self.state
        if not state.tuner.decided:
            work = metrics.get("tokens") or metrics.get("examples", 1)
            failures, shares = zip(
                *state.ranks.allgather((state.compiler.failure, state.tuner.eager_share())), strict=True
            )
            share = statistics.fmean(filter(None, shares)) if any(shares) else None
            state.tuner.record(metrics["seconds"], work, state.steps_left, share, failed=any(failures))


class Logging(Hook):
    def __init__(self, state: LoopState, log: MetricsLog) -> None:
        self.state, self._log = state, log

    @override
    def after_step(self, metrics: Metrics) -> None:
        self._log.add(metrics)

    @override
    def after_report(self, means: Metrics) -> None:
        self._log.track(self.state.step, means)

    @override
    def after_evaluation(self, metrics: Metrics) -> None:
        self._log.add({"step": self.state.step} | metrics)
        self._log.track(self.state.step, metrics)


class Displaying(Hook):
    @override
    def active(self) -> contextlib.AbstractContextManager[None]:
        return self.state.display.progress("training", self.state.step, self.state.total_steps)

    @override
    def after_step(self, metrics: Metrics) -> None:
        self.state.display.step(metrics, self.state.total_steps)

    @override
    def after_report(self, means: Metrics) -> None:
        self.state.display.report(means, self.state.total_steps)

    @override
    def after_evaluation(self, metrics: Metrics) -> None:
        self.state.display.evaluation(self.state.step, metrics)


class Profiling(Hook):
    """Records three steps, after two that compile and fill caches."""

    @contextlib.contextmanager
    @override
    def active(self) -> Iterator[None]:
        trace = str(self.state.folder.path / PROFILES.replace("*", str(self.state.ranks.rank)))
        skipped = int(min(2, self.state.steps_left - 1))
        schedule = torch.profiler.schedule(wait=max(skipped - 1, 0), warmup=min(skipped, 1), active=3, repeat=1)
        self._profiler = torch.profiler.profile(
            schedule=schedule, on_trace_ready=lambda p: p.export_chrome_trace(trace)
        )
        with self._profiler:
            yield

    @override
    def after_step(self, metrics: Metrics) -> None:
        self._profiler.step()


class SkippedSteps(Hook):
    def __init__(self, state: LoopState, source: StepSource, fail: Callable[[str], NoReturn]) -> None:
        self.state, self._source, self._fail = state, source, fail

    @override
    def after_step(self, metrics: Metrics) -> None:
        progress, step, skipped = self.state.progress, self.state.step, metrics.get("skipped")
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if skipped else 0
        if skipped:
            progress.skipped_in_all += 1
            self.state.display.line(f"Step {step} was skipped: its gradient is not finite.")
        if math.isfinite(metrics.get("loss", 0)) and (not skipped or self._source.skips_by_design):
            progress.good_step = step
        if max(progress.skipped_in_a_row, step - progress.good_step) >= MAX_SKIPPED_IN_A_ROW:
            self._fail(f"The gradient was not finite in {MAX_SKIPPED_IN_A_ROW} steps in a row, up to step {step}.")
        # A loss scale needs some steps to settle. Skips that last to the run's end are judged by `Run`.
        has_scale = self.state.layout.mixed_precision == "fp16" or self._source.skips_by_design
        most = max(MAX_SKIPPED_SHARE * (self.state.total_steps or max(step, 100)), 20 if has_scale else 2)
        if not skipped and progress.skipped_in_all > most:
            self._fail(
                f"The gradient was not finite in {progress.skipped_in_all} steps up to step {step}, "
                f"which is more than {MAX_SKIPPED_SHARE:.0%} of the run."
            )


class BestAndPlateau(Hook):
    """Notes the best evaluation, and tells the schedulers that wait for a plateau."""

    def __init__(self, state: LoopState, source: StepSource, options: FitOptions) -> None:
        self.state, self._source, self._options = state, source, options

    @override
    def after_evaluation(self, metrics: Metrics) -> None:
        self.state.progress.note_evaluation(self.state.step, metrics, self._options, self.state.notice)
        for engine in self._source.engines.values():
            if isinstance(engine.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
                engine.scheduler.step(self._options.watched_in(metrics))


class UserCallbacks(Hook):
    def __init__(self, context: Context, callbacks: Sequence[Callback]) -> None:
        self.state, self._context, self._callbacks = state_of(context), context, callbacks

    @override
    def active(self) -> contextlib.AbstractContextManager[None]:
        self._call("on_start")
        return super().active()  # `on_end` may take long, so the loop calls it once the watchdog is gone

    @override
    def after_step(self, metrics: Metrics) -> None:
        self._call("on_step", metrics)

    @override
    def after_report(self, means: Metrics) -> None:
        self._call("on_report", means)

    @override
    def after_evaluation(self, metrics: Metrics) -> None:
        self._call("on_evaluation", metrics)

    def _call(self, method: str, *arguments: Metrics) -> None:
        for callback in self._callbacks:
            getattr(callback, method)(self._context, *arguments)
