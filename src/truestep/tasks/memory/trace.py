"""Builds a job's own trial on fake tensors, and takes its heaviest step."""

import copy
import dataclasses
import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from truestep.api import LIBRARIES
from truestep.config.job import Job
from truestep.config.layout import NO_ZERO, Layout
from truestep.data.batching.window import Role, Window
from truestep.engines.internals import tree_leaves
from truestep.engines.plain import TorchEngine
from truestep.engines.ranks import NoOtherRanks
from truestep.engines.tracing import LiveBytes, Repeats
from truestep.kernels.open_prefixes import OPEN
from truestep.loop.context import Context
from truestep.loop.record.display import Display
from truestep.loop.record.folder import RunFolder
from truestep.loop.state import LoopState
from truestep.loop.steps.planned import step_source
from truestep.loop.trial import TRAINED_ENGINES
from truestep.models.attention import calls_so_far
from truestep.models.starting_point import StartingPoint
from truestep.tasks.prepare import PreparedData

_SCANNED_EXAMPLES = 20_000


@dataclass(frozen=True)
class Sizes:
    """Of the whole model, in elements."""

    trained: int
    frozen: int
    frozen_linear: int  # what 4 bits apply to
    largest: int  # of the matrices among those
    block: int  # the largest one's, trained or not
    outside_blocks: int


@dataclass(frozen=True)
class StepBytes:
    tokens: int  # in the heaviest micro-batch
    activations: int
    with_gradients: int  # the most that activations and whole gradients come to at one time
    optimizer_state: int
    optimizer_work: int  # what its step takes for a moment


