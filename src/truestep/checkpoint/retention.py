"""Removes checkpoints, and nothing that a user has put in one."""

import shutil
from collections.abc import Collection
from pathlib import Path

from truestep.checkpoint import format
from truestep.checkpoint.files import free_name, set_aside
from truestep.checkpoint.reader import Checkpoint
from truestep.errors import TruestepError


def surplus(run: Path, limit: int | None, kept: Collection[int | None]) -> list[Path]:
    checkpoints = format.own_checkpoints(run)
    removable = [path for step, path in checkpoints.items() if step not in kept]
    return removable[: max(len(checkpoints) - (limit or len(checkpoints)), 0)]


def remove(checkpoint: Path) -> None:
    try:
        stored = Checkpoint(checkpoint)
    except TruestepError:  # nothing tells which files are its own
        set_aside(checkpoint)
        return
    if checkpoint.is_symlink():
        checkpoint.unlink()
        return
    kept, own = free_name(checkpoint), {format.MANIFEST, *stored.files, *stored.extras}
    for path in [path.relative_to(checkpoint) for path in checkpoint.rglob("*") if not path.is_dir()]:
        if path.as_posix() not in own:
            (kept / path).parent.mkdir(parents=True, exist_ok=True)
            (checkpoint / path).rename(kept / path)
    # Renamed first, so that a kill leaves no half-removed folder under a checkpoint's name.
    aside = checkpoint.with_name(f".{checkpoint.name}.partial")
    shutil.rmtree(aside, ignore_errors=True)
    checkpoint.rename(aside)
    shutil.rmtree(aside)
