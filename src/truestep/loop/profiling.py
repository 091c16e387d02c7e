"""`--profile`, and the memory figure in each step's metrics."""

import contextlib
import resource
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

_SKIPPED, _RECORDED = 2, 3  # the first steps compile and fill caches


@contextlib.contextmanager
def profiling(trace: Path | None, steps: float) -> Iterator[Callable[[], None]]:
    """Yields what to call after each step."""
    if trace is None or not steps:
        yield lambda: None
        return
    skipped = int(min(_SKIPPED, steps - 1))
    schedule = torch.profiler.schedule(wait=max(skipped - 1, 0), warmup=min(skipped, 1), active=_RECORDED, repeat=1)
    with torch.profiler.profile(
        schedule=schedule, on_trace_ready=lambda p: p.export_chrome_trace(str(trace))
    ) as profiler:
        yield profiler.step


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