class Trace:
    """`layout` has its precision resolved. `casts`: the engine keeps its weights in that precision."""

    def __init__(
        self, job: Job, start: StartingPoint, data: PreparedData, layout: Layout, device_type: str, *, casts: bool
    ) -> None:
        self._memory, self._taken = LiveBytes(), dict[Any, StepBytes]()
        self._optimizer: tuple[int, int] | None = None
        batch = job.recipe.global_batch_size or layout.implied_batch_size
        alone = dataclasses.replace(layout, **NO_ZERO, engine="torch", compile="off", dataloader_num_workers=0)
        alone = dataclasses.replace(alone, mixed_precision=layout.mixed_precision.replace("fp16", "bf16"))  # type: ignore[arg-type]
        ranks, display = NoOtherRanks(), Display(None)
        folder = RunFolder(Path(), ranks, display.notice, overwrite=True)  # which nothing reads or writes
        state = LoopState(
            dataclasses.replace(job.recipe, global_batch_size=batch), alone, ranks, folder, display, [], LIBRARIES
        )
        state.weightless, state.engine_class, state.description["data"] = True, _engine(self._memory, casts), {}
        start = dataclasses.replace(start, config=copy.deepcopy(start.config))
        with self._memory:
            self._trial = trial = data.trial_class(context := Context(state), job, start, data, None)
            trial.shares_prefixes = trial.choose_sharing(state)
        if hasattr(trial.path, "rule"):
            trial.path.rule = dataclasses.replace(trial.path.rule, device_type=device_type)
        source: Any = step_source(trial, context)
        source.start(None)
        self._loader = dataclasses.replace(source.train_loader, ranks=layout.num_processes or 1)
        epochs = job.recipe.num_train_epochs or 0
        self.steps: int = job.recipe.max_steps or math.ceil(round(epochs * source.steps_per_epoch, 6))
        self._windows = list(itertools.islice(self._loader.window_rows(self.steps), max(_SCANNED_EXAMPLES // batch, 1)))
        self.sizes, self.is_adapter = (
            _sizes(trial.engine.model, trial.engine.blocks),
            hasattr(trial.engine.model, "peft_config"),
        )

    @property
    def tokens(self) -> int:
        """Of the whole run. Past the windows that were looked at, it is their mean."""
        scanned = sum(int(self._loader.data.lengths[rows].sum()) for rows in self._windows)
        return round(scanned * self.steps / len(self._windows))

    def any_step(self) -> StepBytes:
        return next(iter(self._taken.values()), None) or self.step(1)

    def step(self, micro_batch_tokens: int | None) -> StepBytes:
        limits = dataclasses.replace(self._loader.limits, tokens=micro_batch_tokens)
        loader, lengths = dataclasses.replace(self._loader, limits=limits), self._loader.data.lengths

        def heaviest(rows: list[int]) -> tuple[int, int]:
            parts = loader.assign(own := lengths[rows].tolist(), alone=False)
            sizes = [[own[position] for position in part] for part in parts]
            return max(max(each) * len(each) if limits.padded else sum(each) for each in sizes), len(parts)

        unseen = [[int(lengths.argmax()), *self._windows[0][1:]]] if self.steps > len(self._windows) else []
        rows = max([*self._windows, *unseen], key=heaviest)
        if (key := heaviest(rows)) not in self._taken:
            share = loader.share(lengths[rows].tolist(), lambda place: loader.data[rows[place]], (0, 1), alone=False)
            batches = share.micro_batches
            if all(each.role == Role.EXAMPLES for each in batches):  # from the second on, gradients are there already
                batches = sorted(batches, key=lambda each: _elements(each.batch))[-2:]
            self._taken[key] = self._take(Window(1, 0, batches, share.weights, len(rows), share.tokens), key[0])
        return self._taken[key]

    def _take(self, window: Window, tokens: int) -> StepBytes:
        memory, engine, before = self._memory, self._trial.engine, self._memory.live
        memory.restart()
        token = TRAINED_ENGINES.set([engine])
        try:
            with memory:
                self._trial.train_step(window)
                found = memory.peak_without_gradients - before, memory.peak - before
                self._optimizer = self._optimizer or _optimizer_bytes(engine, memory)
        finally:
            TRAINED_ENGINES.reset(token)
            OPEN.clear()
            engine.model.zero_grad()
        return StepBytes(tokens, *found, *self._optimizer)


def _engine(memory: LiveBytes, casts: bool) -> type[TorchEngine]:
    class TracedEngine(TorchEngine):
        def _distribute(self) -> None:
            self._ddp = None
            for parameter in self.trained if casts else ():
                parameter.data = parameter.data.to(self.runtime.dtype)
            memory.watch(self.model)
            Repeats(self.model, self.blocks, memory, calls_so_far)  # the start-up check counts attention's calls

        def _apply_gradients(self) -> float:
            return 1.0

    return TracedEngine


def _optimizer_bytes(engine: Any, memory: LiveBytes) -> tuple[int, int]:
    """Its state, which is in fp32 on every engine, and what a step takes beside that."""
    for parameter in engine.trained:
        parameter.grad = torch.empty_like(parameter)
    memory.restart()
    engine.optimizer.step()
    state = [each for each in tree_leaves(list(engine.optimizer.state.values())) if isinstance(each, Tensor)]
    return 4 * sum(each.numel() for each in state), memory.peak - memory.live


def _sizes(model: nn.Module, blocks: list[nn.Module]) -> Sizes:
    def count(parameters: Any) -> int:
        return sum(each.numel() for each in parameters)

    layers = (each for block in blocks for each in block.modules() if type(each).__name__ in ("Linear", "Conv1D"))
    linear = [layer.weight.numel() for layer in layers if not layer.weight.requires_grad]  # type: ignore[operator]
    total, trained = count(model.parameters()), count(each for each in model.parameters() if each.requires_grad)
    in_blocks = [count(block.parameters()) for block in blocks]
    return Sizes(
        trained, total - trained, sum(linear), max(linear, default=0), max(in_blocks, default=0), total - sum(in_blocks)
    )


def _elements(batch: Any) -> int:
    return sum(each.numel() for each in tree_leaves(batch) if isinstance(each, Tensor))
