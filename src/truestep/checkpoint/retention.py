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
    return [checkpoints[step] for step in beyond_limit(list(checkpoints), limit, kept)]


def beyond_limit(steps: list[int], limit: int | None, kept: Collection[int | None]) -> list[int]:
    return [step for step in steps if step not in kept][: max(len(steps) - (limit or len(steps)), 0)]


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
