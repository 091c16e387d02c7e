"""A rank's peak memory: a traced step, what its engine keeps, and what the process takes beside tensors."""

import copy
import dataclasses
from dataclasses import dataclass
from typing import Any, Self

import psutil

from truestep.config.job import Job, ModelSettings
from truestep.config.layout import SHORT_ROWS, Layout
from truestep.engines.device_traits import traits_of
from truestep.engines.hardware import DTYPES
from truestep.jobs.memory.footprint import Footprint
from truestep.jobs.memory.sizes import bytes_in_8_bits, is_quantized
from truestep.jobs.memory.trace import StepBytes, Trace
from truestep.jobs.policy import is_in_4bit
from truestep.jobs.prepare import PreparedData
from truestep.loop.steps.planned import default_micro_batch_tokens
from truestep.models.large.quantized import has_4_bits, method_of
from truestep.models.positions import position_limit
from truestep.models.starting_point import StartingPoint

CUDA_CONTEXT = 750e6  # with the libraries' workspaces
_SLACK = {"cuda": 0.05, "cpu": 0.1}  # what an allocator cannot reuse, of the tensors that come and go
_FIRST_USE = 100e6  # on a CPU: the code and buffers that the first step touches
_DEEPSPEED = 100e6  # what importing DeepSpeed takes
# glibc seldom reuses the hole that a large temporary leaves. Measured, in fp32 copies of the largest gradient.
_HOLES_IN_16_BITS = {"torch": 1, "fsdp": 2, "deepspeed": 2}
_NF4_BYTES = 0.5 + 4 / 64  # half a byte a weight, and a scale for each block of 64
_FEWEST_TOKENS = 128
_LONGEST_ROW = 2**20  # for a model that states no limit
_NO_STEP = StepBytes(0, 0, 0, accumulates=False)
PARTS = ("weights", "gradients", "optimizer_state", "activations", "other")


@dataclass(frozen=True)
class Estimate:
    """One rank's estimated memory, in bytes."""

    weights: int
    gradients: int
    optimizer_state: int
    activations: int  # and whatever else is there only for a moment: what the peak adds to the three above
    other: int
    offloaded: int  # in the host's memory or on NVMe, beside all that
    mapped: int  # among `other`: pages of the model's files, which the kernel drops when memory is short
    micro_batch_tokens: int | None
    heaviest_tokens: int

    @property
    def parts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in PARTS}

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    @property
    def needed(self) -> int:
        return self.peak - self.mapped


