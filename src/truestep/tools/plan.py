"""What a job needs, and the fastest layout that fits a device."""

import dataclasses
import datetime
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from truestep.config.job import Job
from truestep.config.layout import NO_ZERO, Layout
from truestep.engines.hardware import resolve_precision
from truestep.errors import UsageError
from truestep.loop.record.display import Display
from truestep.models.large.quantized import method_of
from truestep.models.starting_point import StartingPoint, starting_point
from truestep.tasks.job_data import prepare_data
from truestep.tasks.memory.estimate import Estimate, Estimator
from truestep.tasks.memory.start import memory_of_rank
from truestep.tasks.model import is_in_4bit
from truestep.tasks.prepare import PreparedData
from truestep.tools.layouts import as_flags

_ZERO = {"engine": "deepspeed"}
_OFFLOADED = _ZERO | {"offload_optimizer_device": "cpu"}
# Rules of thumb: a step's time against DDP's, and a micro-batch's fixed cost in tokens.
_ENGINES: list[tuple[dict[str, Any], float, int]] = [
    ({"engine": "torch"}, 1.0, 256),
    (_ZERO | {"zero_stage": 1}, 1.02, 256),
    (_ZERO | {"zero_stage": 2}, 1.05, 512),
    ({"engine": "fsdp"}, 1.1, 1024),
    (_OFFLOADED | {"zero_stage": 2}, 2.5, 1024),
    (_OFFLOADED | {"zero_stage": 3, "offload_param_device": "cpu"}, 4.0, 2048),
]
_RECOMPUTING = 4 / 3
_SUGGESTED_RANK = 16


def plan(
    job: Job, device_memory: int | None, host_memory: int | None, display: Display, *, on_cpu: bool
) -> dict[str, Any]:
    start = starting_point(job.model)
    data = prepare_data(job, start, datetime.date.today().isoformat(), None, display)
    if device_memory and not on_cpu:
        kind, precision = "cuda", job.layout.mixed_precision.replace("auto", "bf16")
    else:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        kind, precision = device.type, resolve_precision(job.layout, device, display.notice)
    layout = dataclasses.replace(job.layout, mixed_precision=precision)  # type: ignore[arg-type]
    memory = device_memory or memory_of_rank(device, (layout.num_processes or 1) if kind == "cpu" else 1)
    planner = _Planner(job, start, data, layout, kind, memory, host_memory or 4 * memory)
    try:
        with display.waiting("tracing a step"):
            return planner.as_given() | (planner.advice() if device_memory else {})
    except UsageError:
        raise
    except Exception as error:  # any architecture may be here, and may fail in any way
        cause = str(error).partition("\n")[0]
        raise UsageError(
            f"{start.name} does not run without its weights: {type(error).__name__}: {cause}. "
            "Measure its memory with `truestep bench`."
        ) from error


@dataclasses.dataclass
class _Planner:
    job: Job
    start: StartingPoint
    data: PreparedData
    layout: Layout
    device_type: str
    memory: float
    host_memory: float

    def __post_init__(self) -> None:
        self._estimator = Estimator(self.job, self.start, self.data, self.device_type)
        self._is_quantized = is_in_4bit(self.job, self.start) or method_of(self.start.config) is not None

    def as_given(self) -> dict[str, Any]:
        found, trace = self._estimator.within(self.layout, self.memory), self._estimator.trace(self.layout)
        return {
            "task": self.data.task.name,
            "device": self.device_type,
            "mixed_precision": self.layout.mixed_precision,
            "ranks": self.layout.num_processes or 1,
            "parameters": trace.sizes.trained + trace.sizes.frozen,
            "trained_parameters": trace.sizes.trained,
            "steps": trace.steps,
            "tokens": trace.tokens,
            "micro_batch_tokens": found.micro_batch_tokens,
            "peak_bytes": found.peak,
            **{f"{name}_bytes": size for name, size in found.parts.items()},
            "offloaded_bytes": found.offloaded,
            "checkpoint_bytes": self._estimator.checkpoint_bytes(self.layout),
        }

    def advice(self) -> dict[str, Any]:
        best, suggestion = self._fastest(), None
        advice = {
            "device_memory_bytes": self.memory,
            "fits_as_given": self._fits(self._estimator.within(self.layout, self.memory)),
            "fits": best is not None,
            "flags": best and _flags(*best),
            "peak_bytes_with_flags": best and best[1].peak,
            "offloaded_bytes_with_flags": best and best[1].offloaded,
        }
        for changes in self._other_recipes() if best is None or best[1].offloaded else ():
            job = dataclasses.replace(self.job, model=dataclasses.replace(self.job.model, **changes))
            plain = dataclasses.replace(self.layout, **NO_ZERO, engine="torch")
            if other := dataclasses.replace(self, job=job, layout=plain, host_memory=0)._fastest():
                words = " ".join(f"--{name} {str(value).lower()}" for name, value in changes.items())
                suggestion = f"{words} {_flags(*other)}"
                break
        return advice | {"suggestion": suggestion}

    def _other_recipes(self) -> Iterator[dict[str, Any]]:
        lora = {} if self.job.model.lora_r or self.start.adapter else {"lora_r": _SUGGESTED_RANK}
        yield from [lora] if lora else []
        yield from [] if self._is_quantized else [lora | {"load_in_4bit": True}]

    def _fits(self, found: Estimate) -> bool:
        return found.peak <= self.memory and found.offloaded <= self.host_memory

    def _fastest(self) -> tuple[Layout, Estimate] | None:
        best, least = None, math.inf
        for layout, factor, overhead in sorted(self._layouts(), key=lambda each: each[1]):
            if factor < least and self._fits(self._estimator.without_activations(layout)):
                found = self._estimator.within(layout, self.memory)
                if self._fits(found) and (cost := factor * (1 + overhead / found.heaviest_tokens)) < least:
                    best, least = (layout, found), cost
        return best

    def _layouts(self) -> Iterator[tuple[Layout, float, int]]:
        """A DeepSpeed config is kept, as it may hold part of the recipe."""
        others = [(NO_ZERO | own, factor, overhead) for own, factor, overhead in _ENGINES]
        engines = [(dict[str, Any](), 1.0, 512)] if self.layout.deepspeed else others
        for (own, factor, overhead), recomputes in itertools.product(engines, (False, True)):
            layout = dataclasses.replace(self.layout, **own, gradient_checkpointing=recomputes, micro_batch_tokens=None)
            offloads, shards = (
                layout.offload_optimizer_device != "none",
                layout.engine == "fsdp" or layout.zero_stage == 3,
            )
            helps = (
                self.device_type == "cuda" if offloads else layout.engine == "torch" or (layout.num_processes or 1) > 1
            )
            if not own or (helps and not (shards and self._is_quantized)):
                yield layout, factor * (_RECOMPUTING if recomputes else 1), overhead


def _flags(layout: Layout, found: Estimate) -> str:
    layout = dataclasses.replace(layout, micro_batch_tokens=found.micro_batch_tokens)
    names = ["engine", "zero_stage", "offload_optimizer_device", "offload_param_device"] * (not layout.deepspeed)
    names += ["gradient_checkpointing", "micro_batch_tokens"]
    return as_flags(layout, *(name for name in names if getattr(layout, name) not in ("none", False)))
