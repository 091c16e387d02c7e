"""A run's checkpoints: taking them, keeping the right ones, and going on from one."""

import collections
import dataclasses
import functools
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from truestep.checkpoint import format
from truestep.checkpoint.codec import decode, encode
from truestep.checkpoint.reader import Checkpoint
from truestep.checkpoint.retention import remove, surplus
from truestep.checkpoint.writer import Writer
from truestep.config.as_json import as_json
from truestep.loop.callbacks import Callback, EarlyStopping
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
        self._writer = Writer(state.ranks, state.folder.disks)
        self._uploads = state.folder.uploads
        self._unannounced: Path | None = None
        self._unproven: tuple[int, int | None] | None = None  # the last save's step, and the best one that it names
        self._remover = ThreadPoolExecutor(1)
        self._removals: list[Future[None]] = []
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
        self.prune()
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

        log.flush()
        upload = functools.partial(self._uploads.add, step) if self._uploads else None
        self._writer.save(self.path(step), saved, self._source.engines, write_extras, upload)
        self.saved_step, self._unannounced = step, self.path(step)
        self._unproven = step, state.progress.best_step
        log.event(step, "save", seconds=round(time.perf_counter() - started, 4))

    def wait(self) -> None:
        """Waits until the last checkpoint is complete, and tells the callbacks of it."""
        self._writer.wait()
        self._state.runtime.note_progress()
        path, self._unannounced = self._unannounced, None
        if path:
            for callback in self._callbacks.values():
                callback.on_checkpoint(self._context, path)

    def prune(self, *, at_end: bool = False) -> None:
        """Call after `wait`. Older checkpoints go only after a finite step from the newest, which may have diverged."""
        kept = (self._state.step, self._state.progress.best_step) if at_end else self._unproven
        if kept is None or not (at_end or self._state.progress.good_step > kept[0]):
            return
        self._unproven = None
        self._finish_removals()
        for path in surplus(self._state.folder.path, self._limit, kept) if self._state.ranks.is_chief else ():
            self._removals.append(self._remover.submit(self._remove, path))
        if at_end:
            self._finish_removals()

    def restore(self, stored: Checkpoint, *, same_evaluation: bool) -> None:
        saved, state = stored.state, self._state
        self._source.load(stored, decode(saved["source"]))
        state.progress = Progress.of(stored)
        if not same_evaluation:
            state.progress.forget_evaluations(due=self._source.evaluates)
            for scheduler in (engine.scheduler for engine in self._source.engines.values()):
                if isinstance(scheduler, ReduceLROnPlateau):
                    scheduler.best = scheduler.mode_worse
        state.tuner.restore(decode(saved["compile"]))
        for name in self._callbacks.keys() | saved["callbacks"].keys():
            if not same_evaluation and isinstance(self._callbacks.get(name), EarlyStopping):
                continue
            if name in self._callbacks and name in saved["callbacks"]:
                self._callbacks[name].load_state_dict(decode(saved["callbacks"][name]))
            elif saved["callbacks"].get(name):
                state.notice(f"The checkpoint has state for the callback {name}, which this run does not use.")
        state.step = stored.step
        state.progress.stopped_early &= saved["total_steps"] == state.total_steps
        state.notice(f"Resuming from {stored.path}.")
        if stored.path.resolve() == self.path(stored.step).resolve():
            self.saved_step = stored.step
            self._unproven = stored.step, Progress.of(stored).best_step
        elif state.progress.best_step is not None and state.progress.best_path is None:
            state.progress.best_path = str(
                stored.path.resolve().with_name(format.folder_name(state.progress.best_step))
            )

    def close(self) -> None:
        self._writer.close()
        self._finish_removals()
        self._remover.shutdown()

    def _remove(self, path: Path) -> None:
        self._uploads.remove(path) if self._uploads else remove(path)

    def _finish_removals(self) -> None:
        while self._removals:
            if error := self._removals.pop().exception():
                self._state.notice(f"Warning: an old checkpoint could not be removed: {error}.")


def _by_name(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    seen: collections.Counter[str] = collections.Counter()
    named = {}
    for callback in callbacks:
        name = type(callback).__name__
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name}-{seen[name]}"] = callback
    return named
