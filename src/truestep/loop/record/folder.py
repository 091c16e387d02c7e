"""A run's folder: who holds it, its record, and its small files."""

import contextlib
import json
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from truestep.checkpoint import format
from truestep.checkpoint.disks import Disks
from truestep.checkpoint.files import set_aside, write_json
from truestep.checkpoint.reader import Checkpoint
from truestep.checkpoint.retention import remove
from truestep.config.as_json import as_json
from truestep.config.layout import Layout
from truestep.engines.agreement import on_chief
from truestep.engines.ranks import Ranks
from truestep.errors import CheckpointError, Interrupted, UsageError
from truestep.loop.record.lock import locked
from truestep.loop.record.own_files import (
    ALWAYS_WRITTEN,
    LOGS,
    MEMORY_CAPS,
    RANK_LOGS,
    RECORD,
    RESULTS,
    OwnFiles,
    files_in,
    read_record,
)
from truestep.loop.record.uploads import Uploads
from truestep.version import VERSION

T = TypeVar("T")
_BORROWED = ".borrowed.partial"


class RunFolder:
    """Nothing in the folder changes before `begin`, so a refused or finished run leaves it as it was."""

    def __init__(self, path: Path, ranks: Ranks, notify: Callable[[str], None], *, overwrite: bool) -> None:
        self.path, self.overwrite, self._ranks, self._notify = path, overwrite, ranks, notify
        self.on_begin: list[Callable[[], None]] = []
        self.record: dict[str, Any] = {}
        self.inputs: list[Path] = []
        self.will_write: list[str] = list(ALWAYS_WRITTEN)
        self.disks = Disks()
        self.uploads: Uploads | None = None  # set only on the chief

    @contextlib.contextmanager
    def held(self, url: str | None = None, patience: float = 0) -> Iterator[None]:
        """Locks the folder for this run. `url` names a store that checkpoints also go to, and come back from."""
        with contextlib.ExitStack() as stack:
            self.on_chief(lambda: stack.enter_context(locked(self.path, self._notify)))
            self.disks = Disks.of(self.path, self._ranks)
            if len(self.disks.keepers) > 1 and not url:
                raise UsageError(
                    f"Rank {self.disks.keepers[1]} does not see the chief's {self.path}. "
                    "Put --output_dir on a filesystem that all hosts share, or give --checkpoint_url."
                )
            if self._ranks.rank in self.disks.keepers[1:]:
                stack.callback(shutil.rmtree, self.path / _BORROWED, ignore_errors=True)
            self.refresh()
            if url:
                stack.enter_context(self._uploading(url, patience))
                self.refresh()
            yield

    @contextlib.contextmanager
    def _uploading(self, url: str, patience: float) -> Iterator[None]:
        def fetch() -> None:
            self.uploads = stack.enter_context(contextlib.closing(Uploads(url, self.path, self._notify, patience)))
            self.uploads.fetch(overwrite=self.overwrite)

        def any_waits(waits: bool) -> bool:
            return bool(self._ranks.max([waits])[0])

        def finish() -> str | None:
            """Returns the complaint if the store is still behind."""
            complaint = self.uploads.finish(any_waits) if self.uploads else None
            while not self.uploads and any_waits(False):
                pass
            return self._ranks.broadcast(complaint)

        with contextlib.ExitStack() as stack:
            self.on_chief(fetch)
            try:
                yield
            except Exception as error:
                # After another error, a rank may be gone.
                if (isinstance(error, Interrupted) or self._ranks.size == 1) and (complaint := finish()):
                    self._notify(f"Warning: {complaint}")
                raise
            if complaint := finish():
                raise CheckpointError(complaint)

    def opened(self, path: Path) -> Checkpoint:
        """Opens the chief's checkpoint on every rank. Other hosts get a copy, which lasts until the next call."""
        if len(self.disks.keepers) == 1:
            return Checkpoint(path)
        path, copy = self._ranks.broadcast(path), self.path / _BORROWED
        if self._ranks.rank in self.disks.keepers[1:]:
            shutil.rmtree(copy, ignore_errors=True)
        self.disks.spread(path, copy, self._ranks)
        own = self.path / path.name if self._ranks.broadcast(path.resolve().parent == self.path.resolve()) else path
        return Checkpoint(own, None if self.disks.is_with_chief else copy)

    def refresh(self) -> None:
        self.record = self.on_chief(self._checked_record)

    @property
    def files(self) -> OwnFiles:
        return OwnFiles(self.path, self.record, self.inputs)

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

    def begin(
        self, record: dict[str, Any], model_names: Callable[[], Collection[str]], step: int, *, afresh: bool
    ) -> None:
        """From here on the folder is this run's, which goes on from `step`.

        `model_names` gives the files that its final model will have. Checkpoints past `step` are set aside: they are
        damaged, or the user has gone back from them.
        """

        def later() -> list[Path]:
            return [path for own, path in format.list_checkpoints(self.path).items() if own > step]

        def prepare() -> dict[str, Any]:
            own_checkpoints = format.own_checkpoints(self.path).values()
            if self.record.get("status") == "evaluated" and not self.overwrite:
                self._move_aside(self.files.find(RESULTS))
            files = self.files
            if own_checkpoints and not self.record:  # only the record is lost, so the metrics here are this run's
                files = OwnFiles(self.path, {"model_files": []}, self.inputs)
            is_finished = self.record.get("status") == "finished" or files.find(files.model)
            last = self.path / format.folder_name(self.record.get("finished", {}).get("step", 0))
            is_only_copy = "finished" in self.record and not last.exists() and files.find(files.model)
            if ((is_finished and not own_checkpoints) or is_only_copy) and not self.overwrite:
                raise UsageError(
                    f"{self.path} holds a finished run, and not its last checkpoint. "
                    "Choose another --output_dir, or give --overwrite_output_dir to replace it."
                )
            names = [RECORD, *self.will_write, *(model_names() if any(self.path.iterdir()) else ())]
            self._make_room(files, names, may_move=self.overwrite or bool(own_checkpoints))
            if self.uploads:
                self.uploads.take_over(record, step, overwrites=afresh and self.overwrite)
            files.remove_half_written()
            files.remove(RESULTS)  # these results were an earlier final model's
            kept = files.others
            if afresh:
                kept = [] if self.overwrite else [name for name in kept if name in (RANK_LOGS, MEMORY_CAPS)]
                files.remove([*(name for name in files.others if name not in kept), *files.model])
            for checkpoint in own_checkpoints if afresh and self.overwrite else ():
                remove(checkpoint)
            (self.path / LOGS).mkdir(exist_ok=True)
            own = {"files": sorted({*kept, *self.will_write}), "model_files": [] if afresh else files.model}
            if abandoned := later():
                # With `resumed_from` in the record, the same command would go on from the newest checkpoint.
                self.write(RECORD, record | own | {"resumed_from": None})
                self._move_aside(abandoned)
            self.write(RECORD, record | own)
            return record | own

        self.record = self.on_chief(prepare)
        self.overwrite = False
        if not self.disks.is_with_chief:
            (self.path / LOGS).mkdir(exist_ok=True)
        for hook in self.on_begin:
            hook()

    def check_room(self, names: Collection[str]) -> None:
        """Refuses now, before the work is done, if `keep` could not write files of these names."""
        if not self.overwrite:
            self.on_chief(lambda: self._make_room(self.files, [RECORD, *names], may_move=False))

    def keep(self, contents: Mapping[str, Any], *, renames: Collection[str] = (), **changes: Any) -> None:
        """Writes JSON files outside of `fit`, and `changes` to the record. A run's files in `renames` are set aside."""

        def write() -> dict[str, Any]:
            files = self.files
            self._make_room(files, [RECORD, *contents], may_move=True)
            if "recipe" in self.record:
                self._move_aside(files.find(renames))
            self.record = self.record or {"status": "evaluated", "versions": {"truestep": VERSION}}
            self.update_record(files=sorted({*files.others, *contents}), **changes)
            for name, content in contents.items():
                self.write(name, content)
            return self.record

        self.record = self.on_chief(write)

    def kept(self, name: str) -> Any:
        """Returns the content of a file that `keep` wrote, or None."""
        path = self.path / name
        return self.on_chief(
            lambda: json.loads(path.read_bytes()) if name in self.files.others and path.exists() else None
        )

    def update_record(self, **changes: Any) -> None:
        self.record.update(changes)
        self.write(RECORD, self.record)

    def write(self, name: str, content: Any) -> None:
        if self._ranks.is_chief:
            write_json(self.path / name, content)

    def publish(self, staged: Path, *, only_missing: bool = False) -> None:
        """Moves a finished model's files to the top level, in place of the last one's."""
        names, files = files_in(staged), self.files
        if not only_missing:
            self._make_room(files, names, may_move=True)
        self.update_record(model_files=sorted({*names, *files.model}))
        if not only_missing:
            files.remove(name for name in files.model if name not in names)
        for name in names:
            if not (only_missing and (self.path / name).exists()):
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (staged / name).replace(self.path / name)
        self.update_record(model_files=names)

    def memory_cap(self, layout: Layout) -> int | None:
        """The micro-batch size that an earlier start on this layout was left with after running out of memory."""

        def lowest() -> int | None:
            paths = self.files.find([MEMORY_CAPS]) if MEMORY_CAPS in self.files.others and not self.overwrite else []
            entries = [json.loads(path.read_bytes()) for path in paths]
            return min((entry["cap"] for entry in entries if entry["layout"] == as_json(layout)), default=None)

        if len(self.disks.keepers) == 1:
            return self.on_chief(lowest)
        return min(filter(None, self._ranks.allgather(lowest())), default=None)

    def lower_memory_cap(self, layout: Layout, cap: int, rank: int) -> None:
        write_json(self.path / MEMORY_CAPS.replace("*", str(rank)), {"cap": cap, "layout": as_json(layout)})

    def _make_room(self, files: OwnFiles, names: Collection[str], *, may_move: bool) -> None:
        if (foreign := files.in_the_way(names)) and not may_move:
            raise UsageError(
                f"{self.path} holds {foreign[0].relative_to(self.path)}, which truestep did not write and a run would "
                "replace. Choose another --output_dir, or give --overwrite_output_dir to have it renamed."
            )
        self._move_aside(foreign)

    def _move_aside(self, paths: list[Path]) -> None:
        if moved := [f"{path.name} is now {set_aside(path).name}" for path in paths]:
            self._notify(f"{'; '.join(moved)}. Delete what you do not need.")

    def _checked_record(self) -> dict[str, Any]:
        record, own = read_record(self.path), format.own_checkpoints(self.path)
        foreign = [path for step, path in format.list_checkpoints(self.path).items() if step not in own]
        if foreign and not record:
            maker = "Hugging Face Trainer's" if format.is_from_hf_trainer(foreign[-1]) else "not truestep's"
            raise UsageError(
                f"{foreign[-1]} is {maker}: truestep can neither resume nor remove it. Choose another --output_dir. "
                f"To start from its weights, give --model_name_or_path {foreign[-1]}"
            )
        return record
