"""`truestep bench`: the user's own job, timed on several layouts."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from typing_extensions import override

from truestep.config.job import Job, RunSettings
from truestep.config.layout import NO_ZERO
from truestep.engines.internals import TorchDispatchMode
from truestep.launch.environment import threads_per_rank
from truestep.tools.layouts import as_flags, with_layout
from truestep.tools.worker import Start, WorkerFailed

_FLAGS = ("num_processes", "engine", "zero_stage", "compile", "micro_batch_tokens")


def bench(job: Job, steps: int, folder: str, start: Start, say: Callable[[str], None]) -> list[dict[str, Any]]:
    """Tries ways to share out the work, eagerly. Then compiles the fastest, and tries it with larger micro-batches."""
    recipe = dataclasses.replace(job.recipe, max_steps=steps + 3, num_train_epochs=None)
    run = RunSettings(output_dir=folder, overwrite_output_dir=True, report_to=("none",))
    job = dataclasses.replace(job, recipe=recipe, run=run)
    rows: list[dict[str, Any]] = []

    def attempt(job: Job) -> None:
        flags = as_flags(job.layout, *_FLAGS)
        say(f"Timing {flags}")
        try:
            measured = start(job.layout.num_processes, f"{__name__}:measure", job, steps, not rows)
        except WorkerFailed as error:
            if not rows or error.exit_code > 128:  # the job itself is wrong, or the user has had enough
                raise
            return
        rows.append({"job": job, "flags": flags, "breaks_even_at_step": None, **measured})

    for candidate in _distributions(with_layout(job, compile="off")):
        attempt(candidate)
    eager = min(rows, key=lambda row: row["step_seconds"])
    if job.layout.compile != "off":
        attempt(with_layout(eager["job"], compile="inductor" if job.layout.compile == "auto" else job.layout.compile))
        if (gain := eager["step_seconds"] - rows[-1]["step_seconds"]) > 0:
            cost = rows[-1]["first_step_seconds"] - eager["first_step_seconds"]
            rows[-1]["breaks_even_at_step"] = 1 + max(0, round(cost / gain))
    fastest = min(rows, key=lambda row: row["step_seconds"])
    if job.layout.micro_batch_tokens is None and fastest["larger_micro_batch"]:
        attempt(with_layout(fastest["job"], micro_batch_tokens=fastest["larger_micro_batch"]))
    operations = rows[0]["operations_a_token"]
    for row in rows:  # one peak for each number of ranks, so that their shares compare on a busy machine too
        ranks = row["job"].layout.num_processes
        row["matmul_peak"] = max(each["matmul_peak"] for each in rows if each["job"].layout.num_processes == ranks)
    for row in rows:
        row["share_of_matmul_peak"] = operations * row["tokens_per_second"] / row["matmul_peak"]
        for private in ("job", "operations_a_token", "larger_micro_batch"):
            del row[private]
    return rows


def _distributions(job: Job) -> Iterator[Job]:
    """The job's own first. Others on all devices follow, unless it has a DeepSpeed config, offload or groups."""
    yield job
    layout = job.layout
    usual = NO_ZERO | {"sequence_parallel_size": 1, "zero_stage": layout.zero_stage}
    if any(getattr(layout, name) != value for name, value in usual.items()):
        return
    devices = torch.cuda.device_count() or min(threads_per_rank(1), 2)
    options = [(1, None)] + [(devices, stage) for stage in (None, 2, 3) if devices > 1]
    for ranks, stage in options:
        changes: dict[str, Any] = {
            "num_processes": ranks,
            "engine": "deepspeed" if stage else "torch",
            "zero_stage": stage,
        }
        if any(getattr(layout, name) != value for name, value in changes.items()):
            yield with_layout(job, gradient_accumulation_steps=None, **changes)


def measure(job: Job, steps: int, counts_operations: bool) -> dict[str, Any]:
    """On each rank. Every layout gets the same windows."""
    from truestep.jobs.run import build_trial, open_job_context
    from truestep.loop.context import state_of
    from truestep.loop.steps.planned import default_micro_batch_tokens
    from truestep.loop.trainer import Trainer

    with open_job_context(job) as context:
        ranks = context.distributed
        peak = ranks.sum([_matmul_peak(context.device, state_of(context).runtime.dtype)])[0]
        loop = Trainer(build_trial(job, context), context).steps()
        first, *lines = (next(loop) for _ in range(steps + 1))
        with _MatmulCounter() as counter:
            tokens = next(loop)["tokens"] if counts_operations else 1
        loop.close()  # type: ignore[attr-defined]  # before it saves anything
        operations = ranks.sum([counter.operations])[0] / tokens
    speed = statistics.median(line["tokens"] / line["seconds"] for line in lines)
    tokens_a_step, limit = (
        statistics.fmean(line["tokens"] for line in lines),
        default_micro_batch_tokens(job.layout, ranks.device.type),
    )
    return {
        "first_step_seconds": first["seconds"],
        "step_seconds": tokens_a_step / speed,
        "tokens_per_second": speed,
        "peak_memory_bytes": lines[-1]["peak_memory_bytes"],
        "matmul_peak": peak,
        "operations_a_token": operations,
        "larger_micro_batch": 4 * limit if tokens_a_step / ranks.size > limit else None,
    }


def _matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second, at best."""
    size = 8192 if device.type == "cuda" else 1024 if dtype == torch.float32 else 256
    matrix, seconds = torch.randn(size, size, device=device, dtype=dtype), []
    for _ in range(8):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


class _MatmulCounter(TorchDispatchMode):
    """Counts the matmuls of the layers and the head. Attention's are inside its kernels, and are left out."""

    operations = 0

    @override
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.operations += 2 * args[-2].numel() * args[-1].shape[-1]
        return function(*args, **kwargs or {})
