"""Builds a job's own trial on fake tensors, and takes its heaviest step."""

import copy
import dataclasses
import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from typing_extensions import override

from truestep.api import LIBRARIES
from truestep.config.job import Job
from truestep.config.layout import NO_ZERO, Layout
from truestep.data.batching.window import Role, Window
from truestep.engines.device_traits import traits_of
from truestep.engines.internals import cpu_has, tree_leaves
from truestep.engines.plain import TorchEngine
from truestep.engines.ranks import NoOtherRanks
from truestep.engines.tracing import LiveBytes, Repeats
from truestep.errors import UsageError
from truestep.jobs.memory.sizes import OptimizerBytes, is_quantized, optimizer_bytes, sizes_of
from truestep.jobs.models import models_for
from truestep.jobs.prepare import PreparedData
from truestep.loop.context import Context
from truestep.loop.record.display import Display
from truestep.loop.record.folder import RunFolder
from truestep.loop.state import LoopState
from truestep.loop.steps.examples import GlobalBatch
from truestep.loop.steps.planned import step_source
from truestep.loop.steps.planner import Planner
from truestep.loop.trial import Trial
from truestep.models.forward.attention import calls_so_far
from truestep.models.starting_point import StartingPoint
from truestep.tasks.long_rows import objection_to_long_rows
from truestep.tasks.pairs.sequences import stretched

_SCANNED_EXAMPLES = 20_000


@dataclass(frozen=True)
class StepBytes:
    tokens: int  # in the heaviest micro-batch
    activations: int
    with_gradients: int  # the most that activations and whole gradients come to at one time
    accumulates: bool  # the step has several micro-batches
    offloaded: int = 0  # the blocks' inputs that a GPU has moved to the host


