"""A rank's peak memory: a traced step, and what each engine keeps of the model's state."""

import dataclasses
from dataclasses import dataclass

import psutil

from truestep.config.job import Job
from truestep.config.layout import Layout
from truestep.engines.hardware import DTYPES
from truestep.loop.steps.planned import DEFAULT_MICRO_BATCH_TOKENS
from truestep.models.large.quantized import method_of
from truestep.models.starting_point import StartingPoint
from truestep.tasks.memory.trace import Sizes, StepBytes, Trace
from truestep.tasks.model import is_in_4bit
from truestep.tasks.prepare import PreparedData

CUDA_CONTEXT = 750e6  # with the libraries' workspaces
_SLACK = {"cuda": 0.05, "cpu": 0.1}  # what an allocator cannot reuse, of the tensors that come and go
_FIRST_USE = 100e6  # on a CPU: the code and buffers that the first step touches
_DEEPSPEED = 100e6  # its import
_NF4_BYTES = 0.5 + 4 / 64  # and a scale for each block of 64
_ZERO_LIVE = 1e9  # DeepSpeed keeps up to this many parameters gathered
_FEWEST_TOKENS = 128


@dataclass(frozen=True)
class Estimate:
    """In bytes, for one rank."""

    weights: int
    gradients: int
    optimizer_state: int
    activations: int
    other: int
    offloaded: int  # in the host's memory or on NVMe, beside all that
    micro_batch_tokens: int | None
    heaviest_tokens: int

    @property
    def parts(self) -> dict[str, int]:
        return {
            name: getattr(self, name) for name in ("weights", "gradients", "optimizer_state", "activations", "other")
        }

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


class Estimator:
    """For one recipe, on any layout whose precision is resolved."""

    def __init__(self, job: Job, start: StartingPoint, data: PreparedData, device_type: str) -> None:
        self._job, self._start, self._data, self._device_type = job, start, data, device_type
        self._is_quantized = is_in_4bit(job, start) or method_of(start.config) is not None
        self._traces: dict[tuple[bool, bool], Trace] = {}
        self._idle = CUDA_CONTEXT if device_type == "cuda" else psutil.Process().memory_info().rss + _FIRST_USE

    def trace(self, layout: Layout) -> Trace:
        casts = layout.engine != "torch" and layout.mixed_precision != "no"
        if (key := (casts, layout.gradient_checkpointing)) not in self._traces:
            self._traces[key] = Trace(self._job, self._start, self._data, layout, self._device_type, casts=casts)
        return self._traces[key]

    def within(self, layout: Layout, memory: float) -> Estimate:
        """With the largest micro-batches that fit, unless the layout says how large they are, or none do."""
        found = first = self.estimate(layout, self._default_tokens(layout))
        if layout.micro_batch_tokens or self.without_activations(layout).peak > memory:
            return first
        tokens = 1 << (first.heaviest_tokens - 1).bit_length()
        while found.peak > memory and (tokens := tokens // 2) >= _FEWEST_TOKENS:
            if (smaller := self.estimate(layout, tokens)).heaviest_tokens < found.heaviest_tokens:
                found = smaller
        return found

    def estimate(self, layout: Layout, micro_batch_tokens: int | None) -> Estimate:
        trace = self.trace(layout)
        return self._on_engine(layout, trace.sizes, trace.step(micro_batch_tokens), micro_batch_tokens)

    def without_activations(self, layout: Layout) -> Estimate:
        """From any trace that there is, so it is quick."""
        trace = next(iter(self._traces.values()), None) or self.trace(layout)
        step = dataclasses.replace(trace.any_step(), activations=0, with_gradients=0)
        return self._on_engine(layout, trace.sizes, step, None)

    def checkpoint_bytes(self, layout: Layout) -> int:
        trace = self.trace(layout)
        frozen = 0 if trace.is_adapter else trace.sizes.frozen
        return 4 * (trace.sizes.trained + frozen) + trace.any_step().optimizer_state

    def _default_tokens(self, layout: Layout) -> int | None:
        is_unlimited = layout.per_device_train_batch_size and self._device_type == "cuda"
        return layout.micro_batch_tokens or (None if is_unlimited else DEFAULT_MICRO_BATCH_TOKENS[self._device_type])

    def _on_engine(self, layout: Layout, sizes: Sizes, step: StepBytes, tokens: int | None) -> Estimate:
        ranks, stage, width = layout.num_processes or 1, layout.zero_stage or 0, DTYPES[layout.mixed_precision].itemsize
        total, whole = sizes.trained + sizes.frozen, 4.0 * sizes.trained  # whole: the trained ones in fp32
        frozen, activations, offloaded = float(width * sizes.frozen), float(step.activations), 0.0
        if self._is_quantized:  # a layer's matrix is unpacked while it is in use
            frozen += (_NF4_BYTES - width) * sizes.frozen_linear + width * sizes.largest
        state, buffers, idle = step.optimizer_state / ranks, step.optimizer_work / ranks, self._idle
        if layout.engine == "fsdp":
            gathered: float = sizes.outside_blocks + 2 * sizes.block
            weights, gradients = (whole + frozen) / ranks + width * gathered, whole / ranks
            # A group is gathered into one buffer, and its gradients are copied into another to be reduced.
            buffers += max(sizes.outside_blocks, sizes.block) * (width + (width + 4) * sizes.trained / total)
        elif stage == 0:
            weights, gradients, state = whole + frozen, whole * (2 if ranks > 1 else 1), step.optimizer_state  # buckets
            activations, buffers = max(step.with_gradients - whole, step.optimizer_work, 0), 0
        else:
            low, masters = width * sizes.trained + frozen, whole / ranks
            gradients = whole + masters if stage == 1 else masters * (2 if stage == 2 else 1)
            if stage == 3:
                gathered = total if total < _ZERO_LIVE else _ZERO_LIVE + sizes.outside_blocks + sizes.block
                is_away = layout.offload_param_device != "none"
                low, offloaded = width * gathered + (not is_away) * low / ranks, is_away * low / ranks
            if layout.offload_optimizer_device != "none" and self._device_type == "cuda":
                offloaded += 2 * masters + state
                gradients, masters, state = gradients if stage == 1 else 0, 0, 0
            weights, idle = low + masters, idle + _DEEPSPEED * (self._device_type == "cpu")
            buffers += 4 * max(sizes.outside_blocks, sizes.block) * sizes.trained / total  # gradients on their way
        other = idle + buffers + _SLACK[self._device_type] * (activations + gradients)
        return Estimate(*map(round, (weights, gradients, state, activations, other, offloaded)), tokens, step.tokens)  # type: ignore[call-arg]
