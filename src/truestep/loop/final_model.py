"""A run's final model. The first trained model goes to the folder's top level, and each other one to model-NAME/."""

import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from safetensors import SafetensorError

from truestep.checkpoint import format
from truestep.checkpoint.discovery import candidates, first_valid
from truestep.checkpoint.reader import Checkpoint
from truestep.errors import CheckpointError, UsageError
from truestep.loop.progress import Progress
from truestep.loop.record.own_files import files_in, read_record
from truestep.loop.state import LoopState


def model_names(state: LoopState, engines: Iterable[str]) -> list[str]:
    """Returns the names of the files that the final model will have, before there are weights to write."""
    first, *others = engines
    with tempfile.TemporaryDirectory(prefix="truestep-") as aside:
        if first in state.write_assets:
            state.write_assets[first](Path(aside))
        assets = files_in(Path(aside))
    return [*assets, "model.safetensors", *(f"model-{name}/model.safetensors" for name in others)]


def write_model(state: LoopState, checkpoint: Checkpoint, *, only_missing: bool = False) -> None:
    folder = state.folder
    staged = folder.path / ".model.partial"

    def write() -> None:
        shutil.rmtree(staged, ignore_errors=True)
        try:
            for index, name in enumerate(checkpoint.state["engines"]):
                state.libraries.export(
                    checkpoint, name, staged / f"model-{name}" if index else staged, state.final_dtype
                )
            folder.publish(staged, only_missing=only_missing)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(
                f"Could not write the final model in {folder.path}: {error}. {checkpoint.path} is intact. "
                "If the disk is full, free some space and run the same command again."
            ) from None
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    folder.on_chief(write)


def checkpoint_of_step(step: int, last: Path, progress: Progress, state: LoopState | None = None) -> Checkpoint:
    """Returns the checkpoint that holds the final model, which is either the `last` one or the best."""
    path = last.with_name(format.folder_name(step))
    path = Path(progress.best_path) if progress.best_path and step == progress.best_step else path
    if not (state.folder.on_chief(path.exists) if state else path.exists()):
        others = f"use the model that is in {last.parent} itself, or name another checkpoint"
        if state and state.folder.record.get("status") != "finished":
            others = "or take the last step's with --load_best_model_at_end false"
        raise UsageError(f"The run's final model is that of step {step}, and {path} is gone. Restore it, {others}.")
    return first_valid([path], print, state.ranks, state.folder.opened) if state else first_valid([path], print)


def checkpoint_to_use(path: Path, notify: Callable[[str], None]) -> Checkpoint:
    """Returns the checkpoint at `path`. Of a run's folder it returns the final one, or the last if unfinished."""
    record, paths = read_record(path), candidates(path)
    if record.get("status") == "failed":
        raise UsageError(f"The run in {path} diverged, so it has no final model. Name one of its checkpoints.")
    checkpoint = first_valid(paths, notify)
    if record.get("status") == "finished" and record["final_step"] != checkpoint.step:
        return checkpoint_of_step(record["final_step"], checkpoint.path, Progress.of(checkpoint))
    if record.get("status") != "finished" and checkpoint.path != path:
        notify(f"{path} has no final model yet, so {checkpoint.path.name} is used.")
    return checkpoint


def refuse_outdated_model(folder: Path) -> None:
    """A finished run that is made longer keeps its earlier final model until it finishes again."""
    record = read_record(folder)
    if record.get("model_files") and record.get("status") != "finished" and format.own_checkpoints(folder):
        raise UsageError(
            f"The run in {folder} has gone on since it wrote the model there, and has not finished. Finish it, or "
            f"take the model from `truestep export {folder} --output_dir NEW`, which also takes one of its checkpoints."
        )
