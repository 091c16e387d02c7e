"""The step of every `Trial`, a built-in task's and a Trainer script's too. `PlannedSteps.step` has its four stages."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from typing_extensions import override

from truestep.checkpoint import engine_state
from truestep.checkpoint.reader import Checkpoint
from truestep.config.layout import SHORT_ROWS, Layout
from truestep.data.batching.plan import Limits
from truestep.data.batching.seeds import seed_generators
from truestep.data.batching.window import Window
from truestep.data.store.mixture import Mixture
from truestep.engines.base import Engine, evaluating
from truestep.engines.device_traits import traits_of
from truestep.engines.hardware import is_out_of_memory
from truestep.engines.runtime import Update
from truestep.errors import Interrupted, RestartNeeded, TrialError, TruestepError, UsageError
from truestep.loop import signals
from truestep.loop.context import Context, state_of
from truestep.loop.means import means_by_name
from truestep.loop.state import LoopState
from truestep.loop.steps.evaluation import Evaluation, Totals
from truestep.loop.steps.examples import ExampleSource, epoch_size, is_stream
from truestep.loop.steps.planner import Planner
from truestep.loop.steps.preparation import prepare
from truestep.loop.steps.source import StepSource
from truestep.loop.steps.sum_check import SumCheck
from truestep.loop.trial import Trial
from truestep.patching import patched

# On a CPU, matmuls are at full speed by this size, and more only costs memory.
DEFAULT_MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}  # for each rank that shares the micro-batch
EVALUATION_WINDOW = 64  # the examples that each rank gets in one batch of an evaluation


def default_micro_batch_tokens(layout: Layout, device_type: str) -> int:
    return DEFAULT_MICRO_BATCH_TOKENS[device_type] * layout.sequence_parallel_size


@dataclasses.dataclass(frozen=True)
class StepOptions:
    """What differs between kinds of trial. The defaults are those for a trial that a user wrote."""

    planner: Callable[[Planner], Planner] = lambda plain: plain  # may put another planner in the plain one's place
    pads: bool = True  # a micro-batch costs its longest example in every row
    finds_lengths: bool = False  # the planner counts each example's tokens, also in data that has no `lengths`
    fills_stated_batches: bool = False  # a stated micro-batch size gets no default limit on its tokens
    loads_ahead: bool = False  # no step changes the data, so the next batch may be loaded during this one
    decodes_ahead: bool = False  # the planner hands work to threads, so the next batch is planned before this step
    shuffles: bool = True  # false for data that has an order of its own
    repeats: int = 1  # each training batch is given to so many steps in a row
    group_size: int = 1  # of the layout's batch sizes, so many count as one example, as a prompt's completions do
    evaluation_batch: int | None = None  # for a loss that depends on its whole batch: the same size on every layout
    checks_sums: bool = True  # the loss may be a mean by mistake
    has_path: bool = False  # the model runs through a forward path, which can split a row and tile it
    announces_batch: bool = True  # a notice says so if the global batch was left to follow from the layout
    around: Callable[[], AbstractContextManager[Any]] = nullcontext  # is entered for all that runs the models
    # Is called while the models still have their first weights, with the checkpoint that is about to be loaded.
    before_weights_load: Callable[["PlannedSteps", Checkpoint | None], None] = lambda *_: None
    before_evaluation: Callable[["PlannedSteps", Any], None] = lambda *_: None  # gets the evaluation data


@functools.singledispatch
def step_source(trial: object, context: Context) -> StepSource:
    """Makes the source of a trial's steps. Each kind of trial registers its own implementation."""
    raise NotImplementedError


step_source.register(Trial, lambda trial, context: PlannedSteps(trial, state_of(context), StepOptions()))


