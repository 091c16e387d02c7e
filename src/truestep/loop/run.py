"""The loop. It counts steps, and between them reports, evaluates, saves and stops."""

import contextlib
import dataclasses
import math
import signal
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from truestep.checkpoint import format
from truestep.checkpoint.codec import decode, encode
from truestep.checkpoint.reader import Checkpoint
from truestep.config.as_json import finite_or_null
from truestep.config.fields import local_path
from truestep.errors import Interrupted, TruestepError, UsageError
from truestep.loop import final_model, hooks, resume, signals, startup
from truestep.loop.callbacks import Callback, EarlyStopping
from truestep.loop.checkpoints import CheckpointManager
from truestep.loop.context import Context, state_of
from truestep.loop.means import period_summary
from truestep.loop.options import FitOptions
from truestep.loop.progress import FINAL_PROGRESS, Progress
from truestep.loop.record.metrics_log import MetricsLog
from truestep.loop.record.own_files import EVAL_RESULTS
from truestep.loop.record.trackers import open_trackers
from truestep.loop.schedule import Action, Schedule
from truestep.loop.steps.source import StepSource
from truestep.loop.watchdog import Watchdog


class Run:
    """The command, a trial and a Trainer script all run this loop. They differ in the parts that they pass in."""

    def __init__(
        self,
        context: Context,
        source: StepSource,
        callbacks: Sequence[Callback],
        options: FitOptions,
        *,
        schedule: Schedule | None = None,
        resumption: resume.Resumption | None = None,
        choose_hooks: Callable[["Run", list[hooks.Hook]], list[hooks.Hook]] = lambda _, usual: usual,
    ) -> None:
        self.context, self.source, self.callbacks, self.options = context, source, callbacks, options
        self.state = state_of(context)
        self._schedule = schedule or Schedule(self.state, source)
        self._resumption, self._choose_hooks = resumption or resume.Resumption(self.state), choose_hooks
        self.results: dict[str, Any] = {}
        self._unreported: list[dict[str, Any]] = []
        self._signal = 0

    def steps(self) -> Iterator[dict[str, Any]]:
        with signals.deferred(), contextlib.ExitStack() as stack:
            stack.callback(self.source.close)
            stored = self._choose_start()
            if stored and self.source.leaves_results and self._is_finished(stored):
                return
            self._open(stored, stack)
            self._evaluate_if_due()
            while self._continues():
                epochs = self.source.epochs_done
                yield self._take_step()
                self._carry_out(self._schedule.after_step(self.options, ended_epoch=self.source.epochs_done > epochs))
            self._finish()

    # Before the first step.

    def _choose_start(self) -> Checkpoint | None:
        state, source, asked = self.state, self.source, self.options.latest_checkpoint
        stored = self._resumption.choose(Path(local_path(asked)) if asked else None)
        source.start(stored)
        self.options = source.complete(self.options)
        self._total_epochs = startup.plan_run(state, source, self.options, resumes=stored is not None)
        self.options = self.options.for_length(state.total_steps)
        for callback in self.callbacks:
            if isinstance(callback, EarlyStopping):
                callback.agree_with(self.options)
        self._judged_by = resume.judged_by(source, self.options)
        self._evaluation_change = stored and resume.evaluation_change(stored, state, self._judged_by)
        if stored:
            resume.check_same_run(stored, state, source, self._resumption.start_afresh)
        source.before_weights_load(stored)
        return stored

    def _is_finished(self, stored: Checkpoint) -> bool:
        state, folder = self.state, self.state.folder
        finished = {"step": stored.step, "length": [state.total_steps, self._total_epochs]}
        if stored.path.resolve().parent != folder.path.resolve() or folder.record.get("finished") != finished:
            return False
        if change := self._evaluation_change or (self.source.evaluates and resume.generation_change(state)):
            raise UsageError(
                f"The run in {folder.path} is finished, and {change} since. To score its model anew, give it as "
                "--model_name_or_path with --do_train false. To train again, choose another --output_dir."
            )
        written, asked = (each.get("model", {}).get("dtype", "float32") for each in (folder.record, state.description))
        if written != asked:
            raise UsageError(
                f"The run in {folder.path} finished with --dtype {written}. Keep that, and for a model of another "
                f"type run `truestep export {folder.path} --output_dir NEW --dtype TYPE`."
            )
        state.step, state.progress = stored.step, Progress.at_the_end(stored, folder.record)
        if self.options.load_best_model_at_end and state.progress.best_step not in (None, folder.record["final_step"]):
            best = format.folder_name(state.progress.best_step or 0)
            raise UsageError(f"The run in {folder.path} finished without loading its best model. Export its {best}.")
        final = self._take_final(folder.record["final_step"], stored)
        if final is stored:
            self._load(stored)
        missing = folder.on_chief(lambda: [name for name in folder.files.model if not (folder.path / name).exists()])
        if missing:
            final_model.write_model(state, final, only_missing=True)
        done = f"Wrote its missing {', '.join(missing)} again." if missing else "Nothing to do."
        if folder.uploads:
            folder.uploads.begin(self.options.save_total_limit)
        state.notice(f"The run in {folder.path} is already finished, at step {stored.step}. {done}")
        return True

    def _open(self, stored: Checkpoint | None, stack: contextlib.ExitStack) -> None:
        state, options, folder = self.state, self.options, self.state.folder
        state.rewind()
        self.checkpoints = CheckpointManager(self.context, self.source, self.callbacks, options.save_total_limit)
        if stored:
            self.checkpoints.restore(stored, same_evaluation=not self._evaluation_change)
        else:
            state.progress.evaluation_due = options.step_zero_validation
        self._resumption.after_restore(stored)
        if self._evaluation_change:
            state.notice(f"As {self._evaluation_change}, earlier evaluations no longer count towards the best.")
        state.progress.judged_by = self._judged_by
        startup.begin(state, self.source, stored, options)
        trackers = open_trackers(state.report_to, folder, state.step, state.notice)
        own_folder = folder.path if state.ranks.is_chief else None
        self.log = MetricsLog(own_folder, state.step, state.progress.evaluated_step, trackers)
        stack.callback(self.log.close)
        if stored:
            self.log.event(state.step, "resume", layout=folder.record["layout"])
        stack.push(self._close)
        self.hooks = self._choose_hooks(self, self._usual_hooks())
        for hook in self.hooks:
            stack.enter_context(hook.active())

    def _usual_hooks(self) -> list[hooks.Hook]:
        state, options = self.state, self.options
        return [
            hooks.Timing(state),
            hooks.CompileTuning(state),
            hooks.Logging(state, self.log),
            hooks.Displaying(state),
            *([hooks.Profiling(state)] if options.profiling_enabled and state.steps_left else []),
            hooks.SkippedSteps(state, self.source, self._fail),
            hooks.BestAndPlateau(state, self.source, options),
            Watchdog(state),
            hooks.UserCallbacks(self.context, self.callbacks),
        ]

    # One step, and what comes between steps.

    def _continues(self) -> bool:
        self._agree()
        if self._signal:
            self._interrupt()
        ran_out = self._total_epochs is not None and self.source.epochs_done >= self._total_epochs
        is_stopped = self._schedule.stops() or self.state.progress.stopped_early
        return self.state.steps_left > 0 and not ran_out and not is_stopped

    def _agree(self) -> None:
        """Shares signals, requests to stop and the state of a save, so that all ranks act on them at one step."""
        own = [signals.received(), self.state.stop_requested, self.checkpoints.busy]
        received, stop_requested, still_saving = self.state.ranks.max(own)
        self._signal = int(received)
        self.state.progress.stopped_early |= bool(stop_requested)
        if not still_saving:
            self.checkpoints.wait()
            self.checkpoints.prune()

    def _take_step(self) -> dict[str, Any]:
        step = self.state.step + 1
        for hook in self.hooks:
            hook.before_step()
        try:
            metrics = {"step": step} | self.source.train_step(step)
        except Exception:
            # On a GPU, Ctrl-C also reaches the compiler's processes, and fails the step.
            if self.state.ranks.size == 1 and signals.received() and self.source.undo_step():
                self._signal = signals.received()
                self._interrupt()
            raise
        self.state.step = step
        self._unreported.append(metrics)
        for hook in self.hooks:
            hook.after_step(metrics)
        return dict(metrics)

    def _carry_out(self, actions: Iterator[Action]) -> None:
        methods = {Action.REPORT: self._report, Action.EVALUATE: self._evaluate_if_due, Action.SAVE: self._save}
        for action in actions:
            methods[action]()

    def _report(self) -> None:
        lines, self._unreported = self._unreported, []
        if lines:
            means = period_summary(lines) | self.state.reducers.report() | {"steps": len(lines)}
            for hook in self.hooks:
                hook.after_report(means)

    def _evaluate_if_due(self) -> None:
        state, options, policy = self.state, self.options, self.options.checkpoint_policy
        if not state.progress.evaluation_due or (metrics := self.source.evaluate(one_batch=options.test_mode)) is None:
            return
        for hook in self.hooks:
            hook.after_evaluation(metrics)
        is_best = state.progress.best_step == state.step
        is_wanted = policy == "all" or (policy == "best" and is_best)
        if (is_wanted and state.step) or (is_best and options.load_best_model_at_end):
            self._save()

    def _save(self) -> None:
        self._agree()  # a request to stop belongs to the state that is saved
        if self.checkpoints.saved_step == self.state.step:
            return
        for hook in self.hooks:
            hook.before_save()
        self.checkpoints.save(self.log)
        for hook in self.hooks:
            hook.after_save()

    # The end.

    def _interrupt(self) -> NoReturn:
        step, folder, name = self.state.step, self.state.folder, signal.Signals(self._signal).name
        self._report()
        self.checkpoints.save(self.log)
        self.checkpoints.wait()
        self.checkpoints.prune(at_end=self.state.progress.good_step == step)
        self.log.event(step, "stop", signal=name)
        folder.on_chief(lambda: folder.update_record(status="stopped"))
        saved = f"Stopped by {name} at step {step}, and saved {self.checkpoints.path(step)}."
        raise Interrupted(f"{saved} Run the same command to resume.", self._signal)

    def _finish(self) -> None:
        state, checkpoints, progress = self.state, self.checkpoints, self.state.progress
        state.tuner.finish()
        self._carry_out(self._schedule.at_end(self.options))
        if progress.evaluation_due:
            self._interrupt()
        checkpoints.wait()
        takes_best = self.options.load_best_model_at_end and progress.best_step not in (None, state.step)
        if divergence := self._divergence():
            if self.source.leaves_results and not takes_best:
                self._fail(divergence)
            state.notice(f"Warning: {divergence}")
        final_step = progress.best_step if takes_best and progress.best_step is not None else state.step
        if not self.source.leaves_results:
            if takes_best:
                self._resumption.load_best(checkpoints.path(final_step))
            self._close_record(final_step)
            return
        final = self._take_final(final_step, state.folder.on_chief(self._last_checkpoint))
        if takes_best:
            state.notice(
                f"The final model is that of step {final.step}, which had the best {self.options.best_metric}."
            )
        final_model.write_model(state, final)
        self._close_record(final.step)
        if number := int(state.ranks.max([signals.received()])[0]):
            stopped = f"Stopped by {signal.Signals(number).name} after the last step"
            raise Interrupted(
                f"{stopped}. The model is in {state.folder.path}. Run the same command to finish.", number
            )

    def _last_checkpoint(self) -> Checkpoint:
        """Opens the last checkpoint and reads its state, so that it can be sent to ranks that cannot see it."""
        last = Checkpoint(self.checkpoints.path(self.state.step))
        assert last.step == self.state.step
        return last

    def _close_record(self, final_step: int) -> None:
        state = self.state
        self.checkpoints.prune(at_end=True)

        def close_record() -> dict[str, Any]:
            if self.results and self.source.evaluates:
                state.folder.write(EVAL_RESULTS, finite_or_null(self.results))
            finished = {"step": state.step, "length": [state.total_steps, self._total_epochs]}
            if (last := self.checkpoints.path(state.step)).exists() and Progress.of(Checkpoint(last)).evaluation_due:
                state.folder.record[FINAL_PROGRESS] = encode(dataclasses.asdict(state.progress), "the loop")
            state.folder.update_record(status="finished", finished=finished, final_step=final_step)
            return state.folder.record

        state.folder.record = state.folder.on_chief(close_record)

    def _divergence(self) -> str | None:
        """Says how the run has diverged, if it has. One bad last step is excused by a finite evaluation after it."""
        step, progress = self.state.step, self.state.progress
        loss = progress.evaluation.get("eval_loss") if progress.evaluated_step == step else None
        if step - progress.good_step > (loss is not None and progress.good_step > 0):
            return f"The loss or its gradient was not finite in any step after step {progress.good_step}."
        return None if loss is None or math.isfinite(loss) else f"The evaluation's loss is {loss} at step {step}."

    def _fail(self, cause: str) -> NoReturn:
        folder = self.state.folder
        self.checkpoints.wait()
        folder.on_chief(lambda: folder.update_record(status="failed"))
        good = [path for step, path in folder.checkpoints().items() if step < self.state.progress.good_step]
        kept = f" The last checkpoint that a finite step was taken from is {good[-1]}." if good else ""
        raise TruestepError(
            f"{cause} Look for NaN in the data, lower the learning rate, or use a wider precision.{kept}"
        )

    def _take_final(self, step: int, last: Checkpoint) -> Checkpoint:
        """Leaves a script with the run's final model and its results, which may be an earlier step's."""
        progress = self.state.progress
        self.results = progress.evaluation if step == last.step else progress.best_evaluation
        if step == last.step:
            return last
        self._load(final := final_model.checkpoint_of_step(step, last.path, progress, self.state))
        return final

    def _load(self, stored: Checkpoint) -> None:
        self.source.load(stored, decode(stored.state["source"]))

    def _close(self, kind: type[BaseException] | None, error: BaseException | None, *_: object) -> None:
        for callback in self.callbacks:
            callback.on_end(self.context)
        # After another error a save in progress is given up, since a rank that it waits for may be gone.
        are_all_here = self.state.ranks.size == 1 or getattr(error, "on_all_ranks", False)
        if kind in (None, GeneratorExit, Interrupted) or are_all_here:
            self.checkpoints.close()
