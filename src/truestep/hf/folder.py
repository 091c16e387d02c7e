"""A script's output_dir, which transformers' Trainer shares freely with earlier runs."""

from pathlib import Path
from typing import Any

from typing_extensions import override

from truestep.checkpoint import format
from truestep.checkpoint.files import set_aside
from truestep.checkpoint.retention import remove
from truestep.loop.record.folder import RunFolder
from truestep.loop.record.own_files import RECORD, OwnFiles, read_record

PREVIOUS = "_previous_run"  # transformers uploads nothing that starts with an underscore


class TrainerFolder(RunFolder):
    """Other programs' checkpoints may be in it. `begin` renames those that are in the way."""

    def make_way(self) -> None:
        """Clears the folder for a new run. Earlier runs' checkpoints are moved into a folder of their own."""
        if notice := self.on_chief(self._move_own_run):
            self._notify(notice)
        self.refresh()

    @override
    def _checked_record(self) -> dict[str, Any]:
        return read_record(self.path)

    def _move_own_run(self) -> str | None:
        previous, checkpoints = self.path / PREVIOUS, list(format.own_checkpoints(self.path).values())
        names = [RECORD, *self.files.others] if self.record else []
        if not checkpoints and (previous.exists() or "trainer" in self.record):
            self.files.remove(names)
            return None
        if not (paths := [*checkpoints, *self.files.find(names)]):
            return None
        _make_room(previous, paths)
        for path in paths:
            (moved := previous / path.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(moved)
        return (
            f"Starting afresh. The earlier run is now in {previous}. "
            "To go on with a run, call train(resume_from_checkpoint=True)."
        )


def _make_room(previous: Path, arriving: list[Path]) -> None:
    """As in transformers' own folder, an older checkpoint goes only when a newer one has its name."""
    files = OwnFiles(previous, record := read_record(previous), ())
    files.remove([RECORD, *files.others] if record else [])
    for path in (previous / each.relative_to(previous.parent) for each in arriving):
        if path.exists():
            remove(path) if path in format.own_checkpoints(previous).values() else set_aside(path)
