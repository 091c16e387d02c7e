"""transformers' callbacks in the one loop: they hear of its events, and decide when it logs, evaluates and saves."""

import contextlib
import dataclasses
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import ExportableState
from typing_extensions import override

from truestep.checkpoint import format
from truestep.config.recipe import OPTIMIZER_FIELDS, SCHEDULE_FIELDS
from truestep.hf import internals
from truestep.hf.resume import ScriptResumption, TrainerStateKeeper
from truestep.hf.steps import ScriptSteps, tell
from truestep.loop import hooks
from truestep.loop.context import Context, state_of
from truestep.loop.options import FitOptions
from truestep.loop.run import Run
from truestep.loop.schedule import Action, Schedule
from truestep.loop.state import LoopState
from truestep.loop.watchdog import Watchdog

_FLAGS = [field.name for field in dataclasses.fields(TrainerControl)]


def configure_run(
    trainer: Any, context: Context, source: ScriptSteps, resume: str | Path | bool | None
) -> tuple[Run, "CallbackEvents"]:
    args, state = trainer.args, state_of(context)
    best = args.metric_for_best_model if source.evaluates else None
    options = FitOptions(
        checkpoint_policy="best" if best and args.save_strategy == "best" else "none",
        save_total_limit=max(args.save_total_limit or 0, 0) or None,
        metric_for_best_model=best,
        greater_is_better=args.greater_is_better,
        load_best_model_at_end=args.load_best_model_at_end and source.evaluates,
    )
    state.recipe_fields_used.update(
        OPTIMIZER_FIELDS, SCHEDULE_FIELDS, ["label_smoothing_factor", "neftune_noise_alpha"]
    )
    events = CallbackEvents(trainer, state, source)
    run = Run(
        context,
        source,
        [events.keeper],
        options,
        schedule=CallbackSchedule(trainer, events),
        resumption=ScriptResumption(trainer, source, events.keeper, options.best_metric, resume),
        choose_hooks=events.joining,
    )
    return run, events


class CallbackEvents(hooks.Hook):
    """Keeps `trainer.state` up to date, and calls the callbacks as transformers' own loop does."""

    def __init__(self, trainer: Any, state: LoopState, source: ScriptSteps) -> None:
        self.state, self.source, self.keeper, self._trainer = state, source, TrainerStateKeeper(trainer), trainer
        self.is_in_epoch = False
        self.latest: dict[str, Any] = {}  # the last step's metrics
        self.losses: list[float] = []  # of the steps in this call of `train`

    def joining(self, run: Run, usual: list[hooks.Hook]) -> list[hooks.Hook]:
        """Chooses the run's hooks. Callbacks show the progress, and a lone process may sit in a debugger, unwatched."""
        self.run, unwanted = run, (hooks.Displaying, *([Watchdog] if self.state.ranks.size == 1 else []))
        return [*(hook for hook in usual if not isinstance(hook, unwanted)), self]

    @override
    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        try:
            self._begin()
            yield
        finally:
            if self.state.ranks.size == 1:  # after an error too, the last checkpoint gets its model
                self.run.checkpoints.wait()

    @override
    def before_step(self) -> None:
        if not self.is_in_epoch:
            self.is_in_epoch = True
            tell(self._trainer, "on_epoch_begin")
        tell(self._trainer, "on_step_begin")
        per_epoch = self.source.steps_per_epoch or self._trainer.state.max_steps
        self._epoch_after_step = self.source.epochs_done + (self.source.examples.position + 1) / per_epoch

    @override
    def after_step(self, metrics: hooks.Metrics) -> None:
        trainer, state, inputs = self._trainer, self._trainer.state, self.source.trial.inputs_seen
        self.latest, state.global_step, state.epoch = metrics, self.state.step, self._epoch_after_step
        state.total_flos += float(self._flops_an_input * inputs)
        state.num_input_tokens_seen += inputs * (trainer.args.include_num_input_tokens_seen != "no")
        if math.isfinite(metrics["loss"]) or not trainer.args.logging_nan_inf_filter:
            self.keeper.unlogged.append(metrics["loss"])
            self.losses.append(metrics["loss"])
        tell(trainer, "on_step_end")

    @override
    def after_evaluation(self, metrics: hooks.Metrics) -> None:
        self._note_state()

    @override
    def before_save(self) -> None:
        self._note_state(saving=True)

    @override
    def after_save(self) -> None:
        trainer = self._trainer
        listens = any(map(_hears_of_saves, trainer.callback_handler.callbacks))
        if self.state.ranks.max([listens or internals.saves_its_own_way(trainer)])[0]:
            self.run.checkpoints.wait()  # otherwise the checkpoint is written while training goes on
        tell(trainer, "on_save")

    def _note_state(self, *, saving: bool = False) -> None:
        state, progress = self._trainer.state, self.state.progress
        for each in (*self._stateful_callbacks(), self._trainer.control):
            state.stateful_callbacks[type(each).__name__] = each.state()
        if (step := progress.best_step) is not None:
            state.best_global_step, state.best_metric = step, progress.best_evaluation[self.run.options.best_metric]
            path = progress.best_path or str(Path(self._trainer.args.output_dir, format.folder_name(step)))
            if (saving and step == self.state.step) or Path(path).exists():
                state.best_model_checkpoint = path

    def _begin(self) -> None:
        trainer, args, total = self._trainer, self._trainer.args, self.state.total_steps
        assert total is not None
        state = trainer.state = self.keeper.restored or TrainerState()
        for callback in self._stateful_callbacks():
            stored = state.stateful_callbacks.get(type(callback).__name__, {})
            vars(callback).update((stored[-1] if isinstance(stored, list) else stored).get("attributes", {}))
        state.train_batch_size, per_epoch = args.train_batch_size, self.source.steps_per_epoch
        state.compute_steps(args, total)
        epochs, trial = math.ceil(total / per_epoch) if per_epoch else sys.maxsize, internals.trial_of(trainer)
        state.is_hyper_param_search = trial is not None
        state.init_training_references(trainer, total, epochs, trial)
        self.first_step, self.started = self.state.step, time.time()
        count = getattr(trainer.model, "num_parameters", None)
        self._flops_an_input = 6 * count(exclude_embeddings=True) if count else 0
        internals.note_start(trainer)
        for name in ("model", "optimizer", "lr_scheduler"):
            setattr(trainer.callback_handler, name, getattr(trainer, name))
        trainer.control = TrainerControl()
        tell(trainer, "on_train_begin")
        if args.eval_on_start and (metrics := self.source.evaluate(one_batch=False)) and not self.state.step:
            self.run.log.add({"step": 0} | metrics)

    def _stateful_callbacks(self) -> list[Any]:
        return [each for each in self._trainer.callback_handler.callbacks if isinstance(each, ExportableState)]


