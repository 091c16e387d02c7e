"""Reads a run's folder, which may be half written: the run may be going on, or may have been killed."""

import collections
import contextlib
import itertools
import json
import math
import os
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from truestep.checkpoint.files import read_json_lines
from truestep.errors import UsageError
from truestep.loop.record.own_files import ROLLOUTS, SAMPLES

USES = {"eval": "Evaluation", "test": "Test"}  # by the prefix of their files and metrics
_LARGEST = 1e150  # beyond it a value is as good as infinite, and sums of such would overflow


@dataclass(frozen=True)
class Series:
    """A figure by step. A value that was not finite is NaN."""

    steps: np.ndarray
    values: np.ndarray

    def finite(self) -> "Series":
        kept = np.isfinite(self.values)
        return Series(self.steps[kept], self.values[kept])

    def at(self, steps: np.ndarray) -> np.ndarray:
        """NaN where there is no value."""
        if not len(self.steps):
            return np.full(len(steps), np.nan)
        index = np.searchsorted(self.steps, steps).clip(max=len(self.steps) - 1)
        return np.where(self.steps[index] == steps, self.values[index], np.nan)


NOTHING = Series(np.empty(0), np.empty(0))


@dataclass(frozen=True)
class StoredRun:
    name: str
    record: dict[str, Any]
    training: dict[str, Series]
    evaluation: dict[str, Series]
    events: list[dict[str, Any]]
    compilation: dict[str, Any]
    results: dict[str, dict[str, Any]]  # of the final model, by prefix
    details: dict[str, dict[str, Any]]
    rollouts: list[dict[str, Any]]  # the latest step's that have a reward, the best first
    samples: list[list[dict[str, Any]]]  # for each of --sample_prompts: its first and its last line

    def __getitem__(self, name: str) -> Series:
        return self.training.get(name, NOTHING)

    def steps_of(self, event: str) -> list[int]:
        return [line["step"] for line in self.events if line.get("event") == event]

    @property
    def evaluated_steps(self) -> list[int]:
        return sorted({int(step) for series in self.evaluation.values() for step in series.steps})

    @property
    def counts_tokens(self) -> bool:
        return bool((self["tokens"].values > 0).any())


def read_runs(folders: Sequence[Path]) -> list[StoredRun]:
    """A run goes by its folder's name, or by its path where two share a name."""
    given = {folder.resolve(): folder for folder in folders}
    names = collections.Counter(path.name for path in given)
    # A baseline has no steps, so the table of scores is the one place where it meets the runs.
    has_baseline = any(
        _record(path).get("status") == "evaluated" for path in given if os.access(path / "run.json", os.R_OK)
    )
    return [
        _read_run(folder, path.name if names[path.name] == 1 else str(folder), has_baseline)
        for path, folder in given.items()
    ]


def _read_run(folder: Path, name: str, needs_scores: bool) -> StoredRun:
    try:
        record = _record(folder)
        if not record:
            raise UsageError(_why_no_run(folder))
        training, evaluation = _read_metrics(folder / "metrics.jsonl")
        events = list(read_json_lines(folder / "events.jsonl"))
        results, details = _kept(folder, record, "results"), _kept(folder, record, "details")
        stops_early = record.get("run", {}).get("early_stopping_patience")
        if not (details or "test" in results or stops_early or needs_scores):
            results = {}  # the last evaluation in the summary says enough
        compilation = _object(folder / "compile.json")
        texts = _rollouts(folder), _samples(folder)
        return StoredRun(name, record, training, evaluation, events, compilation, results, details, *texts)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None


def _rollouts(folder: Path) -> list[dict[str, Any]]:
    scored = (line for line in read_json_lines(folder / ROLLOUTS) if isinstance(line.get("reward"), int | float))
    steps = (list(lines) for _, lines in itertools.groupby(scored, lambda line: line["step"]))
    return sorted(itertools.chain(*collections.deque(steps, 1)), key=lambda line: -line["reward"])


def _samples(folder: Path) -> list[list[dict[str, Any]]]:
    lines = (line for line in read_json_lines(folder / SAMPLES) if "completion" in line)
    steps = [list(own) for _, own in itertools.groupby(lines, lambda line: line["step"])]
    return list(map(list, zip(*steps[:1], *steps[1:][-1:], strict=False)))


def _record(folder: Path) -> dict[str, Any]:
    record = _object(folder / "run.json")
    return record if isinstance(versions := record.get("versions"), dict) and "truestep" in versions else {}


def _kept(folder: Path, record: dict[str, Any], kind: str) -> dict[str, dict[str, Any]]:
    """Only what the record lists: other tools write files of these names too."""
    names = {prefix: name for prefix in USES if (name := f"{prefix}_{kind}.json") in record.get("files", ())}
    return {prefix: content for prefix, name in names.items() if (content := _object(folder / name))}


def _why_no_run(folder: Path) -> str:
    if not folder.exists():
        return f"{folder} does not exist. Name a run's folder: the --output_dir that it was given."
    cause = "it is a file"
    if folder.is_dir():
        cause = "its run.json is damaged or not truestep's" if (folder / "run.json").exists() else "it has no run.json"
    near = (path for path in (folder.parent, *sorted(folder.glob("*/"))) if _record(path))
    hint = f", such as {found}" if (found := next(near, None)) else ""
    return f"{folder} is not a run's folder: {cause}. Name the --output_dir that a run was given{hint}."


def _object(path: Path) -> dict[str, Any]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


def _read_metrics(path: Path) -> tuple[dict[str, Series], dict[str, Series]]:
    # Flat (step, value) pairs, so that a million steps take little memory.
    training: dict[str, array[float]] = collections.defaultdict(lambda: array("d"))
    evaluation: dict[str, array[float]] = collections.defaultdict(lambda: array("d"))
    for line in read_json_lines(path):
        step, columns = line.pop("step"), training if "seconds" in line else evaluation
        for name, value in line.items():
            if value is None or isinstance(value, int | float):
                columns[name].extend((step, value if value is not None and abs(value) < _LARGEST else math.nan))
    return _as_series(training), _as_series(evaluation)


def _as_series(columns: dict[str, "array[float]"]) -> dict[str, Series]:
    tables = {name: np.frombuffer(pairs).reshape(-1, 2) for name, pairs in columns.items()}
    return {name: Series(*table[table[:, 0].argsort(kind="stable")].T) for name, table in tables.items()}