class Estimator:
    """Estimates one recipe's memory on any layout whose precision is resolved."""

    def __init__(self, job: Job, start: StartingPoint, data: PreparedData, device_type: str) -> None:
        self.job, self.start, self._data, self.device_type = job, start, data, device_type
        self._traces: dict[tuple[Any, ...], Trace] = {}
        self._idle = CUDA_CONTEXT if device_type == "cuda" else psutil.Process().memory_info().rss + _FIRST_USE
        self._is_in_8_bits = False

    def in_8_bits(self) -> Self:
        """The same job with `--optim adamw_8bit`. It shares the traces, which the optimizer does not change."""
        other = copy.copy(self)
        other._is_in_8_bits = True
        return other

    def for_model(self, model: ModelSettings) -> Self:
        other = copy.copy(self)
        other.job, other._traces = dataclasses.replace(self.job, model=model), {}
        return other

    def trace(self, layout: Layout) -> Trace:
        is_cast = layout.engine == "deepspeed" or (layout.engine == "fsdp" and not is_quantized(self.job, self.start))
        casts = not layout.master_weights or (is_cast and layout.mixed_precision != "no")
        names = ("mixed_precision", "gradient_checkpointing", *SHORT_ROWS)
        if (key := (casts, *(getattr(layout, name) for name in names))) not in self._traces:
            self._traces[key] = Trace(self.job, self.start, self._data, layout, self.device_type, casts=casts)
        return self._traces[key]

    def within(self, layout: Layout, memory: float) -> Estimate:
        """Estimates with the largest micro-batches that fit `memory`, unless the layout sets their size or none fit."""
        found = first = self.estimate(layout, self._default_tokens(layout))
        if layout.micro_batch_tokens or self.without_activations(layout).needed > memory:
            return first
        tokens = 1 << (first.heaviest_tokens - 1).bit_length()
        while found.needed > memory and (tokens := tokens // 2) >= _FEWEST_TOKENS:
            if (smaller := self.estimate(layout, tokens)).heaviest_tokens < found.heaviest_tokens:
                found = smaller
        return found

    def estimate(self, layout: Layout, micro_batch_tokens: int | None) -> Estimate:
        steps = self.trace(layout).steps_of(micro_batch_tokens)
        found = max((self._with(layout, step) for step in steps), key=lambda each: each.peak)
        heaviest = max(step.tokens for step in steps)
        return dataclasses.replace(found, micro_batch_tokens=micro_batch_tokens, heaviest_tokens=heaviest)

    @property
    def longest_example(self) -> int:
        return int(self._data.train.lengths.max())  # type: ignore[union-attr]

    def longest_row(self, layout: Layout, memory: float) -> int | None:
        """The most tokens that a sequence may have within `memory` and the model's positions, for a causal model."""
        trace, limit = self.trace(layout), position_limit(self.start.config) or _LONGEST_ROW
        if not trace.has_long_rows:
            return None
        last, tokens = (0, self.without_activations(layout).needed), min(limit, 4096)
        if last[1] > memory:
            return 0
        for _ in range(5):  # memory is nearly linear in the tokens, so each guess goes by the last two
            needed = self._with(layout, trace.step_on_row(tokens)).needed
            slope, last = max((needed - last[1]) / (tokens - last[0]), 1), (tokens, needed)
            tokens = max(min(int(tokens + (memory - needed) / slope), limit, 16 * tokens), 2)
            if abs(tokens - last[0]) <= tokens / 100:
                break
        return tokens if tokens == limit else tokens - tokens % _FEWEST_TOKENS

    def without_activations(self, layout: Layout) -> Estimate:
        """Estimates all but the activations. That needs no traced step, so it is quick."""
        return self._with(layout, _NO_STEP)

    def least(self, layout: Layout) -> float:
        """Returns the bytes that no run on this layout can do without. That needs no traced step."""
        # A CPU may page frozen weights in from their files, and files that are quantized may hold them in any width.
        counts_frozen = self.device_type == "cuda" and method_of(self.start.config) is None
        return self._footprint(layout).least(counts_frozen=counts_frozen)

    def checkpoint_bytes(self, layout: Layout) -> int:
        footprint = self._footprint(layout)
        stored = footprint.sizes.whole.trained if footprint.sizes.is_adapter else footprint.sizes.whole.total
        return (4 if layout.master_weights else 2) * stored + footprint.optimizer.state

    def _default_tokens(self, layout: Layout) -> int | None:
        is_unlimited = layout.per_device_train_batch_size and traits_of(self.device_type).fills_stated_batches
        return layout.micro_batch_tokens or (
            None if is_unlimited else default_micro_batch_tokens(layout, self.device_type)
        )

    def _footprint(self, layout: Layout) -> Footprint:
        """Any trace will do, as all have the same parameters."""
        trace, config = next(iter(self._traces.values()), None) or self.trace(layout), self.start.config
        optimizer = bytes_in_8_bits(trace.sizes.trained_shapes) if self._is_in_8_bits else trace.optimizer
        method = method_of(config) or ""
        has_8_bits = "fp8" in method or (method == "bitsandbytes" and not has_4_bits(config))
        width = None if not is_quantized(self.job, self.start) else 1.0 if has_8_bits else _NF4_BYTES
        return Footprint(layout, trace.sizes, optimizer, self.device_type, width)

    def _with(self, layout: Layout, step: StepBytes) -> Estimate:
        footprint = self._footprint(layout)
        held, sizes, mapped = footprint.of(step), footprint.sizes, 0
        other = self._idle + _SLACK[self.device_type] * held.at_peak
        if self.device_type == "cpu":
            dtype = DTYPES[layout.mixed_precision]
            holes = _HOLES_IN_16_BITS[layout.engine] * (dtype.itemsize == 2) * 4 * sizes.largest_trained
            if is_in_4bit(self.job, self.start) and self.start.config.dtype == dtype and layout.engine == "torch":
                mapped = dtype.itemsize * sizes.whole.frozen_linear  # the weights that stay whole keep their files open
            has_flat_masters = layout.zero_stage in (1, 2) or layout.offload_optimizer_device != "none"
            if has_flat_masters and dtype.itemsize == 2 and layout.master_weights:
                holes += 4 * sizes.whole.total  # measured: DeepSpeed's set-up leaves holes of about one fp32 model
            other += _DEEPSPEED * (layout.engine == "deepspeed") + holes + mapped
        parts = held.weights, held.gradients, held.optimizer_state, held.at_peak - held.gradients, other
        return Estimate(*map(round, (*parts, held.offloaded + step.offloaded, mapped)), None, step.tokens)  # type: ignore[call-arg]