class CallbackSchedule(Schedule):
    """Does what the callbacks have asked for in `trainer.control`."""

    source: ScriptSteps

    def __init__(self, trainer: Any, events: CallbackEvents) -> None:
        super().__init__(events.state, events.source)
        self._trainer, self._events = trainer, events

    @override
    def after_step(self, options: FitOptions, *, ended_epoch: bool) -> Iterator[Action]:
        yield Action.REPORT
        yield from self._obey()
        control, was_cut_short = self._trainer.control, self.state.progress.evaluation_due
        if (ended_epoch or control.should_epoch_stop or control.should_training_stop) and not was_cut_short:
            if control.should_epoch_stop and not ended_epoch:
                self.source.go_to(self.source.epochs_done + 1)
            self._events.is_in_epoch = False
            tell(self._trainer, "on_epoch_end")
            yield from self._obey()

    @override
    def stops(self) -> bool:
        self._agree()
        trainer = self._trainer
        return self.source.epochs_done >= trainer.state.num_train_epochs or trainer.control.should_training_stop

    @override
    def at_end(self, options: FitOptions) -> Iterator[Action]:
        """If the best checkpoint is gone, the run is going to fail, and its last step must not be lost with it."""
        progress = self.state.progress
        if options.load_best_model_at_end and (step := progress.best_step) is not None:
            path = Path(progress.best_path or self.state.folder.path / format.folder_name(step))
            self._events.run.checkpoints.wait()
            if self.state.ranks.max([not path.exists()])[0]:
                yield Action.SAVE

    def _obey(self) -> Iterator[Action]:
        trainer, events, progress = self._trainer, self._events, self.state.progress
        self._agree()
        if trainer.control.should_log and (losses := events.keeper.unlogged):
            events.keeper.unlogged = []
            figures = {name: events.latest[name] for name in ("grad_norm", "learning_rate")}
            trainer.log({"loss": sum(losses) / len(losses)} | figures, events.started)
        progress.evaluation_due = trainer.control.should_evaluate and self.source.evaluates
        if progress.evaluation_due:
            yield Action.EVALUATE
            self._agree()
        if trainer.control.should_save and not progress.evaluation_due:
            yield Action.SAVE
            trainer.control.should_save = False

    def _agree(self) -> None:
        """A callback may set a flag on one rank only."""
        control = self._trainer.control
        for name, value in zip(_FLAGS, self.state.ranks.max([getattr(control, name) for name in _FLAGS]), strict=True):
            setattr(control, name, bool(value))


def _hears_of_saves(callback: Any) -> bool:
    return getattr(callback.on_save, "__func__", None) is not TrainerCallback.on_save
