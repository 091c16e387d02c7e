"""The steps of a `Trial`: planned windows, handed to its `train_step`."""

import dataclasses
import functools
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from typing_extensions import override

from truestep.checkpoint import engine_state
from truestep.checkpoint.reader import Checkpoint
from truestep.data.batching.plan import Limits
from truestep.data.batching.seeds import seed_generators
from truestep.data.batching.window import Window
from truestep.data.store.mixture import Mixture
from truestep.engines.base import Engine
from truestep.engines.device_traits import traits_of
from truestep.engines.hardware import is_out_of_memory
from truestep.engines.runtime import Update
from truestep.errors import RestartNeeded, TrialError, TruestepError, UsageError
from truestep.loop.context import Context, state_of
from truestep.loop.means import means_by_name
from truestep.loop.state import LoopState
from truestep.loop.steps.evaluation import evaluate, evaluating
from truestep.loop.steps.shares import ShareLoader, epoch_size, is_stream
from truestep.loop.steps.source import StepSource
from truestep.loop.steps.sum_check import SumCheck
from truestep.loop.steps.windows import Windows
from truestep.loop.trial import TRAINED_ENGINES, Trial

# On a CPU, matmuls are at full speed by this size, and more only costs memory.
DEFAULT_MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
EVALUATION_WINDOW = 64  # examples for each rank


@functools.singledispatch
def step_source(trial: object, context: Context) -> StepSource:
    """Each kind of trial registers its own."""
    raise NotImplementedError


@step_source.register
def _(trial: Trial, context: Context) -> StepSource:
    steps = PlannedSteps(trial, state := state_of(context))
    steps.sum_check = SumCheck(trial, state)
    return steps


