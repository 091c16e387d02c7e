"""Where curves go: `--report_to`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from truestep.errors import UsageError
from truestep.loop.folder import TENSORBOARD


class Tracker(Protocol):
    def log(self, step: int, values: Mapping[str, float]) -> None: ...
    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, folder: Path, step: int, record: Mapping[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Hides the points that a stopped run drew after its checkpoint.
        self._writer = SummaryWriter(str(folder / TENSORBOARD), purge_step=step + 1 if step else None)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            tag = name.replace("eval_", "eval/", 1) if name.startswith("eval_") else f"train/{name}"
            self._writer.add_scalar(tag, value, step)

    def close(self) -> None:
        self._writer.close()


_TRACKERS = {"tensorboard": TensorBoard}


def check_trackers(names: Iterable[str]) -> None:
    for name in names:
        if name not in (*_TRACKERS, "none"):
            raise UsageError(f"--report_to cannot be {name!r}. Choose from: none, {', '.join(_TRACKERS)}.")


def open_trackers(names: Iterable[str], folder: Path, step: int, record: Mapping[str, Any]) -> list[Tracker]:
    """`step` is where the run goes on from, and `record` is run.json's content."""
    return [_TRACKERS[name](folder, step, record) for name in names if name != "none"]
