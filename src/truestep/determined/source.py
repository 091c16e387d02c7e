"""The steps of a `DeepSpeedTrial`: calls of its `train_batch`, on its own loader."""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from typing_extensions import override

from truestep.checkpoint.engine_state import Saveable
from truestep.checkpoint.reader import Checkpoint
from truestep.determined import settings
from truestep.determined.callbacks import Hooks
from truestep.determined.context import DeepSpeedTrialContext, trial_state_of
from truestep.determined.feeds import TrainingFeed
from truestep.determined.metrics import detached, scalars
from truestep.determined.storage import Storage
from truestep.determined.trial import DeepSpeedTrial
from truestep.determined.validation import Validation
from truestep.engines.agreement import failing_together
from truestep.errors import TrialError
from truestep.loop.means import means_by_name
from truestep.loop.options import FitOptions
from truestep.loop.steps.planned import step_source
from truestep.loop.steps.source import StepSource

# A trial's metric of such a name gets the prefix train_ in the log.
_LOOP_NAMES = ("step", "steps", "epoch", "examples", "seconds", "skipped", "peak_memory_bytes")


@step_source.register(DeepSpeedTrial)
class TrialSteps(StepSource):
    skips_by_design = True

    def __init__(self, trial: DeepSpeedTrial, context: DeepSpeedTrialContext) -> None:
        self._hooks = hooks = Hooks(trial.build_callbacks())
        self._trial, self._context, self._own, self.callbacks = trial, context, trial_state_of(context), [hooks]
        self._own.first("fit")
        self._evaluates_whole = type(trial).evaluate_full_dataset is not DeepSpeedTrial.evaluate_full_dataset
        self._storage = Storage(trial, context, hooks)
        self._cleanup = contextlib.ExitStack()
        self._steps_done, self._furthest = 0, (0, 0)
        self._profiler: Any = None  # the trial's, once it has been started

    @override
    def start(self, stored: Checkpoint | None) -> None:
        from truestep.engines.zero.gradient_isolation import guarding_against_leaks

        context = self._context
        settings.refuse_unused(context)
        if stored:
            self._storage.check(stored)
        self._steps_done = self._own.initial_batch = self._own.batch_index = stored.step if stored else 0
        for callback in self._hooks.named.values():
            callback.on_trial_startup(self._steps_done, str(stored.path) if stored else None)
            self._cleanup.callback(callback.on_trial_shutdown)
        self._feed = TrainingFeed(self._trial, context, resumes=stored is not None)
        self._cleanup.callback(self._feed.close)
        if stored and self._feed.examples is None:
            context.notice("The trial's own loader is not skipped on a resume. It can ask `get_initial_batch()`.")
        # Kept on a resume, since another micro-batch size can round it differently.
        self.steps_per_epoch = stored.state["source"]["steps_per_epoch"] if stored else self._feed.steps_per_epoch
        self._own.steps_per_epoch = self.steps_per_epoch
        self.global_batch_size = context.get_global_batch_size()
        self._own.loop.description |= settings.describe(context)
        self._trained = [engine for engine in self._own.engines.values() if engine.trains]
        if not self._own.loop.engines:  # the trial compiles its own engines, if it wants to
            self._own.loop.compiler.backend = None
        self._cleanup.enter_context(guarding_against_leaks(self._trained))
        for engine in self._trained:
            engine.deepspeed.train()

    @override
    def complete(self, options: FitOptions) -> FitOptions:
        return settings.complete_options(options, self._context, evaluates=self.evaluates)

    @functools.cached_property
    def _validation(self) -> Validation:
        return Validation(self._trial, self._context, self._hooks, whole=self._evaluates_whole)

    @property
    @override
    def evaluates(self) -> bool:  # type: ignore[override]
        return self._validation.feed.exists or self._evaluates_whole

    @property
    @override
    def engines(self) -> Mapping[str, Saveable]:
        return self._own.engines

    @property
    @override
    def epochs_done(self) -> int:  # type: ignore[override]
        return self._steps_done // self.steps_per_epoch if self.steps_per_epoch else 0

    @override
    def identity(self) -> dict[str, Any]:
        return {"the number of training examples": self._feed.examples}

    @override
    def train_step(self, step: int) -> dict[str, Any]:
        context = self._context
        self._own.batch_index, self._feed.examples_drawn = step - 1, 0
        self._own.loop.runtime.before_weights_change()
        self._own.seed(step)
        if self._own.profiler is not None and self._profiler is None:
            self._profiler = self._cleanup.enter_context(self._own.profiler)
        if context.is_epoch_start():
            self._hooks.fire("on_training_epoch_start", context.current_train_epoch())
        for engine in self._trained:
            engine.begin_batch()
        results = self._call_trial()
        self._check_boundary()
        metrics = self._gather(results)
        self._steps_done = step
        if self._profiler is not None:
            self._profiler.step()
        if context.is_epoch_end():
            self._hooks.fire("on_training_epoch_end", context.current_train_epoch())
        return {"epoch": step / self.steps_per_epoch if self.steps_per_epoch else 0} | metrics

    @override
    def evaluate(self, *, one_batch: bool) -> dict[str, Any] | None:
        return self._validation.run(one_batch=one_batch)

    @override
    def save(self, user_folder: Path) -> dict[str, Any]:
        state = self._storage.save(user_folder, self._feed.position, self._furthest)
        return state | {"steps_per_epoch": self.steps_per_epoch}

    @override
    def load(self, stored: Checkpoint, state: dict[str, Any]) -> None:
        self._feed.seek(self._storage.load(stored, state))
        self._furthest = state["position"]

    @override
    def close(self) -> None:
        self._cleanup.close()

    def _call_trial(self) -> list[Any]:
        context, results = self._context, []
        is_one_call = context.use_pipeline_parallel or self._own.accumulates_manually
        iterator = None if self._feed.loader is None else self._feed
        for _ in range(1 if is_one_call else context.get_num_micro_batches_per_slot()):
            returned = self._trial.train_batch(iterator, context.current_train_epoch(), context.current_train_batch())
            results.append(detached(returned))
            self._own.loop.runtime.note_progress()
        return results

    def _check_boundary(self) -> None:
        """Refuses an unfinished accumulation, without asking the other ranks, which may be awaiting our gradients."""
        unfinished = [engine for engine in self._trained if not engine.is_at_boundary]
        if unfinished or not any(engine.has_stepped for engine in self._trained):
            engine = (unfinished or [self._own.first("fit")])[0]
            count = engine.deepspeed.gradient_accumulation_steps()
            remedy = "Call its `backward` and `step` once in each call, or `disable_auto_grad_accumulation()`"
            if engine.is_pipeline:
                remedy = "Call the engine's `train_batch`"
            elif self._own.accumulates_manually:
                remedy = f"Call its `backward` and `step` for each of the {count} micro-batches"
            raise TrialError(
                f"`train_batch` ended batch {self._context.current_train_batch()} before {engine.name!r} had finished "
                f"an accumulation of {count}. {remedy}."
            )

    def _gather(self, results: list[Any]) -> dict[str, Any]:
        context, ranks = self._context, self._context.distributed
        with failing_together(ranks):
            own = [scalars(returned, "train_batch", context.notice) for returned in results if self._own.reports]
        shares = ranks.allgather(
            (own, self._own.mpu.data_parallel_rank, self._feed.examples_drawn, self._feed.position)
        )
        means = means_by_name([call for share in shares for call in share[0]])
        self._hooks.unreported.append(means)
        self._furthest = max(position for *_, position in shares)
        examples = {replica: drawn for _, replica, drawn, _ in shares if drawn}
        metrics: dict[str, Any] = {"examples": sum(examples.values())}
        for index, engine in enumerate(self._trained):
            metrics |= {f"{engine.name}_{name}" if index else name: value for name, value in engine.figures().items()}
        if any(engine.was_skipped for engine in self._trained):
            metrics["skipped"] = True
        return metrics | {f"train_{name}" if name in _LOOP_NAMES else name: value for name, value in means.items()}
