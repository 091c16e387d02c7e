"""What a job needs, and the fastest layout that fits a device."""

import dataclasses
import datetime
from typing import Any

import torch

from truestep.config.job import Job
from truestep.config.layout import Layout
from truestep.engines.hardware import resolve_precision
from truestep.errors import UsageError, first_line
from truestep.jobs.data import prepare_data
from truestep.jobs.memory.advice import Adviser
from truestep.jobs.memory.estimate import PARTS, Estimate, Estimator
from truestep.jobs.memory.start import memory_of_rank
from truestep.loop.record.display import Display
from truestep.models.starting_point import starting_point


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
    estimator = Estimator(job, start, data, kind)
    try:
        with display.waiting("tracing a step"):
            as_given = estimator.within(layout, memory)
            found = {"task": data.task.name} | _describe(estimator, layout) | _figures(as_given)
            found["micro_batch_tokens"] = as_given.micro_batch_tokens
            adviser = Adviser(estimator, layout, memory, host_memory or 4 * memory)
            return found | (_advice(adviser, as_given) if device_memory else {})
    except UsageError:
        raise
    except Exception as error:  # any architecture may be here, and may fail in any way
        raise UsageError(
            f"{start.name} does not run without its weights: {type(error).__name__}: {first_line(error)}. "
            "Measure its memory with `truestep bench`."
        ) from error


def _describe(estimator: Estimator, layout: Layout) -> dict[str, Any]:
    trace = estimator.trace(layout)
    return {
        "device": estimator.device_type,
        "mixed_precision": layout.mixed_precision,
        "ranks": layout.num_processes or 1,
        "parameters": trace.sizes.whole.total,
        "trained_parameters": trace.sizes.whole.trained,
        "steps": trace.steps,
        "tokens": trace.tokens,
        "checkpoint_bytes": estimator.checkpoint_bytes(layout),
    }


def _figures(found: Estimate | None, suffix: str = "") -> dict[str, Any]:
    return {f"{name}_bytes{suffix}": found and getattr(found, name) for name in ("peak", *PARTS, "offloaded")}


def _advice(adviser: Adviser, as_given: Estimate) -> dict[str, Any]:
    best = adviser.fastest()
    estimator = adviser.estimator.in_8_bits() if best and "optim" in best.lean else adviser.estimator
    return {
        "longest_row": adviser.estimator.longest_row(adviser.layout, adviser.memory),
        "longest_row_with_flags": best and estimator.longest_row(best.layout, adviser.memory),
        "device_memory_bytes": adviser.memory,
        "fits_as_given": adviser.fits(as_given),
        "fits": best is not None,
        "flags": best and best.flags,
        "changes_rounding": bool(best and best.lean),
        **_figures(best.estimate if best else None, "_with_flags"),
        "suggestion": adviser.other_recipe() if best is None or best.estimate.offloaded else None,
    }
