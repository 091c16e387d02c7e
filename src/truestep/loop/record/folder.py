"""A run's folder: who holds it, what is truestep's in it, and its small files."""

import contextlib
import json
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from truestep.checkpoint import format
from truestep.checkpoint.files import write_json
from truestep.checkpoint.writer import remove
from truestep.config.as_json import as_json
from truestep.config.layout import Layout
from truestep.engines.agreement import on_chief
from truestep.engines.ranks import Ranks
from truestep.errors import CheckpointError, UsageError
from truestep.loop.record.lock import locked

T = TypeVar("T")

RECORD = "run.json"
METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
EVAL_RESULTS = "eval_results.json"
COMPILE_REPORT = "compile.json"
SAMPLES = "samples.jsonl"
LOGS = "logs"
TENSORBOARD = "tensorboard"
_OWN_FILES = (METRICS, EVENTS, EVAL_RESULTS, COMPILE_REPORT, SAMPLES)
_OWN_PATTERNS = (
    f"{LOGS}/rank-*.log",
    f"{TENSORBOARD}/events.out.tfevents.*",
    "profile-rank*.json",
    "memory-cap-*.json",
)
_MODEL_FILES = re.compile(r"(adapter_)?(model.*\.safetensors.*|config\.json)|pytorch_model.*\.bin")


class RunFolder:
    """Nothing in the folder changes before `begin`, so a refused or finished run leaves it as it was."""

    def __init__(self, path: Path, ranks: Ranks, *, overwrite: bool) -> None:
        self.path, self.overwrite, self._ranks = path, overwrite, ranks
        self.on_begin: list[Callable[[], None]] = []
        self.record: dict[str, Any] = {}

    @contextlib.contextmanager
    def held(self, notify: Callable[[str], None]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self.on_chief(lambda: stack.enter_context(locked(self.path, notify)))
            self._check_shared()
            self.read_record()
            yield

    def read_record(self) -> None:
        self.record = self.on_chief(self._read_record)

    def on_chief(self, action: Callable[[], T]) -> T:
        """Runs `action` on the chief. Every rank gets its result, or its error."""

        def attempt() -> T:
            try:
                return action()
            except OSError as error:
                raise CheckpointError(f"Could not write in {self.path}: {error}.") from None

        return self._ranks.broadcast(on_chief(self._ranks, attempt))  # type: ignore[return-value]

    def checkpoints(self) -> dict[int, Path]:
        return self.on_chief(lambda: format.list_checkpoints(self.path))

    def begin(self, record: dict[str, Any], *, afresh: bool) -> None:
        """From here on the folder is this run's."""
        self.record = record | {"model_files": self.record.get("model_files", [])}

        def prepare() -> None:
            for leftover in self.path.glob(".*.partial"):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
            if afresh:
                self._clear()
            (self.path / LOGS).mkdir(exist_ok=True)
            self.update_record()

        self.on_chief(prepare)
        self.overwrite = False
        for hook in self.on_begin:
            hook()

    def update_record(self, **changes: Any) -> None:
        self.record.update(changes)
        self.write(RECORD, self.record)

    def write(self, name: str, content: Any) -> None:
        if self._ranks.is_chief:
            write_json(self.path / name, content)

    def set_aside(self, checkpoint: Path) -> str:
        """Frees a checkpoint's name without losing it."""
        names = (f"set-aside-{checkpoint.name}{f'-{count}' if count else ''}" for count in range(10**6))
        return checkpoint.rename(self.path / next(name for name in names if not (self.path / name).exists())).name

    def publish(self, staged: Path) -> None:
        """Moves a finished model's files to the top level, in place of the last one's."""
        names, old = sorted(path.name for path in staged.iterdir()), self.record["model_files"]
        self.update_record(model_files=sorted({*names, *old}))
        self._remove(name for name in old if name not in names or (self.path / name).is_dir())
        for name in names:
            (staged / name).replace(self.path / name)
        staged.rmdir()
        self.update_record(model_files=names)

    def memory_cap(self, layout: Layout) -> int | None:
        """The micro-batch size that an earlier start on this layout was left with after running out of memory."""

        def lowest() -> int | None:
            entries = (
                [] if self.overwrite else [json.loads(p.read_bytes()) for p in self.path.glob("memory-cap-*.json")]
            )
            return min((entry["cap"] for entry in entries if entry["layout"] == as_json(layout)), default=None)

        return self.on_chief(lowest)

    def lower_memory_cap(self, layout: Layout, cap: int, rank: int) -> None:
        write_json(self.path / f"memory-cap-{rank}.json", {"cap": cap, "layout": as_json(layout)})

    def _read_record(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            record = json.loads((self.path / RECORD).read_bytes())
            if isinstance(record, dict) and "truestep" in record.get("versions", {}):
                return record
        checkpoints = format.list_checkpoints(self.path).values()
        foreign = [path for path in checkpoints if not (path / format.MANIFEST).exists()]
        if foreign:
            maker = "Hugging Face Trainer's" if format.is_from_hf_trainer(foreign[-1]) else "not truestep's"
            raise UsageError(
                f"{foreign[-1]} is {maker}: truestep can neither resume nor remove it. Choose another --output_dir. "
                f"To start from its weights, give --model_name_or_path {foreign[-1]}"
            )
        names = sorted(path.name for path in self.path.iterdir())
        taken = [name for name in names if name in (RECORD, *_OWN_FILES) or _MODEL_FILES.fullmatch(name)]
        if taken and not checkpoints and not self.overwrite:
            raise UsageError(
                f"{self.path} holds {taken[0]}, which truestep did not write and a run would replace. "
                "Choose another --output_dir, or give --overwrite_output_dir."
            )
        return {}

    def _clear(self) -> None:
        if self.overwrite:
            for checkpoint in format.list_checkpoints(self.path).values():
                remove(checkpoint)
        patterns = _OWN_PATTERNS if self.overwrite else _OWN_PATTERNS[1:3]  # a restart keeps its logs and its cap
        found = [path.relative_to(self.path) for pattern in patterns for path in self.path.glob(pattern)]
        self._remove([*_OWN_FILES, *map(str, found), *(self.record["model_files"] if self.overwrite else [])])

    def _remove(self, names: Any) -> None:
        for name in names:
            path = self.path / name
            if path.parent.resolve().is_relative_to(self.path.resolve()) and path.name not in ("", ".."):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)

    def _check_shared(self) -> None:
        if self._ranks.size == 1:
            return
        marker = self.path / self._ranks.broadcast(f".{uuid.uuid4().hex}.partial")
        self.on_chief(marker.touch)
        seen = self._ranks.allgather(self.path.is_dir() and marker in self.path.iterdir())
        self.on_chief(marker.unlink)
        if not all(seen):
            raise UsageError(
                f"Rank {seen.index(False)} does not see the chief's {self.path}. "
                "Put --output_dir on a filesystem that all hosts share."
            )
