"""A run's checkpoints: taking them, keeping the right ones, and the final model."""

import collections
import dataclasses
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from truestep.checkpoint import format
from truestep.checkpoint.codec import decode, encode
from truestep.checkpoint.export import export_engine
from truestep.checkpoint.reader import Checkpoint
from truestep.checkpoint.writer import Writer, remove
from truestep.config.as_json import as_json
from truestep.errors import CheckpointError
from truestep.loop.callbacks import Callback
from truestep.loop.context import Context, state_of
from truestep.loop.progress import Progress
from truestep.loop.record.metrics_log import MetricsLog
from truestep.loop.steps.source import StepSource


class CheckpointManager:
    def __init__(self, context: Context, source: StepSource, callbacks: Sequence[Callback], limit: int | None) -> None:
        self._state = state = state_of(context)
        self.saved_step: int | None = None
        self._context, self._source, self._limit = context, source, limit
        self._callbacks = _by_name(callbacks)
        self._writer = Writer(state.ranks)
        self._unannounced: Path | None = None
        state.runtime.before_weights_change = self._writer.wait_for_tensors

    def path(self, step: int) -> Path:
        return self._state.folder.path / format.folder_name(step)

    @property
    def busy(self) -> bool:
        return self._writer.busy

    def save(self, log: MetricsLog) -> None:
        state, step = self._state, self._state.step
        if self.saved_step == step:
            return
        started = time.perf_counter()
        self.wait()
        saved: dict[str, Any] = {
            "step": step,
            "total_steps": state.total_steps,
            "recipe": as_json(state.recipe),
            "layout": as_json(state.layout),
            "identity": self._source.identity(),
            "loop": encode(dataclasses.asdict(state.progress), "the loop"),
            "compile": encode(state.tuner.state(), "the compiler"),
        }

        def write_extras(folder: Path) -> None:
            saved["source"] = encode(self._source.save(folder / format.USER), "the trial")
            saved["callbacks"] = {name: encode(each.state_dict(), name) for name, each in self._callbacks.items()}
            for name, write in state.write_assets.items():
                if state.ranks.is_chief and name in self._source.engines:
                    write(folder / format.ASSETS / name)

        best = state.progress.best_step

        def on_commit() -> None:
            self.prune(step, best)

        log.flush()
        self._writer.save(self.path(step), saved, self._source.engines, write_extras, on_commit)
        self.saved_step, self._unannounced = step, self.path(step)
        log.event(step, "save", seconds=round(time.perf_counter() - started, 4))

    def wait(self) -> None:
        """Until the last save is whole."""
        self._writer.wait()
        self._state.runtime.note_progress()
        path, self._unannounced = self._unannounced, None
        for callback in self._callbacks.values() if path else ():
            assert path is not None
            callback.on_checkpoint(self._context, path)

    def prune(self, latest: int, best: int | None) -> None:
        checkpoints = format.list_checkpoints(self._state.folder.path)
        removable = [path for step, path in checkpoints.items() if step not in (latest, best)]
        for path in removable[: max(len(checkpoints) - (self._limit or len(checkpoints)), 0)]:
            remove(path)

    def restore(self, stored: Checkpoint) -> None:
        saved, state = stored.state, self._state
        self._source.load(stored, decode(saved["source"]))
        state.progress = Progress(**decode(saved["loop"]))
        state.tuner.restore(decode(saved["compile"]))
        for name in self._callbacks.keys() | saved["callbacks"].keys():
            if name in self._callbacks and name in saved["callbacks"]:
                self._callbacks[name].load_state_dict(decode(saved["callbacks"][name]))
            elif saved["callbacks"].get(name):
                state.notice(f"The checkpoint has state for the callback {name}, which this run does not use.")
        state.step = stored.step
        state.progress.stopped_early &= saved["total_steps"] == state.total_steps
        state.notice(f"Resuming from {stored.path}.")
        if stored.path.resolve() == self.path(stored.step).resolve():
            self.saved_step = stored.step
        elif state.progress.best_step is not None and state.progress.best_path is None:
            state.progress.best_path = str(
                stored.path.resolve().with_name(format.folder_name(state.progress.best_step))
            )

    def export(self, checkpoint: Checkpoint) -> None:
        """The first trained model goes to the folder's top level, and each other one to model-NAME/."""
        folder = self._state.folder
        staged = folder.path / ".model.partial"

        def write() -> None:
            try:
                for index, name in enumerate(self._source.engines):
                    export_engine(checkpoint, name, staged / f"model-{name}" if index else staged)
            except (OSError, SafetensorError) as error:
                shutil.rmtree(staged, ignore_errors=True)
                raise CheckpointError(
                    f"Could not write the final model in {folder.path}: {error}. {checkpoint.path} is intact. "
                    "If the disk is full, free some space and run the same command again."
                ) from None
            folder.publish(staged)

        folder.on_chief(write)

    def close(self) -> None:
        self._writer.close()


def _by_name(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    seen: collections.Counter[str] = collections.Counter()
    named = {}
    for callback in callbacks:
        name = type(callback).__name__
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name}-{seen[name]}"] = callback
    return named
