"""The run's record of steps, evaluations and events, kept by the chief."""

import contextlib
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TextIO

from truestep.checkpoint.files import read_json_lines, write_json_lines
from truestep.config.as_json import finite_or_null
from truestep.errors import CheckpointError
from truestep.loop.record.own_files import EVENTS, METRICS
from truestep.loop.record.trackers import Tracker


class MetricsLog:
    def __init__(self, folder: Path | None, step: int, evaluated_step: int | None, trackers: list[Tracker]) -> None:
        """Goes on from `step`, dropping what a stopped run wrote after its checkpoint. Other ranks give no folder."""
        self._trackers = trackers
        self._files: dict[str, TextIO] = {}
        for name in (METRICS, EVENTS) if folder is not None else ():
            assert folder is not None
            _keep_until(folder / name, step, evaluated_step)
            self._files[name] = (folder / name).open("a", encoding="utf-8", buffering=1)

    def add(self, metrics: Mapping[str, Any]) -> None:
        self._write(METRICS, metrics)

    def event(self, step: int, kind: str, **details: Any) -> None:
        self._write(EVENTS, {"step": step, "event": kind, "time": round(time.time(), 3), **details})

    def track(self, step: int, metrics: Mapping[str, Any]) -> None:
        curves = {name: value for name, value in metrics.items() if _is_number(value) and name not in ("step", "steps")}
        for tracker in self._trackers:
            tracker.log(step, curves)

    def flush(self) -> None:
        """Syncs the files before a checkpoint, so that their lines survive a power cut if the checkpoint does."""
        for file in self._files.values():
            os.fsync(file.fileno())

    def close(self) -> None:
        resources: list[TextIO | Tracker] = [*self._files.values(), *self._trackers]
        for resource in resources:
            with contextlib.suppress(OSError):  # a full disk has been reported by the write that met it
                resource.close()

    def _write(self, name: str, line: Mapping[str, Any]) -> None:
        if file := self._files.get(name):
            try:
                file.write(json.dumps(finite_or_null(line)) + "\n")
            except OSError as error:
                raise CheckpointError(f"Could not write {file.name}: {error}. Checkpoints are intact.") from None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _keep_until(path: Path, step: int, evaluated_step: int | None) -> None:
    def is_kept(line: dict[str, Any]) -> bool:
        is_evaluation = any(name.startswith("eval_") for name in line)
        return line["step"] < step or (line["step"] == step and (evaluated_step == step or not is_evaluation))

    write_json_lines(path, filter(is_kept, read_json_lines(path)))
