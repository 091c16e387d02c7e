"""The loop's own state. A trial never sees it: its `Context` is the public face of this."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from truestep.compile.compiler import Compiler
from truestep.compile.tuner import CompileTuner
from truestep.config.layout import Layout
from truestep.config.recipe import Recipe
from truestep.engines.base import Engine
from truestep.engines.ranks import Ranks
from truestep.engines.runtime import Runtime
from truestep.loop.progress import Progress
from truestep.loop.record.display import Display
from truestep.loop.record.folder import RunFolder
from truestep.loop.reducers import Reducers


class LoopState:
    def __init__(
        self, recipe: Recipe, layout: Layout, ranks: Ranks, folder: RunFolder, display: Display, report_to: list[str]
    ) -> None:
        self.recipe, self.layout, self.ranks, self.folder = recipe, layout, ranks, folder
        self.display, self.notice, self.report_to = display, display.notice, report_to
        self.stderr = 2  # the user's, also while the libraries' output goes to a log
        self.reducers = Reducers(ranks)
        self.compiler = Compiler(layout, ranks.device, display.notice)
        self.runtime = Runtime(ranks, layout, self.compiler, recipe.seed, recipe.max_grad_norm, display.notice)
        self.runtime.around_filler = self.reducers.ignoring
        self.cleanup = contextlib.ExitStack()  # closed when `init` ends
        self.cleanup.callback(self.compiler.close)

        # What the trial has set up.
        self.engines: dict[str, Engine] = {}
        self.engine_class: type[Engine] | None = None  # instead of the layout's, for `verify`'s reference
        self.scheduler_factories: dict[str, Callable[[torch.optim.Optimizer], Any]] = {}
        self.recipe_fields_used: set[str] = set()
        self.write_assets: dict[str, Callable[[Path], object]] = {}  # by engine: what its export needs
        self.description: dict[str, Any] = {}  # more for run.json

        self.total_steps: int | None = None
        self.rewind()

    def rewind(self) -> None:
        """To before the first step. A script may call `fit` twice."""
        self.step, self.stop_requested, self.progress = 0, False, Progress()
        self.tuner = CompileTuner(self.compiler, self.ranks.device.type)

    @property
    def steps_left(self) -> float:
        return math.inf if self.total_steps is None else self.total_steps - self.step

    @property
    def trained_engines(self) -> dict[str, Engine]:
        return {name: engine for name, engine in self.engines.items() if engine.optimizer is not None}

    def export_config_with(self, name: str, model: torch.nn.Module) -> None:
        """A Hugging Face model or a peft adapter can write its config, so that from_pretrained loads its export."""
        configs = getattr(model, "peft_config", None)
        config: Any = next(iter(configs.values())) if configs else getattr(model, "config", None)
        if hasattr(config, "save_pretrained"):
            self.write_assets[name] = config.save_pretrained
