"""The one loop, with transformers' callbacks deciding when it logs, evaluates, saves and stops."""

import contextlib
import dataclasses
import json
import math
import re
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import ExportableState
from typing_extensions import override

from truestep.checkpoint import format
from truestep.checkpoint.discovery import candidates, first_valid
from truestep.checkpoint.reader import Checkpoint
from truestep.checkpoint.writer import claim_files
from truestep.config.recipe import OPTIMIZER_FIELDS, SCHEDULE_FIELDS
from truestep.config.units import Batch
from truestep.errors import UsageError
from truestep.hf import internals
from truestep.hf.steps import ScriptSteps, tell
from truestep.hf.takeover import TransformersCheckpoint
from truestep.launch.environment import is_restart
from truestep.loop import hooks
from truestep.loop.callbacks import Callback
from truestep.loop.context import Context, state_of
from truestep.loop.options import FitOptions
from truestep.loop.run import Run
from truestep.loop.watchdog import Watchdog

_FLAGS = [field.name for field in dataclasses.fields(TrainerControl)]
_START_AFRESH = re.compile(r"(?:choose another --output_dir, or )?start afresh with --overwrite_output_dir")


class TrainerStateKeeper(Callback):
    """Keeps transformers' state in checkpoints, and makes each one a folder that `from_pretrained` loads."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.unlogged: list[float] = []  # the steps' losses since the last line
        self.restored: TrainerState | None = None

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"state": json.dumps(dataclasses.asdict(self._trainer.state)), "unlogged": self.unlogged}

    @override
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restored, self.unlogged = TrainerState(**json.loads(state["state"])), list(state["unlogged"])

    @override
    def on_checkpoint(self, context: Context, path: Path) -> None:
        state = state_of(context)
        staged = state.folder.path / ".model.partial"

        def add_model() -> None:
            shutil.rmtree(staged, ignore_errors=True)
            with internals.building_whole_models():
                state.libraries.export(Checkpoint(path), "model", staged, state.final_dtype)
            for file in list(staged.iterdir()):
                file.replace(path / file.name)
            staged.rmdir()

        if internals.saves_its_own_way(self._trainer):
            internals.save_for_checkpoint(self._trainer, path)
        else:
            state.folder.on_chief(add_model)
        state.folder.on_chief(lambda: claim_files(path))
        if self._trainer.args.push_to_hub:
            internals.push_checkpoint(self._trainer, path)


class ControlledRun(Run):
    source: ScriptSteps

    def __init__(self, trainer: Any, context: Context, source: ScriptSteps, resume: str | Path | bool | None) -> None:
        args = trainer.args
        self._trainer, self._keeper, self._resume = trainer, TrainerStateKeeper(trainer), resume
        self._taken_over: TransformersCheckpoint | None = None
        self._is_in_epoch = False
        self._latest: dict[str, Any] = {}
        self.losses: list[float] = []  # of this call's steps
        best = args.metric_for_best_model if source.evaluates else None
        options = FitOptions(
            max_length=None,
            checkpoint_period=None,
            validation_period=None,
            reporting_period=Batch(1),
            checkpoint_policy="best" if best and args.save_strategy == "best" else "none",
            latest_checkpoint=None,
            step_zero_validation=False,
            test_mode=False,
            profiling_enabled=False,
            save_total_limit=max(args.save_total_limit or 0, 0) or None,
            metric_for_best_model=best,
            greater_is_better=args.greater_is_better,
            load_best_model_at_end=args.load_best_model_at_end and source.evaluates,
        )
        super().__init__(context, source, [self._keeper], options)
        self.state.recipe_fields_used.update(OPTIMIZER_FIELDS, SCHEDULE_FIELDS, ["label_smoothing_factor"])

    # Before the first step.

    @override
    def _choose_start(self) -> Checkpoint | None:
        try:
            return super()._choose_start()
        except UsageError as error:
            raise UsageError(_START_AFRESH.sub("call train() without resume_from_checkpoint", str(error))) from None

    @override
    def _choose_checkpoint(self, asked: Path | None) -> Checkpoint | None:
        folder, resume = self.state.folder, self._resume
        if is_restart() and folder.on_chief(lambda: bool(format.own_checkpoints(folder.path))):
            resume = True
        if not resume:
            return None
        if resume is True and not folder.checkpoints():
            raise UsageError(f"No valid checkpoint found in output directory ({folder.path}).")
        paths = folder.on_chief(lambda: candidates(folder.path if resume is True else Path(resume).absolute()))
        if format.is_from_hf_trainer(paths[0]):
            self._taken_over = TransformersCheckpoint(paths[0])
            return None
        return first_valid(paths, self.state.notice, self.state.ranks)

    @override
    def _is_finished(self, stored: Checkpoint) -> bool:
        return False  # as in transformers, the run is loaded and takes no step

    @override
    def _start_from(self, stored: Checkpoint | None) -> None:
        super()._start_from(stored)
        if self._taken_over:
            self._take_over(self._taken_over)
        if stored is None or stored.path.resolve().parent != self.state.folder.path.resolve():
            self.state.folder.make_way()  # type: ignore[attr-defined]

    def _take_over(self, theirs: TransformersCheckpoint) -> None:
        state, stored, per_epoch = self.state, theirs.state, self.source.steps_per_epoch
        step = stored.global_step
        if per_epoch and stored.epoch and abs(step / stored.epoch - per_epoch) >= 1:
            raise UsageError(
                f"An epoch had {round(step / stored.epoch)} steps in {theirs.path}, and has {per_epoch} here. Keep the "
                "data, and the product of the processes, per_device_train_batch_size and gradient_accumulation_steps."
            )
        lost = theirs.load(self._trainer.session.engine, self._trainer.session.parameter_groups)
        self.source.go_to(*(divmod(step, per_epoch) if per_epoch else _place_in_stream(stored)))
        state.step = state.progress.good_step = step
        self._keeper.restored = stored
        if stored.best_model_checkpoint and stored.best_metric is not None:
            best = theirs.path.with_name(Path(stored.best_model_checkpoint).name)
            state.progress.best_step, state.progress.best_path = stored.best_global_step, str(best)
            state.progress.best_evaluation = {self.options.best_metric: stored.best_metric}
        state.notice(f"Resuming from {theirs.path}, which transformers wrote. Not carried over: {'; '.join(lost)}.")

    @override
    def _make_hooks(self) -> list[hooks.Hook]:
        """The script's callbacks show the progress. One process cannot wait for another, and may sit in a debugger."""
        unwanted = (hooks.Displaying, *([Watchdog] if self.state.ranks.size == 1 else []))
        return [hook for hook in super()._make_hooks() if not isinstance(hook, unwanted)]

    @override
    def _open(self, stored: Checkpoint | None, stack: contextlib.ExitStack) -> None:
        super()._open(stored, stack)
        trainer, args, total = self._trainer, self._trainer.args, self.state.total_steps
        assert total is not None
        state = trainer.state = self._keeper.restored or TrainerState()
        self._restore_callbacks(state)
        state.train_batch_size, per_epoch = args.train_batch_size, self.source.steps_per_epoch
        state.compute_steps(args, total)
        state.init_training_references(trainer, total, math.ceil(total / per_epoch) if per_epoch else sys.maxsize, None)
        self.first_step, self.started = self.state.step, time.time()
        count = getattr(trainer.model, "num_parameters", None)
        self._flops_an_input = 6 * count(exclude_embeddings=True) if count else 0
        internals.note_start(trainer)
        for name in ("model", "optimizer", "lr_scheduler"):
            setattr(trainer.callback_handler, name, getattr(trainer, name))
        trainer.control = TrainerControl()
        tell(trainer, "on_train_begin")
        if args.eval_on_start and (metrics := self.source.evaluate(one_batch=False)) and not self.state.step:
            self.log.add({"step": 0} | metrics)

    def _restore_callbacks(self, state: TrainerState) -> None:
        for callback in self._stateful_callbacks():
            stored = state.stateful_callbacks.get(type(callback).__name__, {})
            vars(callback).update((stored[-1] if isinstance(stored, list) else stored).get("attributes", {}))

    def _stateful_callbacks(self) -> list[Any]:
        return [each for each in self._trainer.callback_handler.callbacks if isinstance(each, ExportableState)]

    # One step, and what comes between steps.

    @override
    def _continues(self) -> bool:
        trainer = self._trainer
        self._agree_on_control()
        is_over = self.source.epochs_done >= trainer.state.num_train_epochs or trainer.control.should_training_stop
        return super()._continues() and not is_over

    @override
    def _take_step(self) -> dict[str, Any]:
        trainer = self._trainer
        if not self._is_in_epoch:
            self._is_in_epoch = True
            tell(trainer, "on_epoch_begin")
        tell(trainer, "on_step_begin")
        epoch, position = self.source.epochs_done, self.source.position + 1
        metrics = self._latest = super()._take_step()
        state, inputs = trainer.state, self.source.trial.inputs_seen
        state.global_step, state.epoch = (
            self.state.step,
            epoch + position / (self.source.steps_per_epoch or state.max_steps),
        )
        state.total_flos += float(self._flops_an_input * inputs)
        state.num_input_tokens_seen += inputs * (trainer.args.include_num_input_tokens_seen != "no")
        if math.isfinite(metrics["loss"]) or not trainer.args.logging_nan_inf_filter:
            self._keeper.unlogged.append(metrics["loss"])
            self.losses.append(metrics["loss"])
        self._unreported.clear()
        tell(trainer, "on_step_end")
        return metrics

    @override
    def _do_what_is_due(self) -> None:
        self._obey_control()
        control = self._trainer.control
        if self._ended_epoch or control.should_epoch_stop or control.should_training_stop:
            if control.should_epoch_stop and not self._ended_epoch:
                self.source.go_to(self.source.epochs_done + 1)
            self._is_in_epoch = False
            tell(self._trainer, "on_epoch_end")
            self._obey_control()

    def _obey_control(self) -> None:
        trainer, progress = self._trainer, self.state.progress
        self._agree_on_control()
        if trainer.control.should_log and (losses := self._keeper.unlogged):
            self._keeper.unlogged = []
            figures = {name: self._latest[name] for name in ("grad_norm", "learning_rate")}
            trainer.log({"loss": sum(losses) / len(losses)} | figures, self.started)
        progress.evaluation_due = trainer.control.should_evaluate and self.source.evaluates
        self._evaluate_if_due()
        if progress.evaluation_due:  # a signal has cut it short
            self._agree()
            self._interrupt()
        if trainer.control.should_save:
            self._save()

    @override
    def _evaluate_if_due(self) -> None:
        if self.state.progress.evaluation_due:
            super()._evaluate_if_due()
            self._agree_on_control()
            self._note_state()

    def _agree_on_control(self) -> None:
        """A callback may set a flag on one rank only."""
        control = self._trainer.control
        for name, value in zip(_FLAGS, self.state.ranks.max([getattr(control, name) for name in _FLAGS]), strict=True):
            setattr(control, name, bool(value))

    def _note_state(self, *, saving: bool = False) -> None:
        state, progress = self._trainer.state, self.state.progress
        for each in (*self._stateful_callbacks(), self._trainer.control):
            state.stateful_callbacks[type(each).__name__] = each.state()
        if (step := progress.best_step) is not None:
            state.best_global_step, state.best_metric = step, progress.best_evaluation[self.options.best_metric]
            path = progress.best_path or str(Path(self._trainer.args.output_dir, format.folder_name(step)))
            if (saving and step == self.state.step) or Path(path).exists():
                state.best_model_checkpoint = path

    @override
    def _save(self) -> None:
        trainer = self._trainer
        if self.checkpoints.saved_step == self.state.step:
            trainer.control.should_save = False
            return
        self._note_state(saving=True)
        super()._save()
        # Otherwise the checkpoint is written while training goes on.
        is_awaited = internals.saves_its_own_way(trainer) or any(
            map(_hears_of_saves, trainer.callback_handler.callbacks)
        )
        if self.state.ranks.max([is_awaited])[0]:
            self.checkpoints.wait()
        tell(trainer, "on_save")

    # The end.

    @override
    def _finish(self) -> None:
        state, progress = self.state, self.state.progress
        state.tuner.finish()
        self.checkpoints.wait()
        if divergence := self._divergence():
            state.notice(f"Warning: {divergence}")
        final_step = state.step
        if self.options.load_best_model_at_end and progress.best_step not in (None, state.step):
            final_step = self._load_best()
        self._close_record(final_step)

    @override
    def _close(self, kind: type[BaseException] | None, *others: object) -> None:
        if self.state.ranks.size == 1:  # after an error too, the last checkpoint gets its model
            self.checkpoints.wait()
        super()._close(kind, *others)

    def _load_best(self) -> int:
        progress = self.state.progress
        assert progress.best_step is not None
        path = Path(progress.best_path or self.checkpoints.path(progress.best_step))
        if not path.exists():
            self._save()
            self.checkpoints.wait()
            raise UsageError(
                f"The best checkpoint, {path}, is gone. Restore it, or take the last step's model with "
                "load_best_model_at_end=False. Then call train(resume_from_checkpoint=True)."
            )
        if format.is_from_hf_trainer(path):
            TransformersCheckpoint(path).load(self._trainer.session.engine, None)
        else:
            self._load(first_valid([path], self.state.notice, self.state.ranks))
        return progress.best_step


def _hears_of_saves(callback: Any) -> bool:
    return getattr(callback.on_save, "__func__", None) is not TrainerCallback.on_save


def _place_in_stream(stored: TrainerState) -> tuple[int, int]:
    """transformers counts a step of a stream as the run's length's part of an epoch."""
    epoch = max(math.ceil(stored.epoch) - 1, 0)
    return epoch, round((stored.epoch - epoch) * stored.max_steps)
