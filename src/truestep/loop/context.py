"""What a trial gets from truestep: its place among the ranks, and engines for its models."""

import contextlib
import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from truestep.compile.compiler import Compiler
from truestep.config.layout import Layout
from truestep.config.recipe import OPTIMIZER_FIELDS, SCHEDULE_FIELDS, Recipe
from truestep.data.batching.seeds import seed_generators
from truestep.engines import choose
from truestep.engines.base import Engine
from truestep.engines.optim.optimizer_setup import OptimizerSource
from truestep.engines.optim.optimizers import build_optimizer
from truestep.engines.optim.schedules import build_schedule
from truestep.engines.ranks import Ranks
from truestep.engines.runtime import Runtime
from truestep.errors import TrialError, UsageError
from truestep.loop.record.display import Display
from truestep.loop.record.folder import RunFolder
from truestep.loop.reducers import Reducers

# Given DeepSpeed's config, makes a library's loaders build models into shards while it is entered.
ShardedLoading = Callable[[dict[str, Any]], contextlib.AbstractContextManager[Any]]


class Context:
    """Made by `truestep.init`."""

    def __init__(
        self,
        recipe: Recipe,
        layout: Layout,
        ranks: Ranks,
        folder: RunFolder,
        display: Display,
        *,
        report_to: tuple[str, ...],
        sharded_loading: ShardedLoading,
    ) -> None:
        self.recipe = recipe
        self.layout = choose.fit_to_device(layout, ranks.device, display.notice)
        self.distributed = ranks
        self.device = ranks.device
        self.step = 0
        """Optimizer steps done."""
        self.total_steps: int | None = None
        """The run's length, once `fit` has begun, unless it is in epochs of a stream."""
        compiler = Compiler(self.layout, ranks.device, display.notice)
        self._runtime = Runtime(ranks, self.layout, compiler, recipe.seed, recipe.max_grad_norm, display.notice)
        self._folder, self._display, self._report_to = folder, display, report_to
        self._sharded_loading = sharded_loading
        self._scheduler_factories: dict[str, Callable[[torch.optim.Optimizer], Any]] = {}
        self._write_assets: dict[str, Callable[[Path], object]] = {}
        self._recipe_fields_used: set[str] = set()
        self._reducers = Reducers(ranks)
        self._runtime.around_filler = self._reducers.ignoring
        self._stop_requested = False
        self._engine_class: type[Engine] | None = None  # instead of the layout's, for `verify`'s reference
        self._description: dict[str, Any] = {}  # more for run.json
        self._stderr = 2  # the user's, also while the libraries' output goes to a log
        seed_generators(recipe.seed, device=self.device)

    @property
    def output_dir(self) -> Path:
        return self._folder.path

    def wrap(
        self,
        model: nn.Module | Callable[[], nn.Module],
        optimizer: OptimizerSource | None = None,
        scheduler: Any = None,
        *,
        name: str | None = None,
    ) -> Engine:
        """Puts a model on the layout's engine. Without an optimizer it is frozen.

        Each argument may be a factory: `model()`, `optimizer(model)`, `scheduler(optimizer)`. Under ZeRO-3, a model
        from a factory is built straight into shards.
        """
        engines = self._runtime.engines
        name = name or ("model" if "model" not in engines else f"model_{len(engines) + 1}")
        if name in engines or not re.fullmatch(r"\w[\w-]*", name):
            raise TrialError(f"`wrap` got name={name!r}. Give each model its own name, of letters, digits, _ and -.")
        if scheduler is not None and optimizer is None:
            raise TrialError("`wrap` got a scheduler without an optimizer. Give both, or neither for a frozen model.")
        built = model if isinstance(model, nn.Module) else self._build(model, name)
        if any(built is engine.model for engine in engines.values()):
            raise TrialError("`wrap` got a model that is already wrapped. Wrap each once, and keep its engine.")
        if optimizer is not None and any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in built.modules()):
            self.notice(f"Warning: {name!r} has BatchNorm, so its result depends on the size of the micro-batches.")
        kind = self._engine_class or choose.engine_class(self.layout, trains=optimizer is not None)
        engine = kind(name, built, optimizer, self._runtime)
        if hasattr(scheduler, "step"):
            engine._adopt_scheduler(scheduler)
        elif scheduler is not None:
            self._scheduler_factories[name] = scheduler
        if describe := _self_description(built):
            self._write_assets[name] = describe
        engines[name] = engine
        return engine

    def recipe_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """A factory for `wrap`: the optimizer that the recipe describes."""
        self._recipe_fields_used.update(OPTIMIZER_FIELDS)
        return build_optimizer(model, self.recipe)

    def recipe_scheduler(self, optimizer: torch.optim.Optimizer) -> torch.optim.lr_scheduler.LRScheduler:
        """A factory for `wrap`: the schedule that the recipe describes."""
        if self.total_steps is None:
            raise TrialError("`recipe_scheduler` needs the number of steps. Pass it uncalled, and fit for Batch(n).")
        self._recipe_fields_used.update(SCHEDULE_FIELDS)
        return build_schedule(optimizer, self.recipe, self.total_steps)

    def wrap_reducer(
        self, reducer: Any, name: str | None = None, for_training: bool = True, for_validation: bool = True
    ) -> Any:
        """Registers a `MetricReducer`, or a function of all the values that are given to the result's `update`."""
        return self._reducers.add(reducer, name, for_training, for_validation)

    def request_stop(self) -> None:
        """Ends the run after this step, as a finished one. One rank's request is enough."""
        self._stop_requested = True

    def notice(self, message: str) -> None:
        """Prints a line once, from the chief, above the progress bar."""
        self._display.notice(message)

    def _sole_engine(self, method: str) -> Engine:
        trained = list(self._trained_engines().values())
        if len(trained) != 1:
            raise TrialError(
                f"The default `{method}` trains one model, but {len(trained)} were wrapped with an optimizer. "
                f"Call `context.wrap(model, optimizer)` once, or override `{method}` to update each engine."
            )
        return trained[0]

    def _trained_engines(self) -> dict[str, Engine]:
        return {name: engine for name, engine in self._runtime.engines.items() if engine.optimizer is not None}

    def _build(self, factory: Callable[[], nn.Module], name: str) -> nn.Module:
        model = None
        if (config := choose.sharded_construction(self.layout)) is not None:
            seed_generators(self.recipe.seed, name, device=self.device)
            with self._sharded_loading(config):
                model = choose.build_sharded(factory, self.layout)
            if model is None:
                self.notice(f"Building {name!r} whole before sharding it: a module initialises its children's weights.")
        if model is None:
            seed_generators(self.recipe.seed, name, device=self.device)
            model = factory()
        if not isinstance(model, nn.Module):
            raise TrialError(f"`wrap`'s model factory returned {type(model).__name__}, not an nn.Module.")
        seed_generators(self.recipe.seed, name, "built", device=self.device)
        return model

    def _build_schedulers(self) -> None:
        """Deferred until the run's length is known. Then refuses recipe settings that nothing has read."""
        for name, factory in self._scheduler_factories.items():
            engine = self._runtime.engines[name]
            assert engine.optimizer is not None
            engine.scheduler = factory(engine.optimizer)
        defaults = dataclasses.asdict(Recipe())
        for fields, factory_name in ((OPTIMIZER_FIELDS, "recipe_optimizer"), (SCHEDULE_FIELDS, "recipe_scheduler")):
            for field in fields:
                if field not in self._recipe_fields_used and getattr(self.recipe, field) != defaults[field]:
                    raise UsageError(
                        f"The recipe sets {field}, but nothing uses it. "
                        f"Pass `context.{factory_name}` to `context.wrap`, or drop the setting."
                    )

    def _close(self) -> None:
        for engine in self._runtime.engines.values():
            engine.close()
        self._runtime.compiler.close()


def _self_description(model: nn.Module) -> Callable[[Path], object] | None:
    """A Hugging Face model or a peft adapter can write its config, so that its export loads with from_pretrained."""
    configs = getattr(model, "peft_config", None)
    config = next(iter(configs.values())) if configs else getattr(model, "config", None)
    return getattr(config, "save_pretrained", None)
