"""Metrics, averaged over ranks, calls or steps."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

_POSITIONS = ("step", "epoch", "peak_memory_bytes")


def means_by_name(lines: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Averages each metric over the lines that have it."""
    names = {name: None for line in lines for name in line}
    return {name: sum(values := [line[name] for line in lines if name in line]) / len(values) for name in names}


def period_summary(steps: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Averages the steps' finite metrics. The step, the epoch, the peak memory and the rate keep their last value."""
    finite = [
        {name: value for name, value in step.items() if isinstance(value, int | float) and math.isfinite(value)}
        for step in steps
    ]
    summary = means_by_name(finite)
    for step in finite:
        summary |= {name: step[name] for name in step if name in _POSITIONS or name.endswith("learning_rate")}
    if summary.get("tokens"):
        summary["tokens_per_second"] = summary["tokens"] / summary["seconds"]
    return summary
