"""`--checkpoint_url`: the chief keeps a copy of the run in a store, and brings it back to an empty folder."""

import json
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from truestep.checkpoint import format
from truestep.checkpoint.codec import decode
from truestep.checkpoint.files import set_aside
from truestep.checkpoint.reader import Checkpoint, Damaged
from truestep.checkpoint.remote import Remote, StoreError
from truestep.checkpoint.retention import beyond_limit, remove
from truestep.config.recipe import LENGTH_FIELDS
from truestep.errors import UsageError
from truestep.loop.record.own_files import EVENTS, METRICS, RECORD, RESULTS, SAMPLES, read_record

T = TypeVar("T")
_SMALL_FILES = (METRICS, EVENTS, SAMPLES, *RESULTS, RECORD)
_ATTEMPTS = 3  # while the run waits for the store: at its start, and at its end
_LONGEST_PAUSE = 60


class Uploads:
    def __init__(self, url: str, folder: Path, notify: Callable[[str], None], patience: float) -> None:
        """`patience`: at the end, the seconds to wait for an upload that does not get further."""
        self._remote, self._folder, self._notify, self._patience = Remote(url), folder, notify, patience
        if self._remote.local and self._remote.local.resolve() == folder.resolve():
            raise UsageError("--checkpoint_url is the run's own folder. Name another place.")
        self._limit: int | None = None
        self._current: int | None = None  # the step that is going up, which must stay on the disk meanwhile
        self._spared: set[Path] = set()  # to be removed after that
        self._lock = threading.Lock()
        self._pending: set[int] = set()
        self._best: dict[int, int | None] = {}  # the best step that each checkpoint names
        self._asked, self._done, self._failures, self._last_progress = 0, 0, 0, 0.0
        self._is_checked = self._is_closed = self._has_begun = False
        self._wake = threading.Event()

    # Before the run.

    def fetch(self, *, overwrite: bool) -> None:
        """Gets the store's newest checkpoint, unless the folder is as far."""
        remote, own = self._remote, format.own_checkpoints(self._folder)
        try:
            self._retried(remote.check_writable)
            if not overwrite:
                self._retried(lambda: self._fetch(max(own, default=-1)))
        except StoreError as error:
            if overwrite or not own:  # the store may hold days of this run
                raise UsageError(
                    f"Cannot use --checkpoint_url {remote.name}: {error}. Check the bucket and the credentials."
                ) from None
            self._notify(f"Warning: {remote.name} failed: {error}. The run resumes from its own folder.")

    def _fetch(self, newest_own: int) -> None:
        remote, steps, damage = self._remote, self._remote.steps(), []
        self._check_same_run()
        later = [step for step in reversed(steps) if step > newest_own and not self._path(step).exists()]
        for step in later:
            self._notify(f"Downloading {remote.name}/{format.folder_name(step)}.")
            try:
                remote.download(step, self._folder)
            except Damaged as error:
                damage.append(str(error))
                self._notify(f"Skipping a checkpoint. {error}")
                continue
            self._fetch_small_files()
            break
        own = format.own_checkpoints(self._folder)
        if damage and not own:
            raise UsageError(
                f"There is no valid checkpoint. {' '.join(damage)} Start afresh with --overwrite_output_dir."
            )
        best = _best_of(own[max(own)]) if own else None
        if best is not None and best in steps and not self._path(best).exists():
            remote.download(best, self._folder)

    def _fetch_small_files(self) -> None:
        own = {RECORD, *record["files"]} if "files" in (record := read_record(self._folder)) else set()
        for name in _SMALL_FILES:
            if (content := self._remote.read(name)) is not None:
                if name not in own and (self._folder / name).exists():
                    self._notify(f"{name} is now {set_aside(self._folder / name).name}.")
                (self._folder / name).write_bytes(content)

    def _check_same_run(self) -> None:
        ours, theirs = read_record(self._folder), self._remote.read(RECORD)
        if "recipe" in ours and theirs and self._remote.steps() and _run_of(ours) != _run_of(json.loads(theirs)):
            raise UsageError(
                f"{self._remote.name} holds another run than {self._folder} does. Choose another --checkpoint_url."
            )

    def _retried(self, action: Callable[[], T]) -> T:
        for attempt in range(_ATTEMPTS - 1):
            try:
                return action()
            except StoreError as error:
                self._notify(f"{self._remote.name} failed: {error}. Trying again.")
                time.sleep(2**attempt)
        return action()

    # During the run.

    def clear(self) -> None:
        if self._retried(self._remote.steps):
            self._notify(f"Removing the earlier checkpoints in {self._remote.name}, as the run starts afresh.")
        self._retried(lambda: self._remote.keep_only([]))

    def begin(self, limit: int | None) -> None:
        """Once the folder is known to hold this run. What the store lacks of it goes up first."""
        self._limit, self._is_checked = limit, False
        if not self._has_begun:
            self._has_begun = True
            threading.Thread(target=self._work, name="upload", daemon=True).start()
        self.update()

    def add(self, step: int) -> None:
        if self._current is not None and not self._failures:
            self._notify(f"Warning: uploads to {self._remote.name} are slower than the saves. The newest goes first.")
        self._pending.add(step)
        self.update()

    def remove(self, checkpoint: Path) -> None:
        """From the disk, but not while it goes up, or a slow store would never get a whole one."""
        self._spared.add(checkpoint)
        self._remove_spared()
        self.update()

    def _remove_spared(self) -> None:
        with self._lock:
            for path in self._spared - {self._current is not None and self._path(self._current)}:
                self._spared.discard(path)
                if path.exists():
                    remove(path)

    def update(self) -> None:
        self._asked += 1
        self._wake.set()

    def _work(self) -> None:
        while self._wake.wait(min(2**self._failures, _LONGEST_PAUSE) if self._failures else None) or self._failures:
            self._wake.clear()
            if self._is_closed:
                return
            asked = self._asked
            try:
                self._catch_up()
            except Exception as error:  # nothing here may end the run
                self._failures += 1
                self._notify(
                    f"Warning: could not upload to {self._remote.name}: {str(error).rstrip('.')}. "
                    f"The checkpoints in {self._folder} are intact, and it is tried again."
                )
            else:
                if self._failures:
                    self._notify(f"{self._remote.name} works again, and has caught up.")
                self._failures, self._done = 0, asked

    def _catch_up(self) -> None:
        remote = self._remote
        if not self._is_checked:
            self._check_same_run()
            self._pending |= format.own_checkpoints(self._folder).keys() - remote.steps()
            self._is_checked = True
        while True:
            with self._lock:
                self._current = step = self._next()
            try:
                remote.write(self._small_files())  # first, so that the store's lines reach as far as its checkpoints
                if step is not None:
                    remote.upload(Checkpoint(self._path(step)), self._note_progress)
                    self._pending.discard(step)
            finally:
                self._current = None
                self._remove_spared()
            self._prune()
            if step is None or not self._pending:
                return

    def _next(self) -> int | None:
        """The newest, after the best one that it names."""
        own = format.own_checkpoints(self._folder)
        self._best |= {step: _best_of(own[step]) for step in own.keys() - self._best.keys()}
        self._pending -= {step for step in self._pending.copy() if not self._path(step).exists()}
        newest = max(self._pending.copy(), default=None)
        best = None if newest is None else self._best.get(newest)
        return best if best in self._pending else newest

    def _prune(self) -> None:
        """What the folder still needs, such as the last checkpoint with a good step after it, the store keeps too."""
        if steps := self._remote.steps():
            kept = {*format.own_checkpoints(self._folder), steps[-1], self._best.get(steps[-1])}
            surplus = beyond_limit(steps, self._limit, kept)
            self._remote.keep_only([step for step in steps if step not in surplus])

    def _small_files(self) -> dict[str, bytes]:
        own = {RECORD, *read_record(self._folder).get("files", ())}
        paths = (self._folder / name for name in _SMALL_FILES if name in own)
        return {path.name: path.read_bytes() for path in paths if path.exists()}

    def _note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def _path(self, step: int) -> Path:
        return self._folder / format.folder_name(step)

    # After the run.

    def finish(self, go_on: Callable[[bool], bool]) -> None:
        """Waits for the store. `go_on` tells the other ranks whether to wait too."""
        failures = self._failures
        self._note_progress()
        if self._has_begun:
            self.update()
        if self._pending:
            self._notify(f"Waiting for the upload to {self._remote.name}.")

        def is_worth_waiting() -> bool:
            is_stalled = time.monotonic() - self._last_progress > self._patience
            return (
                self._has_begun
                and self._done < self._asked
                and self._failures < failures + _ATTEMPTS
                and not is_stalled
            )

        while go_on(is_worth_waiting()):
            time.sleep(0.1)
        if self._has_begun and self._done < self._asked:
            self._notify(
                f"Warning: {self._remote.name} is behind {self._folder}. Run the same command to upload the rest."
            )

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()


def _best_of(checkpoint: Path) -> int | None:
    try:
        return decode(Checkpoint(checkpoint).state["loop"]).get("best_step")
    except (Damaged, OSError, ValueError):  # it is damaged, or has just been removed
        return None


def _run_of(record: Mapping[str, Any]) -> Any:
    recipe = {name: value for name, value in record.get("recipe", {}).items() if name not in LENGTH_FIELDS}
    return recipe, record.get("identity")
