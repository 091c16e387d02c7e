"""What the page says in words and numbers."""

import datetime
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from truestep.config.record import flattened, settings_in
from truestep.tools.report.charts import work_unit
from truestep.tools.report.figures import ABSENT, duration, number
from truestep.tools.report.runs import Series, StoredRun

Cells = dict[str, list[str]]  # a row's name, and a cell for each run


def status(run: StoredRun) -> str:
    """A run that was killed could not say so, and looks like one that is going on."""
    said = run.record.get("status")
    return said if said in ("finished", "stopped", "failed", "evaluated") else "unfinished"


def summary(runs: Sequence[StoredRun]) -> Cells:
    unit = work_unit(runs)
    has_scores = all("eval" in run.results for run in runs)
    columns = [_summary(run, unit, has_scores) for run in runs]
    for run, column in zip(runs[1:], columns[1:], strict=True):
        gaps = np.abs(run["loss"].values - runs[0]["loss"].at(run["loss"].steps))
        if np.isfinite(gaps).any():
            column["Largest gap to the first run's loss"] = number(np.nanmax(gaps))
    return _side_by_side(columns)


def settings(runs: Sequence[StoredRun]) -> Cells:
    return _side_by_side([dict(flattened(settings_in(run.record))) for run in runs])


def asked(row: Any) -> str:
    """A row of --sample_prompts as text."""
    cells = (row if isinstance(row, dict) else {}).values()
    turns = (turn for cell in cells for turn in (cell if isinstance(cell, list) else [cell]))
    return "\n".join(str(turn.get("content", turn) if isinstance(turn, dict) else turn) for turn in turns)


def differing(table: Cells) -> Cells:
    return {name: cells for name, cells in table.items() if len(set(cells)) > 1}


def step_time(run: StoredRun) -> dict[str, float]:
    """The mean seconds of a step's parts. Each start's first step warms up, and counts only if there is no other."""
    timed = run["seconds"].finite()
    if not len(timed.steps):
        return {}
    is_first = np.isin(timed.steps - 1, [timed.steps[0] - 1, *run.steps_of("resume")])
    steps = timed.steps if is_first.all() else timed.steps[~is_first]
    names = ("seconds", "data_seconds", "rollout_seconds", "optimizer_seconds")
    whole, data, rollouts, optimizer = (float(np.nan_to_num(run[name].at(steps)).mean()) for name in names)
    saving = sum(line.get("seconds") or 0 for line in run.events if line.get("event") == "save") / len(timed.steps)
    rest = "forward and backward" if "data_seconds" in run.training else "train_batch"
    parts = {"data": data - rollouts, "rollouts": rollouts, rest: whole - data - optimizer}
    parts |= {"optimizer": optimizer, "saving": saving}
    return {name: seconds for name, seconds in parts.items() if seconds > 0}


def interruptions(run: StoredRun) -> Iterator[tuple[int, str, str]]:
    """Each stop and resume: its step, its time, and what happened."""
    for line in run.events:
        if line.get("event") in ("stop", "resume"):
            stopped = f"Stopped by {line.get('signal')}"
            what = stopped if line["event"] == "stop" else f"Resumed on {_layout(line.get('layout') or {})}"
            time = datetime.datetime.fromtimestamp(line.get("time", 0), datetime.UTC)
            yield line["step"], f"{time:%Y-%m-%d %H:%M} UTC", what


def _summary(run: StoredRun, unit: str, has_scores: bool) -> dict[str, str]:
    """With `has_scores`, a table gives the final model's evaluation, and the last one need not be spelled out."""
    record, timed = run.record, run["seconds"].finite()
    done, total = int(timed.steps.max(initial=0)), record.get("total_steps")
    rows = {"Steps": f"{done:,} of {total:,}" if total else f"{done:,}"}
    if status(run) == "evaluated":
        rows["Steps"] = "none: a baseline"
    elif run.results and "final_step" in record:
        rows["Steps"] += ", stopped early" if done < (total or 0) else ""
        rows["Final model"] = f"that of step {record['final_step']:,}"
    if model := record.get("model", {}).get("model_name_or_path"):
        rows["Model"] = f"{model} ({record.get('task')})"
    if "layout" in record and "deepspeed_engines" not in record:  # those follow their own config, and not the layout
        rows["Layout"] = f"{_layout(record.get('layout', {}))}, {record.get('device')}"
    if len(run["loss"].steps):
        rows["Last loss"] = _last(run["loss"])
    shown = [name for name in run.evaluation if (name == "eval_loss" if has_scores else name != "eval_samples")]
    rows |= {f"Last {name}": _last(run.evaluation[name]) for name in shown}
    if not run.evaluation and "eval_loss" in run.results.get("eval", {}):
        rows["Last eval_loss"] = number(run.results["eval"]["eval_loss"])
    if skipped := len(run["skipped"].steps):
        rows["Skipped steps"] = f"{skipped:,}, first at step {run['skipped'].steps[0]:,.0f}"
    if (seconds := timed.values.sum()) > 0:
        slowest = f"{duration(timed.values.max())} (step {timed.steps[timed.values.argmax()]:,.0f})"
        rows["Time in steps"] = duration(seconds)
        rows["Median and slowest step"] = f"{duration(float(np.median(timed.values)))}, {slowest}"
        rows["Throughput"] = f"{number(np.nansum(run[unit].values) / seconds)} {unit}/s"
    if len(memory := run["peak_memory_bytes"].finite().values):
        rows["Peak memory of a rank"] = f"{memory.max() / 2**30:.2f} GiB"
    return rows


def _last(series: Series) -> str:
    return f"{number(series.values[-1])} (step {series.steps[-1]:,.0f})"


def _layout(layout: Mapping[str, Any]) -> str:
    ranks = layout.get("num_processes") or 1
    engines = {"deepspeed": f"ZeRO-{layout.get('zero_stage')}", "fsdp": "FSDP"}
    engine = engines.get(layout.get("engine", ""), "DDP" if ranks > 1 else "PyTorch")
    precision = layout.get("mixed_precision", "no").replace("no", "fp32")
    return f"{ranks} rank{'s' * (ranks > 1)}, {engine}, {precision}"


def _side_by_side(columns: Sequence[Mapping[str, str]]) -> Cells:
    names: list[str] = []
    for column in columns:  # a row that only a later run has still goes beside its neighbour
        place = 0
        for name in column:
            if name not in names:
                names.insert(place, name)
            place = names.index(name) + 1
    return {name: [column.get(name, ABSENT) for column in columns] for name in names}