class Trace:
    """A job's trial on fake tensors. With `casts`, its weights are kept in `layout`'s resolved precision."""

    def __init__(
        self, job: Job, start: StartingPoint, data: PreparedData, layout: Layout, device_type: str, *, casts: bool
    ) -> None:
        if data.trial_class.prepare is not Trial.prepare:
            raise UsageError(f"--task {data.task.name} makes its examples as it runs, so its memory cannot be planned.")
        widens = device_type == "cpu" and not cpu_has("bf16")
        self._memory, self._taken = LiveBytes(widens_products=widens), dict[Any, StepBytes]()
        batch = job.recipe.global_batch_size or layout.implied_batch_size
        alone = dataclasses.replace(layout, **NO_ZERO, engine="torch", master_weights=True)
        alone = dataclasses.replace(alone, compile="off", dataloader_num_workers=0)
        alone = dataclasses.replace(alone, mixed_precision=layout.mixed_precision.replace("fp16", "bf16"))  # type: ignore[arg-type]
        ranks, display = NoOtherRanks(), Display(None)
        folder = RunFolder(Path(), ranks, display.notice, overwrite=True)  # nothing reads or writes it
        ranks.arrange(layout.sequence_parallel_size)
        state = LoopState(
            dataclasses.replace(job.recipe, global_batch_size=batch), alone, ranks, folder, display, [], LIBRARIES
        )
        state.weightless, state.engine_class, state.description["data"] = True, _engine(self._memory, casts), {}
        start = dataclasses.replace(start, config=copy.deepcopy(start.config))
        with self._memory:
            self._trial = trial = data.trial_class(
                context := Context(state), models_for(job, start, data, state, None), data
            )
            state.description["shares_prefixes"] = trial.shares_prefixes
        if hasattr(trial.path, "rule"):
            trial.path.rule = dataclasses.replace(trial.path.rule, device_type=device_type)
        if trial.path.vision and traits_of(device_type).batches_images:
            trial.path.vision.one_at_a_time = False
        source: Any = step_source(trial, context)
        source.start(None)
        first_rank = NoOtherRanks.first_of(layout.data_parallel_size)
        self._planner, self._data = dataclasses.replace(source.planner, ranks=first_rank), source.examples.data
        epochs = job.recipe.num_train_epochs or 0
        self.steps: int = job.recipe.max_steps or math.ceil(round(epochs * source.steps_per_epoch, 6))
        self._windows = list(itertools.islice(source.examples.rows(self.steps), max(_SCANNED_EXAMPLES // batch, 1)))
        engine: Any = trial.engine
        self.sizes = sizes_of(engine.model, engine.blocks, engine.optimizer)
        self._accumulates, self._offloaded = batch > layout.data_parallel_size, 0.0  # bytes for each token of a row
        if layout.activation_offloading and device_type == "cuda":
            table = engine.model.get_input_embeddings().weight
            self._offloaded = len(engine.blocks) * table.shape[1] * table.element_size() / layout.sequence_parallel_size
        self.optimizer: OptimizerBytes = engine.optimizer_bytes
        if device_type == "cuda" and is_quantized(job, start):
            # Under CUDA's autocast, adapters on 4-bit layers share their input. Elsewhere each keeps a copy of its own.
            for layer in (each for each in engine.model.modules() if hasattr(each, "cast_input_dtype_enabled")):
                layer.cast_input_dtype_enabled = False

    @property
    def tokens(self) -> int:
        """The tokens of the whole run. Steps past the scanned ones are taken to have the mean of those."""
        scanned = sum(int(self._data.lengths[rows].sum()) for rows in self._windows)
        return round(scanned * self.steps / len(self._windows))

    def steps_of(self, micro_batch_tokens: int | None) -> list[StepBytes]:
        """The heaviest step of one micro-batch, and the heaviest of several, where the run has such steps.

        In the second kind the activations come on top of the gradients, so it may hold more with fewer tokens.
        """
        limits = dataclasses.replace(self._planner.limits, tokens=micro_batch_tokens)
        planner, lengths = dataclasses.replace(self._planner, limits=limits), self._data.lengths
        unseen = [[int(lengths.argmax()), *self._windows[0][1:]]] if self.steps > len(self._windows) else []
        heaviest: dict[bool, tuple[tuple[int, int], list[int]]] = {}
        for rows in (*self._windows, *unseen):
            parts = planner.assign(own := lengths[rows].tolist())
            sizes = [[own[position] for position in part] for part in parts]
            key = max(max(each) * len(each) if limits.padded else sum(each) for each in sizes), len(parts)
            heaviest[len(parts) > 1] = max(heaviest.get(len(parts) > 1, (key, rows)), (key, rows))
        for key, rows in heaviest.values():
            if key not in self._taken:
                self._taken[key] = self._take(
                    planner, lengths[rows].tolist(), [self._data[row] for row in rows], key[0]
                )
        return [self._taken[key] for key, _ in heaviest.values()]

    @property
    def has_long_rows(self) -> bool:
        """Whether the settings for long rows apply to this model."""
        return not objection_to_long_rows(self._trial.path)

    def step_on_row(self, tokens: int) -> StepBytes:
        """A step whose micro-batches are each one sequence of that length, or a pair of them."""
        example = stretched(self._data[int(self._data.lengths.argmax())], tokens)
        limits = dataclasses.replace(self._planner.limits, examples=1, min_parts=1)
        planner = Planner(self._trial, limits, NoOtherRanks(), lockstep=False, trains=True)
        count, length = 1 + self._accumulates, len(example.input_ids)
        return self._take(planner, [length] * count, [example] * count, length)

    def _take(self, planner: Planner, lengths: list[int], examples: list[Any], tokens: int) -> StepBytes:
        own = planner.plan(GlobalBatch(0, 1, 0, lengths, examples.__getitem__))
        batches = own.micro_batches
        if all(each.role == Role.EXAMPLES for each in batches):  # from the second on, gradients are there already
            batches = sorted(batches, key=lambda each: _elements(each.batch))[-2:]
        memory, engine, before = self._memory, self._trial.engine, self._memory.live
        passes = planner.on_device(batches, planner.ranks.device)
        memory.restart()
        try:
            with memory:
                self._trial.train_step(Window(1, 0, passes, own.weights, len(examples), tokens, engines=[engine]))
        finally:
            engine.model.zero_grad()
        peaks = memory.peak_without_gradients - before, memory.peak - before
        return StepBytes(tokens, *peaks, len(batches) > 1, round(tokens * self._offloaded))


def _engine(memory: LiveBytes, casts: bool) -> type[TorchEngine]:
    class TracedEngine(TorchEngine):
        @override
        def _distribute(self) -> None:
            self._ddp = None
            memory.watch(self.model)
            self.optimizer_bytes = optimizer_bytes(self.optimizer, memory)  # every engine steps in fp32
            for parameter in self.model.parameters() if casts else ():
                if parameter.is_floating_point():
                    parameter.data = parameter.data.to(self.runtime.dtype)
            Repeats(self.model, self.blocks, memory, calls_so_far)  # the start-up check counts attention's calls

        @override
        def _apply_gradients(self) -> float:
            return 1.0

    return TracedEngine


def _elements(batch: Any) -> int:
    return sum(each.numel() for each in tree_leaves(batch) if isinstance(each, Tensor))
