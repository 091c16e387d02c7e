"""The loop. It counts steps, and between them reports, evaluates, saves and stops."""

import contextlib
import dataclasses
import json
import math
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from truestep.checkpoint.codec import decode
from truestep.checkpoint.discovery import first_valid
from truestep.checkpoint.reader import Checkpoint
from truestep.config.as_json import finite_or_null
from truestep.config.units import Batch, TrainUnit
from truestep.errors import Interrupted, TruestepError, UsageError
from truestep.loop import resume, signals, startup
from truestep.loop.callbacks import Callback
from truestep.loop.checkpoints import CheckpointManager
from truestep.loop.context import Context
from truestep.loop.means import period_summary
from truestep.loop.options import FitOptions
from truestep.loop.profiling import peak_memory_bytes, profiling
from truestep.loop.record.folder import COMPILE_REPORT, EVAL_RESULTS
from truestep.loop.record.metrics_log import MetricsLog
from truestep.loop.record.trackers import open_trackers
from truestep.loop.steps.source import StepSource
from truestep.loop.watchdog import watching

MAX_SKIPPED_IN_A_ROW = 10


class Run:
    def __init__(
        self, context: Context, source: StepSource, callbacks: Sequence[Callback], options: FitOptions
    ) -> None:
        self.context, self.source, self.callbacks, self.options = context, source, callbacks, options
        self.results: dict[str, Any] = {}
        self._ranks, self._display = context.distributed, context._display
        self._unreported: list[dict[str, Any]] = []
        self._signal = 0
        self._ended_epoch = False

    def steps(self) -> Iterator[dict[str, Any]]:
        with signals.deferred(), contextlib.ExitStack() as stack:
            stack.callback(self.source.close)
            stored = self._settle()
            if stored and self._is_finished(stored):
                return
            self._open(stored, stack)
            self._evaluate_if_due()
            while self._goes_on():
                yield self._take_step()
                if self._is_due(self.options.reporting_period):
                    self._report()
                is_last = self._steps_left == 0 and self.source.evaluates
                self.keeper.progress.evaluation_due = is_last or self._is_due(self.options.validation_period)
                self._evaluate_if_due()
                if self._is_due(self.options.checkpoint_period):
                    self._save()
            self._finish()

    # Before the first step.

    def _settle(self) -> Checkpoint | None:
        context, source, options = self.context, self.source, self.options
        asked = options.latest_checkpoint
        stored = resume.choose_checkpoint(context, Path(asked) if asked else None)
        source.start(stored)
        self.options = options = source.complete(options)
        needs = ("validation_period", "step_zero_validation", "metric_for_best_model", "load_best_model_at_end")
        if not source.evaluates and (name := next((name for name in needs if getattr(options, name)), None)):
            raise UsageError(f"{name} needs evaluation data, and there is none. Give some, or drop the setting.")
        context.recipe = dataclasses.replace(context.recipe, global_batch_size=source.global_batch_size)
        context.total_steps, self._total_epochs = startup.run_length(context, source, options)
        context._build_schedulers()
        if stored:
            resume.check_same_run(stored, context, source.identity(), list(source.engines))
        return stored

    def _is_finished(self, stored: Checkpoint) -> bool:
        context, record = self.context, self.context._folder.record
        length = [context.total_steps, self._total_epochs]
        is_own = stored.path.resolve().parent == context.output_dir.resolve()
        if not is_own or record.get("finished") != {"step": stored.step, "length": length}:
            return False
        context.notice(f"The run in {context.output_dir} is already finished, at step {stored.step}. Nothing to do.")
        self._restore_models(stored)
        with contextlib.suppress(OSError):
            self.results = json.loads((context.output_dir / EVAL_RESULTS).read_bytes())
        context.step = stored.step
        return True

    def _open(self, stored: Checkpoint | None, stack: contextlib.ExitStack) -> None:
        context, options, is_chief = self.context, self.options, self._ranks.is_chief
        self.keeper = keeper = CheckpointManager(context, self.source, self.callbacks, options.save_total_limit)
        context.step, context._stop_requested = 0, False
        if stored:
            keeper.restore(stored)
            keeper.progress.stopped_early &= stored.state["total_steps"] == context.total_steps
            context.notice(f"Resuming from {stored.path}.")
        else:
            keeper.progress.evaluation_due = options.step_zero_validation
        startup.begin(context, self.source, stored, options)
        folder = context.output_dir if is_chief else None
        trackers = open_trackers(context._report_to, context._folder, context.step, context.notice)
        self.journal = MetricsLog(folder, context.step, keeper.progress.evaluated_step, trackers)
        stack.callback(self.journal.close)
        if stored:
            self.journal.event(context.step, "resume", layout=context._folder.record["layout"])
        stack.push(self._close)
        stack.enter_context(watching(context._runtime, context.output_dir, context._stderr))
        stack.enter_context(self._display.progress("training", context.step, context.total_steps))
        trace = context.output_dir / f"profile-rank{self._ranks.rank}.json" if options.profiling_enabled else None
        self._after_step = stack.enter_context(profiling(trace, self._steps_left))
        for callback in self.callbacks:
            callback.on_start(context)

    # One step, and what comes between steps.

    @property
    def _steps_left(self) -> float:
        return math.inf if self.context.total_steps is None else self.context.total_steps - self.context.step

    def _goes_on(self) -> bool:
        self._agree()
        if self._signal:
            self._interrupt()
        ran_out = self._total_epochs is not None and self.source.epochs_done >= self._total_epochs
        return self._steps_left > 0 and not ran_out and not self.keeper.progress.stopped_early

    def _agree(self) -> None:
        """What one rank has seen, all act on at the same step."""
        own = [signals.received(), self.context._stop_requested, self.keeper.busy]
        received, stop_requested, still_saving = self._ranks.max(own)
        self._signal = int(received)
        self.keeper.progress.stopped_early |= bool(stop_requested)
        if not still_saving:
            self.keeper.wait()

    def _take_step(self) -> dict[str, Any]:
        context, compiler = self.context, self.context._runtime.compiler
        started, epochs = time.perf_counter(), self.source.epochs_done
        try:
            metrics = {"step": context.step + 1} | self.source.train_step(context.step + 1)
        except Exception:
            # On a GPU, Ctrl-C also reaches the compiler's processes, and fails the step.
            if self._ranks.size == 1 and signals.received() and self.source.undo_step():
                self._signal = signals.received()
                self._interrupt()
            raise
        context.step += 1
        context._runtime.note_progress()
        self._ended_epoch = self.source.epochs_done > epochs
        own = [time.perf_counter() - started, peak_memory_bytes(context.device), compiler.failure is not None]
        seconds, memory, failed = self._ranks.max(own)
        metrics |= {"seconds": seconds, "peak_memory_bytes": int(memory)}
        if not self.keeper.tuner.decided:
            work = metrics.get("tokens") or metrics.get("examples", 1)
            self.keeper.tuner.record(seconds, work, self._steps_left, failed=bool(failed))
        self.journal.add(metrics)
        self._unreported.append(metrics)
        self._display.step(metrics, context.total_steps)
        self._after_step()
        self._count_skipped(bool(metrics.get("skipped")))
        for callback in self.callbacks:
            callback.on_step(context, metrics)
        return dict(metrics)

    def _count_skipped(self, skipped: bool) -> None:
        progress, step = self.keeper.progress, self.context.step
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if skipped else 0
        if skipped:
            self._display.line(f"Step {step} was skipped: its gradient is not finite.")
        if progress.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            self.keeper.wait()
            raise TruestepError(
                f"The gradient was not finite in {MAX_SKIPPED_IN_A_ROW} steps in a row, up to step {step}. "
                "Look for NaN in the data, lower the learning rate, or use a wider precision."
            )

    def _is_due(self, period: TrainUnit | None) -> bool:
        if period is None:
            return False
        if isinstance(period, Batch):
            return period.should_stop(self.context.step)
        return self._ended_epoch and period.should_stop(self.source.epochs_done)

    def _report(self) -> None:
        lines, self._unreported = self._unreported, []
        if not lines:
            return
        means = period_summary(lines) | self.context._reducers.report() | {"steps": len(lines)}
        self.journal.track(self.context.step, means)
        self._display.report(means, self.context.total_steps)
        for callback in self.callbacks:
            callback.on_report(self.context, means)

    def _evaluate_if_due(self) -> None:
        context, progress, policy = self.context, self.keeper.progress, self.options.checkpoint_policy
        if not progress.evaluation_due or (metrics := self.source.evaluate(one_batch=self.options.test_mode)) is None:
            return
        self.journal.add({"step": context.step} | metrics)
        self.journal.track(context.step, metrics)
        self._display.evaluation(context.step, metrics)
        is_best = progress.note_evaluation(context.step, metrics, self.options, context.notice)
        for engine in self.source.engines.values():
            if isinstance(engine.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
                engine.scheduler.step(self.options.watched_in(metrics))
        for callback in self.callbacks:
            callback.on_evaluation(context, metrics)
        is_wanted = policy == "all" or (policy == "best" and is_best)
        if (is_wanted and context.step) or (is_best and self.options.load_best_model_at_end):
            self._save()

    def _save(self) -> None:
        self._agree()  # a request to stop belongs to the state that is saved
        self.keeper.save(self.journal)

    # The end.

    def _interrupt(self) -> NoReturn:
        context = self.context
        self._report()
        self.keeper.save(self.journal)
        self.keeper.wait()
        self.journal.event(context.step, "stop", signal=signal.Signals(self._signal).name)
        context._folder.on_chief(lambda: context._folder.update_record(status="stopped"))
        raise Interrupted(
            f"Stopped by {signal.Signals(self._signal).name} at step {context.step}, and saved "
            f"{self.keeper.path(context.step)}. Run the same command to resume.",
            self._signal,
        )

    def _finish(self) -> None:
        context, keeper, progress = self.context, self.keeper, self.keeper.progress
        self._report()
        keeper.tuner.finish()
        progress.evaluation_due = self.source.evaluates and progress.evaluated_step != context.step
        self._evaluate_if_due()
        self._save()
        if progress.evaluation_due:
            self._interrupt()
        keeper.wait()
        final, self.results = Checkpoint(keeper.path(context.step)), progress.evaluation
        if self.options.load_best_model_at_end and progress.best_step not in (None, context.step):
            assert progress.best_step is not None
            path = Path(progress.best_path or keeper.path(progress.best_step))
            final, self.results = first_valid([path], context.notice, self._ranks), progress.best_evaluation
            self._restore_models(final)
            context.notice(
                f"The final model is that of step {final.step}, which had the best {self.options.best_metric}."
            )
        keeper.export(final)

        def close_record() -> None:
            keeper.prune(context.step, progress.best_step)
            if self.results:
                context._folder.write(EVAL_RESULTS, finite_or_null(self.results))
            finished = {"step": context.step, "length": [context.total_steps, self._total_epochs]}
            context._folder.update_record(status="finished", finished=finished, final_step=final.step)

        context._folder.on_chief(close_record)

    def _restore_models(self, stored: Checkpoint) -> None:
        """Leaves a script with the run's final model, which may be an earlier step's."""
        final_step = self.context._folder.record.get("final_step", stored.step)
        if final_step != stored.step:
            stored = Checkpoint(stored.path.with_name(f"checkpoint-{final_step}"))
        self.source.load(stored, decode(stored.state["source"]))

    def _close(self, kind: type[BaseException] | None, *_: object) -> None:
        report = self.context._runtime.compiler.report()
        for reason in report["reasons"]:
            self.context.notice(reason)
        with contextlib.suppress(OSError):
            self.context._folder.write(COMPILE_REPORT, report)
        for callback in self.callbacks:
            callback.on_end(self.context)
        # After another error a save in progress is given up, since a rank that it waits for may be gone.
        if kind in (None, GeneratorExit, Interrupted) or self._ranks.size == 1:
            self.keeper.close()