class PlannedSteps(StepSource):
    def __init__(self, trial: Trial, state: LoopState, options: StepOptions) -> None:
        self._trial, self._state, self._runtime, self._options = trial, state, state.runtime, options
        self._ranks, self._traits = state.ranks.mesh.data, traits_of(state.ranks.device.type)
        for name in () if options.has_path else ("sequence_parallel_size", "mlp_tile_tokens"):
            if getattr(state.layout, name) != SHORT_ROWS[name]:
                raise UsageError(
                    f"--{name} needs a built-in task's loss, from `truestep train` or truestep.trl. Drop it."
                )
        if options.loads_ahead and self._traits.loads_ahead:
            self._runtime.while_device_works = self._load_ahead
        self._sum_check = SumCheck(trial, state) if options.checks_sums else None
        seed_generators(state.recipe.seed, "eval_data")
        self._eval_data = _checked(trial.eval_data(), "eval_data")
        self.evaluates = self._eval_data is not None
        self._token_cap = min(filter(None, (state.folder.memory_cap(state.layout), state.token_cap)), default=None)
        self._evaluation_cap: int | None = None
        self._step_start = (0, 0)
        self._largest: int | None = None  # the step's `Window.largest`, which is halved if memory runs out
        stated = state.recipe.global_batch_size or state.layout.implied_batch_size
        self.global_batch_size, rest = divmod(stated, options.group_size)
        if rest and state.recipe.global_batch_size is None:  # once a run has begun, its recipe counts prompts
            raise UsageError(
                f"A step's {stated} completions are no multiple of a prompt's {options.group_size}. Ranks that share a "
                "row count as one, so raise --gradient_accumulation_steps."
            )

    def step(self, number: int) -> dict[str, Any]:
        """Takes one optimizer step, and returns its metrics."""
        started = time.perf_counter()
        examples = self.examples.next()
        examples = prepare(self._trial, examples, self._state)
        window = self.planner.window(examples, number)
        if self._options.decodes_ahead:
            self._load_ahead()
        seconds, self._largest = time.perf_counter() - started, window.largest
        window = dataclasses.replace(window, engines=list(self.engines.values()), sum_check=self._sum_check)
        seed_generators(self._runtime.seed, number, self._ranks.rank, device=self._ranks.device)
        returned = self._trial.train_step(window)  # by default `engine.update(window, trial.loss)`
        return self._metrics(window, returned) | {"data_seconds": seconds}

    @override
    def train_step(self, step: int) -> dict[str, Any]:
        """`step`, taken again in smaller micro-batches if it runs out of memory."""
        while True:
            self._runtime.updates.clear()
            self._step_start, self._largest = (self.examples.epoch, self.examples.position), None
            try:
                with self._options.around():
                    return self.step(step)
            except Exception as error:
                # Smaller micro-batches do not help the stages before the window, which see the whole batch.
                if not is_out_of_memory(error) or self._largest is None:
                    raise
                self._halve_micro_batches(step, self._largest // 2, error)
            torch.cuda.empty_cache()  # out here, the error no longer holds the failed step's tensors

    @override
    def start(self, stored: Checkpoint | None) -> None:
        state, layout = self._state, self._state.layout
        if not self.engines:
            raise TrialError("`fit` has nothing to train. Call `context.wrap(model, optimizer)` in the trial first.")
        seed_generators(state.recipe.seed, "train_data")  # random data is then the same on every rank and start
        if (data := _checked(self._trial.train_data(), "train_data")) is None:
            raise TrialError("`train_data` returned None. Return a dataset or an iterable.")
        self._train_data = data
        derived = layout.implied_batch_size // self._options.group_size
        kept = stored.state["recipe"]["global_batch_size"] if stored else None
        self.global_batch_size = (state.recipe.global_batch_size or 0) // self._options.group_size or kept or derived
        if state.recipe.global_batch_size is None and self.global_batch_size != derived:
            state.notice(f"Keeping the run's global batch of {kept}, though this layout alone would give {derived}.")
        elif state.recipe.global_batch_size is None and not stored and self._options.announces_batch:
            state.notice(
                f"The global batch of {derived} grows with the ranks. To pin it: --global_batch_size {derived}."
            )
        if layout.micro_batch_tokens and not hasattr(data, "lengths"):
            raise UsageError("micro_batch_tokens needs each example's tokens. Give the dataset a `lengths` sequence.")
        if self._trial.per_rank_streams and self.global_batch_size < self._ranks.size:
            raise UsageError("With `per_rank_streams`, the global batch needs an example from each rank. Raise it.")
        batches = None if is_stream(data) else math.ceil(epoch_size(data) / self.global_batch_size)
        self.steps_per_epoch = batches and batches * self._options.repeats
        self.go_to(0)

    @override
    def before_weights_load(self, stored: Checkpoint | None) -> None:
        with self._options.around():
            self._options.before_weights_load(self, stored)

    @property
    @override
    def engines(self) -> Mapping[str, Engine]:
        return self._state.trained_engines

    @property
    @override
    def epochs_done(self) -> int:  # type: ignore[override]
        return self.examples.epoch

    @override
    def identity(self) -> dict[str, Any]:
        own = dict(self._trial.identity())
        if not is_stream(self._train_data):
            return own | {"the number of training examples": len(self._train_data)}
        return own | ({"the number of streams": self._ranks.size} if self._trial.per_rank_streams else {})

    @override
    def evaluation_identity(self) -> Any:
        data = self._eval_data
        return None if data is None or is_stream(data) else [len(data), str(getattr(data, "fingerprint", ""))]

    @override
    def evaluate(self, *, one_batch: bool) -> dict[str, Any] | None:
        with self._options.around():
            return self._evaluate(one_batch)

    def _evaluate(self, one_batch: bool) -> dict[str, Any] | None:
        reducers, data = self._state.reducers, self._eval_data
        self._options.before_evaluation(self, data)
        while True:
            parts = (isinstance(data, Mixture) and data.parts) or {"": data}
            stages = {name: self.evaluation_stages(part, one_batch) for name, part in parts.items()}
            evaluation = self._new_evaluation()
            try:
                with self._evaluating():
                    metrics = evaluation.run(stages, one_batch=one_batch)
                    reduced = reducers.reduce(training=False) if metrics else {}
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self._halve_evaluation_batches(evaluation.largest // 2, error)
            else:
                return metrics and metrics | {f"eval_{name}": value for name, value in reduced.items()}
            torch.cuda.empty_cache()

    def evaluate_parts(self, parts: Iterable[Any]) -> list[Totals]:
        """Each part's totals. The parts are made of the trial's evaluation data."""
        self._options.before_evaluation(self, self._eval_data)
        totals = []
        with self._evaluating():
            for part in parts:
                if not (evaluation := self._new_evaluation()).add(*self.evaluation_stages(part)):
                    raise Interrupted("The evaluation was stopped by a signal.", signals.received())
                totals.append(evaluation.totals)
        return totals

    def _new_evaluation(self) -> Evaluation:
        return Evaluation(self._trial, next(iter((self.engines or self._state.engines).values())), self._state)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        state = self._state
        models = (each.model for each in state.engines.values())
        with state.reducers.validating(), evaluating(models), patched(state, "is_evaluating", True):
            yield

    @override
    def save(self, user_folder: Path) -> dict[str, Any]:
        own = {"epoch": self.examples.epoch, "position": self.examples.position, "trial": self._trial.state_dict()}
        return own | ({"checks_sums": True} if self._sum_check else {})

    @override
    def load(self, stored: Checkpoint, state: dict[str, Any]) -> None:
        parts = {name: stored.engine(name) for name in self.engines}
        for name, engine in self.engines.items():
            engine_state.check_fit(engine, parts[name])
        for name, engine in self.engines.items():
            engine_state.restore(engine, parts[name])
        self._trial.load_state_dict(state["trial"])
        if "checks_sums" not in state:  # a run that began before the check goes on with the loss that it had
            self._sum_check = None
        self.go_to(state["epoch"], state["position"])

    @override
    def undo_step(self) -> bool:
        if self._runtime.updates or not all(engine.discard_gradients() for engine in self.engines.values()):
            return False
        self.go_to(*self._step_start)
        return True

    @override
    def close(self) -> None:
        if hasattr(self, "examples"):
            self.examples.close()

    def go_to(self, epoch: int, position: int = 0) -> None:
        """Moves in the training data, so that the next step gets this epoch's batch number `position`."""
        layout, data = self._state.layout, self._train_data
        limits = Limits(layout.per_device_train_batch_size, min_parts=layout.gradient_accumulation_steps or 1)
        self.close()
        self.examples, self.planner = self._stages(data, self.global_batch_size, limits, trains=True)
        self.examples.epoch, self.examples.position = epoch, position

    def evaluation_stages(self, data: Any, one_batch: bool = False) -> tuple[ExampleSource, Planner]:
        layout, ranks = self._state.layout, self._ranks.size
        examples = layout.per_device_eval_batch_size or layout.per_device_train_batch_size
        if examples is None and not hasattr(data, "lengths"):  # a micro-batch is then no larger than in training
            examples = math.ceil(self.global_batch_size / ranks / (layout.gradient_accumulation_steps or 1))
        a_rank = examples or 1
        size = a_rank * ranks * (1 if one_batch else math.ceil(EVALUATION_WINDOW / a_rank))
        return self._stages(
            data, self._options.evaluation_batch or size, Limits(examples, self._evaluation_cap), trains=False
        )

    def _stages(self, data: Any, batch_size: int, limits: Limits, *, trains: bool) -> tuple[ExampleSource, Planner]:
        state, trial, options = self._state, self._trial, self._options
        has_lengths = hasattr(data, "lengths") or options.finds_lengths
        tokens = state.layout.micro_batch_tokens if has_lengths else None
        is_stated = limits.examples and (options.fills_stated_batches or self._traits.fills_stated_batches)
        if tokens is None and has_lengths and not is_stated:
            tokens = default_micro_batch_tokens(state.layout, self._ranks.device.type)
        tokens = min(filter(None, (tokens, limits.tokens, self._token_cap)), default=None)
        limits = dataclasses.replace(limits, tokens=tokens, padded=options.pads)
        lockstep = any(engine.needs_lockstep for engine in state.engines.values())
        planner = options.planner(Planner(trial, limits, self._ranks, lockstep, trains))
        source = ExampleSource(
            data,
            batch_size,
            self._runtime.seed,
            self._ranks,
            "train_data" if trains else "eval_data",
            shuffle=trains and options.shuffles and state.recipe.shuffle,
            repeats=options.repeats if trains else 1,
            per_rank_streams=trial.per_rank_streams,
            # What `prepare` makes of a batch depends on the weights, which the steps before it have yet to change.
            plan_ahead=planner.plan if type(trial).prepare is Trial.prepare else None,
            workers=state.layout.dataloader_num_workers,
        )
        return source, planner

    def _load_ahead(self) -> None:
        """Loads the next batch, except in the last step: a trial need not be able to collate one past the end."""
        if hasattr(self, "examples") and self._state.steps_left > 1:
            self.examples.load_ahead()

    def _halve_micro_batches(self, step: int, cap: int, error: Exception) -> None:
        if not cap:
            raise TruestepError(
                f"Out of memory in step {step}, with one example in a micro-batch. Try --gradient_checkpointing, "
                f"a higher --zero_stage, offload or a lower --max_seq_length. {str(error).partition('. ')[0]}."
            ) from error
        unit = self._unit(self._train_data)
        message = (
            f"Out of memory in step {step}. Micro-batches now hold at most {cap} {unit}; the global batch is kept."
        )
        self._token_cap = cap
        self._state.folder.lower_memory_cap(self._state.layout, cap, self._runtime.ranks.rank)
        if not self.undo_step():  # the other ranks are waiting inside a collective
            raise RestartNeeded(f"{message} A restart resumes from the last checkpoint.") from error
        self._state.notice(message)

    def _halve_evaluation_batches(self, cap: int, error: Exception) -> None:
        """Lowers evaluation's limit alone, as a change of training's limit would change a trial's random draws."""
        if not cap or self._runtime.ranks.size > 1 or self._state.layout.engine != "torch":
            remedy = "--per_device_eval_batch_size or --max_seq_length" if cap else "--max_seq_length"
            raise TruestepError(f"Out of memory in evaluation. Lower {remedy}.") from error
        self._evaluation_cap, unit = cap, self._unit(self._eval_data)
        self._state.notice(f"Out of memory in evaluation. Its micro-batches now hold at most {cap} {unit}.")

    def _metrics(self, window: Window, returned: Any) -> dict[str, Any]:
        updates = self._runtime.updates
        if not updates:
            raise TrialError("`train_step` updated no engine. Call `engine.update(window, loss)` in it.")
        metrics: dict[str, Any] = {
            "epoch": window.step / self.steps_per_epoch if self.steps_per_epoch else self.epochs_done,
            "loss": sum(update.loss for update in updates),
            "grad_norm": math.hypot(*(update.grad_norm for update in updates)),
            "learning_rate": updates[0].learning_rate,
            "examples": window.examples,
            "tokens": window.tokens,
            "computed_tokens": window.computed_tokens,
        }
        for update in updates:
            prefix = f"{update.engine}_" if len(self.engines) > 1 else ""
            if prefix:
                metrics |= {prefix + name: getattr(update, name) for name in ("loss", "grad_norm", "learning_rate")}
            metrics |= {f"{prefix}loss_{name}": value for name, value in update.terms.items() if name}
        if any(update.skipped for update in updates):
            metrics["skipped"] = True
        metrics["optimizer_seconds"] = sum(update.optimizer_seconds for update in updates)
        return self._mean_over_ranks(returned) | metrics

    def _mean_over_ranks(self, returned: Any) -> dict[str, float]:
        if type(self._trial).train_step is Trial.train_step:
            return {}
        try:
            named = {} if returned is None or isinstance(returned, Update) else returned
            own = {name: float(value.loss if isinstance(value, Update) else value) for name, value in named.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise TrialError(
                f"`train_step` returned {returned!r}. Return None, or a mapping of names to numbers."
            ) from None
        return means_by_name(self._ranks.allgather(own))

    def _unit(self, data: Any) -> str:
        return "tokens" if hasattr(data, "lengths") or self._options.finds_lengths else "examples"


def _checked(data: Any, method: str) -> Any:
    if isinstance(data, DataLoader) and data.batch_sampler is not None:
        raise TrialError(f"`{method}` returned a DataLoader. Return its dataset: truestep makes the batches itself.")
    if data is not None and is_stream(data) and not hasattr(data, "__iter__"):
        raise TrialError(f"`{method}` returned {type(data).__name__}. Return a dataset or an iterable.")
    if data is not None and not is_stream(data) and len(data) == 0:
        raise TrialError(f"`{method}` returned an empty dataset.")
    return data
