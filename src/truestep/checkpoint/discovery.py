"""Finds the newest checkpoint that is valid, the same one on all ranks."""

from collections.abc import Callable, Iterable
from pathlib import Path

from truestep.checkpoint import format
from truestep.checkpoint.reader import Checkpoint, Damaged
from truestep.engines.agreement import failing_together
from truestep.engines.ranks import Ranks
from truestep.errors import UsageError


def candidates(path: Path) -> list[Path]:
    """`path` if it is a checkpoint, or else the checkpoints in that run's folder, newest first."""
    if not path.is_dir():
        raise UsageError(f"There is no checkpoint at {path}. Give a checkpoint-N folder, or a run's folder.")
    found = list(format.list_checkpoints(path).values())[::-1]
    is_checkpoint = (path / format.MANIFEST).exists() or (path / format.ENGINES).exists()
    if is_checkpoint or (not found and format.is_from_hf_trainer(path)):
        return [path]
    if not found:
        raise UsageError(f"{path} holds no checkpoint. Give a checkpoint-N folder, or a run's folder.")
    return found


def first_valid(
    paths: Iterable[Path],
    notify: Callable[[str], None],
    ranks: Ranks | None = None,
    opened: Callable[[Path], Checkpoint] = Checkpoint,
    start_afresh: str = "start afresh with --overwrite_output_dir",
) -> Checkpoint:
    """Each rank checks a share of the files."""
    skipped: list[str] = []
    for path in paths:
        try:
            with failing_together(ranks):
                checkpoint = opened(path)
                checkpoint.check(*((ranks.rank, ranks.size) if ranks else ()))
        except Damaged as error:
            skipped.append(str(error))
            continue
        for message in skipped:
            notify(f"Skipping a checkpoint. {message}")
        return checkpoint
    raise UsageError(f"There is no valid checkpoint. {' '.join(skipped)} Restore one from a copy, or {start_afresh}.")
