"""The loop's own state. A trial never sees it: its `Context` is the public face of this."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from truestep.checkpoint.reader import Checkpoint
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


class Libraries(NamedTuple):
    """What the loop needs from the layer above it, which knows transformers and peft."""

    # Given DeepSpeed's config, returns a context in which those libraries build models straight into shards.
    sharded_loading: Callable[[dict[str, Any]], contextlib.AbstractContextManager[Any]]
    assets_writer: Callable[[Any, Any, RunFolder, Callable[[str], None]], Callable[[Path], object] | None]
    export: Callable[[Checkpoint, str, Path, torch.dtype], None]


class LoopState:
    def __init__(
        self,
        recipe: Recipe,
        layout: Layout,
        ranks: Ranks,
        folder: RunFolder,
        display: Display,
        report_to: list[str],
        libraries: Libraries,
    ) -> None:
        self.libraries = libraries
        self.recipe, self.layout, self.ranks, self.folder = recipe, layout, ranks, folder
        self.display, self.notice, self.report_to = display, display.notice, report_to
        self.stderr = 2  # the descriptor that reaches the user, also while the libraries' output goes to a log
        self.reducers = Reducers(ranks)
        self.compiler = Compiler(layout, ranks.device, display.notice)
        if self.compiler.is_auto and ranks.max([self.compiler.backend is None])[0] and self.compiler.backend:
            self.compiler.backend = None
            display.notice("Not compiling: another host has no compiler.")
        self.runtime = Runtime(ranks, layout, self.compiler, recipe.seed, recipe.max_grad_norm, display.notice)
        self.runtime.around_filler = self.reducers.ignoring
        self.cleanup = contextlib.ExitStack()  # closed when `init` ends
        self.cleanup.callback(self.compiler.close)

        # What the trial has set up.
        self.engines: dict[str, Engine] = {}
        self.engine_class: type[Engine] | None = None  # instead of the layout's, for `verify`'s reference
        self.weightless = False  # the trial is built on fake tensors, to find out what memory it takes
        self.token_cap: int | None = None  # the most tokens that a micro-batch can have in the free memory
        self.scheduler_factories: dict[str, Callable[[torch.optim.Optimizer], Any]] = {}
        self.recipe_fields_used: set[str] = set()
        self.write_assets: dict[str, Callable[[Path], object]] = {}  # by engine: writes what its export needs
        self.final_dtype = torch.float32
        self.description: dict[str, Any] = {}  # further entries for run.json
        self.migrated_identity: dict[str, Any] = {}  # overrides entries of an earlier release's stored identity

        self.total_steps: int | None = None
        self.is_evaluating = False
        self.rewind()

    def rewind(self) -> None:
        """Resets the state to before the first step, as a script may call `fit` twice."""
        self.step, self.stop_requested, self.progress = 0, False, Progress()
        self.compiler.halves = None
        self.tuner = CompileTuner(self.compiler, self.ranks.device.type)

    @property
    def steps_left(self) -> float:
        return math.inf if self.total_steps is None else self.total_steps - self.step

    @property
    def trained_engines(self) -> dict[str, Engine]:
        return {name: engine for name, engine in self.engines.items() if engine.optimizer is not None}

    def export_with(self, name: str, model: torch.nn.Module, tokenizer: Any = None) -> None:
        """Has checkpoints keep what from_pretrained needs besides the weights."""
        if write := self.libraries.assets_writer(model, tokenizer, self.folder, self.notice):
            self.write_assets[name] = write