class PlannedSteps(StepSource):
    announces_batch = True  # where it follows from the layout
    sum_check: SumCheck | None = None  # only a user's loss needs one

    def __init__(self, trial: Trial, state: LoopState, *, pads: bool = True, may_load_ahead: bool = False) -> None:
        """`pads`: a micro-batch costs its longest example in every row. `may_load_ahead`: no step changes the data."""
        self._trial, self._state, self._runtime = trial, state, state.runtime
        self._pads, self._traits = pads, traits_of(state.ranks.device.type)
        if may_load_ahead and self._traits.loads_ahead:
            self._runtime.while_device_works = self._load_ahead
        seed_generators(state.recipe.seed, "eval_data")
        self._eval_data = _checked(trial.eval_data(), "eval_data")
        self.evaluates = self._eval_data is not None
        self._windows: Windows | None = None
        self._token_cap = min(filter(None, (state.folder.memory_cap(state.layout), state.token_cap)), default=None)
        self._evaluation_cap: int | None = None
        self._step_start = (0, 0)
        self.global_batch_size = state.recipe.global_batch_size or state.layout.implied_batch_size

    @override
    def start(self, stored: Checkpoint | None) -> None:
        state, layout = self._state, self._state.layout
        if not self.engines:
            raise TrialError("`fit` has nothing to train. Call `context.wrap(model, optimizer)` in the trial first.")
        seed_generators(state.recipe.seed, "train_data")  # random data is then the same on every rank and start
        if (data := _checked(self._trial.train_data(), "train_data")) is None:
            raise TrialError("`train_data` returned None. Return a dataset or an iterable.")
        self._train_data = data
        derived = layout.implied_batch_size
        kept = stored.state["recipe"]["global_batch_size"] if stored else None
        self.global_batch_size = state.recipe.global_batch_size or kept or derived
        if state.recipe.global_batch_size is None and self.global_batch_size != derived:
            state.notice(f"Keeping the run's global batch of {kept}, though this layout alone would give {derived}.")
        elif state.recipe.global_batch_size is None and not stored and self.announces_batch:
            state.notice(
                f"The global batch of {derived} grows with the ranks. To pin it: --global_batch_size {derived}."
            )
        if layout.micro_batch_tokens and not hasattr(data, "lengths"):
            raise UsageError("micro_batch_tokens needs each example's tokens. Give the dataset a `lengths` sequence.")
        if self._trial.per_rank_streams and self.global_batch_size < state.ranks.size:
            raise UsageError("With `per_rank_streams`, the global batch needs an example from each rank. Raise it.")
        self.steps_per_epoch = None if is_stream(data) else math.ceil(epoch_size(data) / self.global_batch_size)
        self._seek(0, 0)

    @property
    @override
    def engines(self) -> Mapping[str, Engine]:
        return self._state.trained_engines

    @property
    def train_loader(self) -> ShareLoader:
        assert self._windows is not None
        return self._windows.loader

    @property
    @override
    def epochs_done(self) -> int:  # type: ignore[override]
        return self._windows.epoch if self._windows else 0

    @override
    def identity(self) -> dict[str, Any]:
        own = dict(self._trial.identity())
        if not is_stream(self._train_data):
            return own | {"the number of training examples": len(self._train_data)}
        return own | ({"the number of streams": self._state.ranks.size} if self._trial.per_rank_streams else {})

    @override
    def evaluation_identity(self) -> Any:
        data = self._eval_data
        return None if data is None or is_stream(data) else [len(data), str(getattr(data, "fingerprint", ""))]

    @override
    def train_step(self, step: int) -> dict[str, Any]:
        while True:
            assert self._windows is not None
            self._runtime.updates.clear()
            self._step_start = (self._windows.epoch, self._windows.position)
            started = time.perf_counter()
            window = self._windows.next(step)
            data_seconds = time.perf_counter() - started
            seed_generators(self._runtime.seed, step, self._runtime.ranks.rank, device=self._state.ranks.device)
            if check := self.sum_check:
                check.spare, self._runtime.sum_check = self._windows.spare, check
            token = TRAINED_ENGINES.set(list(self.engines.values()))
            try:
                returned = self._trial.train_step(window)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self._halve_micro_batches(step, error)
            else:
                return self._metrics(window, returned) | {"data_seconds": data_seconds}
            finally:
                TRAINED_ENGINES.reset(token)
                self._runtime.sum_check = None
            torch.cuda.empty_cache()  # out here, the error no longer holds the failed step's tensors

    @override
    def evaluate(self, *, one_batch: bool) -> dict[str, Any] | None:
        reducers, ranks = self._state.reducers, self._runtime.ranks
        engine = next(iter((self.engines or self._state.engines).values()))
        while True:
            parts = (isinstance(self._eval_data, Mixture) and self._eval_data.parts) or {"": self._eval_data}
            windows = {
                name: Windows(self._evaluation_loader(part, one_batch), ranks, "eval_data")
                for name, part in parts.items()
            }
            try:
                with reducers.validating(), evaluating(each.model for each in self._state.engines.values()):
                    metrics = evaluate(self._trial, engine, windows, one_batch=one_batch)
                    reduced = reducers.reduce(training=False) if metrics else {}
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self._halve_evaluation_batches(max(each.largest for each in windows.values()) // 2, error)
            else:
                return metrics and metrics | {f"eval_{name}": value for name, value in reduced.items()}
            torch.cuda.empty_cache()

    @override
    def save(self, user_folder: Path) -> dict[str, Any]:
        assert self._windows is not None
        own = {"epoch": self._windows.epoch, "position": self._windows.position, "trial": self._trial.state_dict()}
        return own | ({"checks_sums": True} if self.sum_check else {})

    @override
    def load(self, stored: Checkpoint, state: dict[str, Any]) -> None:
        parts = {name: stored.engine(name) for name in self.engines}
        for name, engine in self.engines.items():
            engine_state.check_fit(engine, parts[name])
        for name, engine in self.engines.items():
            engine_state.restore(engine, parts[name])
        self._trial.load_state_dict(state["trial"])
        if "checks_sums" not in state:  # a run that began before the check goes on with the loss that it had
            self.sum_check = None
        self._seek(state["epoch"], state["position"])

    @override
    def undo_step(self) -> bool:
        if self._runtime.updates or not all(engine.discard_gradients() for engine in self.engines.values()):
            return False
        self._seek(*self._step_start)
        return True

    @override
    def close(self) -> None:
        if self._windows:
            self._windows.close()

    def _seek(self, epoch: int, position: int) -> None:
        layout = self._state.layout
        limits = Limits(layout.per_device_train_batch_size, min_parts=layout.gradient_accumulation_steps or 1)
        loader = self._loader(self._train_data, self.global_batch_size, limits, shuffle=self._state.recipe.shuffle)
        self._windows = Windows(loader, self._runtime.ranks, "train_data", epoch, position)

    def _load_ahead(self) -> None:
        """Not past the run's end: a trial need not be able to collate a window that no step takes."""
        if self._windows and self._state.steps_left > 1:
            self._windows.load_ahead()

    def _evaluation_loader(self, data: Any, one_batch: bool) -> ShareLoader:
        layout, ranks = self._state.layout, self._runtime.ranks
        examples = layout.per_device_eval_batch_size or layout.per_device_train_batch_size
        if examples is None and not hasattr(data, "lengths"):  # no more than a training step holds
            share = self.global_batch_size / ranks.size
            examples = math.ceil(share / (layout.gradient_accumulation_steps or 1))
        a_rank = examples or 1
        size = a_rank * ranks.size * (1 if one_batch else math.ceil(EVALUATION_WINDOW / a_rank))
        return self._loader(data, size, Limits(examples, self._evaluation_cap), shuffle=False)

    def _loader(self, data: Any, batch_size: int, limits: Limits, *, shuffle: bool) -> ShareLoader:
        layout, ranks = self._state.layout, self._runtime.ranks
        tokens = layout.micro_batch_tokens if self._has_lengths(data) else None
        is_stated = limits.examples is not None and self._traits.fills_stated_batches
        if tokens is None and self._has_lengths(data) and not is_stated:
            tokens = DEFAULT_MICRO_BATCH_TOKENS[ranks.device.type]
        tokens = min(filter(None, (tokens, limits.tokens, self._token_cap)), default=None)
        return ShareLoader(
            trial=self._trial,
            data=data,
            batch_size=batch_size,
            limits=dataclasses.replace(limits, tokens=tokens, padded=self._pads),
            seed=self._runtime.seed,
            shuffle=shuffle,
            rank=ranks.rank,
            ranks=ranks.size,
            lockstep=any(engine.needs_lockstep for engine in self._state.engines.values()),
            workers=layout.dataloader_num_workers,
        )

    def _has_lengths(self, data: Any) -> bool:
        """Whether the loader will know each example's tokens."""
        return hasattr(data, "lengths")

    def _halve_micro_batches(self, step: int, error: Exception) -> None:
        assert self._windows is not None
        cap = self._windows.largest // 2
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
        """Apart from training's limit, which decides a trial's own random draws."""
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
        return means_by_name(self._runtime.ranks.allgather(own))

    def _unit(self, data: Any) -> str:
        return "tokens" if self._has_lengths(data) else "examples"


def _checked(data: Any, method: str) -> Any:
    if isinstance(data, DataLoader) and data.batch_sampler is not None:
        raise TrialError(f"`{method}` returned a DataLoader. Return its dataset: truestep makes the batches itself.")
    if data is not None and is_stream(data) and not hasattr(data, "__iter__"):
        raise TrialError(f"`{method}` returned {type(data).__name__}. Return a dataset or an iterable.")
    if data is not None and not is_stream(data) and len(data) == 0:
        raise TrialError(f"`{method}` returned an empty dataset.")
    return data
