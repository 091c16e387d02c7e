"""What a trial gets from truestep: its place among the ranks, and engines for its models."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from truestep.config.layout import Layout
from truestep.config.recipe import SCHEDULE_FIELDS, Recipe
from truestep.data.batching.seeds import seed_generators
from truestep.engines import choose
from truestep.engines.base import Engine
from truestep.engines.internals import BatchNorm
from truestep.engines.optim.optimizer_setup import OptimizerSource
from truestep.engines.optim.optimizers import build_optimizer, fields_read_by
from truestep.engines.optim.schedules import build_schedule
from truestep.engines.ranks import Ranks
from truestep.errors import TrialError
from truestep.loop.state import LoopState


class Context:
    """A trial's handle on its run. `truestep.init` makes it."""

    def __init__(self, state: LoopState) -> None:
        self._state = state
        self.layout: Layout = state.layout
        self.distributed: Ranks = state.ranks
        self.device: torch.device = state.ranks.device
        seed_generators(state.recipe.seed, device=self.device)

    @property
    def recipe(self) -> Recipe:
        return self._state.recipe

    @recipe.setter
    def recipe(self, recipe: Recipe) -> None:
        self._state.recipe = recipe

    @property
    def step(self) -> int:
        """The number of optimizer steps taken so far."""
        return self._state.step

    @property
    def total_steps(self) -> int | None:
        """The run's length in steps. It is None before `fit`, and for a length in epochs of a stream."""
        return self._state.total_steps

    @property
    def is_evaluating(self) -> bool:
        """Tells `prepare` and `collate` whether their examples are an evaluation's."""
        return self._state.is_evaluating

    @property
    def output_dir(self) -> Path:
        return self._state.folder.path

    def wrap(
        self,
        model: nn.Module | Callable[[], nn.Module],
        optimizer: OptimizerSource | None = None,
        scheduler: Any = None,
        *,
        name: str | None = None,
        tokenizer: Any = None,
    ) -> Engine:
        """Puts a model on the layout's engine. Without an optimizer it is frozen.

        Each argument may be a factory: `model()`, `optimizer(model)`, `scheduler(optimizer)`. Under ZeRO-3, a model
        from a factory is built straight into shards. `tokenizer`, or a processor, is saved with the model.
        """
        state, engines = self._state, self._state.engines
        name = name or ("model" if "model" not in engines else f"model_{len(engines) + 1}")
        if name in engines or not re.fullmatch(r"\w[\w-]*", name):
            raise TrialError(f"`wrap` got name={name!r}. Give each model its own name, of letters, digits, _ and -.")
        if scheduler is not None and optimizer is None:
            raise TrialError("`wrap` got a scheduler without an optimizer. Give both, or neither for a frozen model.")
        built = model if isinstance(model, nn.Module) else self._build(model, name)
        if any(built is engine.model for engine in engines.values()):
            raise TrialError("`wrap` got a model that is already wrapped. Wrap each once, and keep its engine.")
        if optimizer is not None and any(isinstance(m, BatchNorm) for m in built.modules()):
            self.notice(f"Warning: {name!r} has BatchNorm, so its result depends on the size of the micro-batches.")
        if optimizer is not None and not state.weightless:
            state.export_with(name, built, tokenizer)
        kind = state.engine_class or choose.engine_class(self.layout, trains=optimizer is not None)
        engine = kind(name, built, optimizer, state.runtime)
        state.cleanup.callback(engine.close)
        if hasattr(scheduler, "step"):
            engine.adopt_scheduler(scheduler)
        elif scheduler is not None:
            state.scheduler_factories[name] = scheduler
        engines[name] = engine
        return engine

    def recipe_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """A factory for `wrap`: the optimizer that the recipe describes."""
        self._state.recipe_fields_used.update(fields_read_by(self.recipe.optim))
        return build_optimizer(model, self.recipe)

    def recipe_scheduler(self, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
        """A factory for `wrap`: the schedule that the recipe describes."""
        if self.total_steps is None:
            raise TrialError("`recipe_scheduler` needs the number of steps. Pass it uncalled, and fit for Batch(n).")
        self._state.recipe_fields_used.update(SCHEDULE_FIELDS)
        return build_schedule(optimizer, self.recipe, self.total_steps)

    def wrap_reducer(
        self, reducer: Any, name: str | None = None, for_training: bool = True, for_validation: bool = True
    ) -> Any:
        """Registers a `MetricReducer`, or a function of all the values that are given to the result's `update`."""
        return self._state.reducers.add(reducer, name, for_training, for_validation)

    def request_stop(self) -> None:
        """Ends the run after this step, as a finished one. One rank's request is enough."""
        self._state.stop_requested = True

    def notice(self, message: str) -> None:
        """Prints a line once, from the chief, above the progress bar."""
        self._state.display.notice(message)

    def _build(self, factory: Callable[[], nn.Module], name: str) -> nn.Module:
        model = None
        if (config := choose.sharded_construction(self.layout)) is not None:
            from truestep.engines.zero.startup import build_sharded  # which imports DeepSpeed

            seed_generators(self.recipe.seed, name, device=self.device)
            with self._state.libraries.sharded_loading(config):
                model = build_sharded(factory, self.layout)
            if model is None:
                self.notice(f"Building {name!r} whole before sharding it: its factory uses weights after making them.")
        if model is None:
            seed_generators(self.recipe.seed, name, device=self.device)
            model = factory()
        if not isinstance(model, nn.Module):
            raise TrialError(f"`wrap`'s model factory returned {type(model).__name__}, not an nn.Module.")
        seed_generators(self.recipe.seed, name, "built", device=self.device)
        return model


def state_of(context: Context) -> LoopState:
    """Gives truestep's own code the loop's state, which trials do not see."""
    return context._state
