"""`--checkpoint_url`: the chief keeps a copy of the run in a store, and brings it back to an empty folder.

docs/large-models.md states the protocol. In short: only the holder of the lease changes the store, only once the store
is known to hold this run, and it removes only what it has seen there.
"""

import contextlib
import functools
import json
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from truestep.checkpoint import format
from truestep.checkpoint.codec import decode
from truestep.checkpoint.files import replace_text, set_aside, write_json
from truestep.checkpoint.lease import Lease
from truestep.checkpoint.reader import Checkpoint, Damaged
from truestep.checkpoint.remote import Remote, StoreError
from truestep.checkpoint.retention import beyond_limit, remove
from truestep.config.as_json import as_json
from truestep.config.recipe import LENGTH_FIELDS, Recipe
from truestep.errors import CheckpointError, UsageError
from truestep.loop.record.own_files import DOWNLOADED, EVENTS, METRICS, RECORD, RESULTS, SAMPLES, read_record, record_in
from truestep.version import VERSION

T = TypeVar("T")
_SMALL_FILES = (METRICS, EVENTS, SAMPLES, *RESULTS, RECORD)
_ATTEMPTS = 3  # while the run waits for the store: at its start, and at its end
_LONGEST_PAUSE = 60


class Uploads:
    def __init__(self, url: str, folder: Path, notify: Callable[[str], None], patience: float) -> None:
        """`patience` is how many seconds the run's end waits for an upload that makes no progress."""
        self._remote, self._folder, self._notify, self._patience = Remote(url), folder, notify, patience
        if self._remote.local and self._remote.local.resolve() == folder.resolve():
            raise UsageError("--checkpoint_url is the run's own folder. Name another place.")
        self._lease = Lease(self._remote, folder)
        self._own_runs: list[Any] = []  # the runs that the store may hold, if it holds any
        self._start = -1  # the step that the run goes on from
        self._damaged: set[int] = set()  # steps, here or in the store, that the run must not resume from
        self._refusal: UsageError | None = None  # why the store may no longer be changed
        self._limit: int | None = None
        self._current: int | None = None  # the step that is going up, which must stay on the disk meanwhile
        self._spared: set[Path] = set()  # checkpoints to remove once they are no longer going up
        self._lock, self._changing = threading.Lock(), threading.Lock()  # for the disk, and for the store
        self._pending: set[int] = set()
        self._best: dict[int, int | None] = {}  # the best step that each checkpoint names
        self._asked, self._done, self._failures, self._last_progress = 0, 0, 0, 0.0
        self._has_answered = self._is_checked = self._is_closed = self._has_begun = False
        self._wake = threading.Event()

    # Before the run.

    def fetch(self, *, overwrite: bool) -> None:
        """Takes the lease, and gets the store's newest checkpoint, unless the folder has a valid one as new."""
        try:
            self._retried(lambda: self._lease.take(self._notify))
            if not overwrite:
                self._retried(self._fetch)
            self._has_answered = True
        except StoreError as error:
            if overwrite or not format.own_checkpoints(self._folder):  # the store may hold days of this run
                raise self._unusable(error) from None
            self._notify(f"Warning: {self._remote.name} failed: {error}. The run resumes from its own folder.")
        self._own_runs = [_run_of(read_record(self._folder))]
        self._start = max(format.own_checkpoints(self._folder), default=-1)

    def _fetch(self) -> None:
        steps, damage = self._remote.listing().whole, []
        if steps and "recipe" in (ours := read_record(self._folder)):
            self._check_holds([_run_of(ours), None])
        local, start = format.list_checkpoints(self._folder), None
        if max(steps, default=-1) > max(format.own_checkpoints(self._folder), default=-1):
            self._fetch_small_files()  # first: a folder that has a checkpoint is taken to have its metrics too
        for step in sorted({*steps, *local}, reverse=True) if steps else ():
            try:
                if self._get(step, steps):
                    start = step
                    break
            except Damaged as error:
                damage.append(str(error))
                self._damaged.add(step)
                self._notify(f"Skipping a checkpoint. {error}")
        if damage and not format.own_checkpoints(self._folder):
            raise UsageError(
                f"There is no valid checkpoint. {' '.join(damage)} Start afresh with --overwrite_output_dir."
            )
        best = None if start is None else _best_of(self._path(start))
        if best is not None and best != start:
            try:
                self._get(best, steps)
            except Damaged as error:  # A run that turns out to need its best checkpoint is refused then.
                self._notify(f"Going on without the best checkpoint. {error}")

    def repair(self, checkpoint: Path) -> None:
        """Replaces one of the folder's checkpoints by the store's copy, if it is damaged."""
        for step, path in format.list_checkpoints(self._folder).items():
            if path.name == checkpoint.name and self._has_answered:
                self._retried(functools.partial(self._get, step, self._retried(self._remote.listing).whole))

    def _get(self, step: int, stored: list[int]) -> bool:
        """Whether the folder has a valid checkpoint of this step, after a download if it needs one."""
        path, complaint = self._path(step), ""
        if path.exists():
            try:
                Checkpoint(path).check()
                return True
            except (Damaged, UsageError) as error:  # a script's checkpoint without its manifest looks like Trainer's
                complaint = f"{error} " if isinstance(error, Damaged) else ""
        if step in stored:
            self._notify(f"{complaint}Downloading {self._remote.name}/{path.name}.")
            self._remote.download(step, self._folder)
        return step in stored

    def _fetch_small_files(self) -> None:
        if not (theirs := self._stored_record()):
            return
        ours = read_record(self._folder)
        names = [name for name in _SMALL_FILES if name != RECORD and name in theirs.get("files", _SMALL_FILES)]
        contents = {name: content for name in names if (content := self._remote.read(name)) is not None}
        for name in {RECORD, *contents} - ({RECORD, *ours["files"]} if "files" in ours else set()):
            if (self._folder / name).exists():
                self._notify(f"{name} is now {set_aside(self._folder / name).name}.")
        write_json(self._folder / RECORD, theirs | {DOWNLOADED: ours.get(DOWNLOADED, "recipe" not in ours)})
        for name, content in contents.items():
            replace_text(self._folder / name, content.decode(errors="replace"))

    def take_over(self, record: Mapping[str, Any], step: int, *, overwrites: bool) -> None:
        """Before the folder changes for the run of `record`, which goes on from `step`."""
        before, later = read_record(self._folder), {own for own in format.own_checkpoints(self._folder) if own > step}
        goes_back = bool(later and record.get("resumed_from"))
        self._damaged |= later  # or the user has gone back from them
        # To have downloaded a run does not make it this folder's to remove.
        self._own_runs = [_run_of(record), *([] if overwrites and before.get(DOWNLOADED) else [_run_of(before)])]
        self._start, self._is_checked, must_answer = step, False, overwrites or goes_back
        try:
            if self._has_answered or must_answer:
                with self._changing:
                    self._retried(lambda: self._reconcile(overwrites=overwrites, goes_back=goes_back))
        except StoreError as error:
            if must_answer:  # or the next start would download what this one has left behind
                raise self._unusable(error) from None

    def _reconcile(self, *, overwrites: bool = False, goes_back: bool = False) -> None:
        """Leaves the store with no checkpoint but those that lead up to the run's start."""
        remote = self._remote
        self._lease.take(self._notify)
        self._lease.check()
        steps, record = remote.listing().whole, self._stored_record()
        if steps or record.get("status") in ("finished", "evaluated"):
            self._check_holds([run for run in self._own_runs if run] + ([None] if steps and not overwrites else []))
        elif not record:
            self._claim()
        left = steps if overwrites else [step for step in steps if step > self._start]
        if not (overwrites or goes_back or self._damaged.issuperset(left)):
            raise UsageError(
                f"{remote.name} has reached step {left[-1]}, which is further than where this run began. "
                "Give another --checkpoint_url to keep this run, or another --output_dir to go on from there."
            )
        if left and overwrites:
            self._notify(f"Removing the earlier checkpoints in {remote.name}, as the run starts afresh.")
        elif left:
            names = ", ".join(map(format.folder_name, left))
            self._notify(f"In {remote.name}, {names} will no longer be resumed. Delete what you do not need.")
        for step in left:  # the newest last, so that a kill leaves the store where it was
            self._lease.check()
            remote.remove(step) if overwrites else remote.abandon(step)
        if not overwrites:
            self._pending |= {
                step
                for step, path in format.own_checkpoints(self._folder).items()
                if step <= self._start and not (step in steps and self._is_stored(path))
            }
        self._is_checked = True

    def _claim(self) -> None:
        """A record goes up first, so that the files beside it are known as truestep's after a kill."""
        if name := next((name for name in _SMALL_FILES if self._remote.read(name) is not None), None):
            raise UsageError(
                f"{self._remote.name} holds {name}, which truestep did not write and a run would replace. "
                "Choose another --checkpoint_url, or move that file."
            )
        self._remote.write(RECORD, json.dumps({"versions": {"truestep": VERSION}}).encode())

    def _is_stored(self, checkpoint: Path) -> bool:
        with contextlib.suppress(FileNotFoundError):  # it has just been pruned
            own = (checkpoint / format.MANIFEST).read_bytes()
            return self._remote.read(f"{checkpoint.name}/{format.MANIFEST}") == own
        return True

    def _stored_record(self) -> dict[str, Any]:
        return record_in(self._remote.read(RECORD) or b"")

    def _check_holds(self, runs: list[Any]) -> None:
        if _run_of(self._stored_record()) not in runs:
            raise UsageError(
                f"{self._remote.name} holds another run. Choose another --checkpoint_url, or empty that one yourself."
            )

    def _unusable(self, error: StoreError) -> UsageError:
        return UsageError(
            f"Cannot use --checkpoint_url {self._remote.name}: {error}. Check the bucket and the credentials."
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

    def begin(self, limit: int | None) -> None:
        """Starts uploading, once the folder is known to hold this run. What the store lacks goes up first."""
        self._limit = limit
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
        """Removes a checkpoint from the disk, but not during its upload, or a slow store would never get one."""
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
                with self._changing:
                    self._catch_up()
            except UsageError as error:
                self._refusal = error
                self._notify(f"Warning: nothing more is uploaded. {error}")
                return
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
            self._reconcile()
        while True:
            with self._lock:
                self._current = step = self._next()
            try:
                self._lease.check()
                for name, content in self._small_files().items():  # first, so that the metrics reach the checkpoint
                    remote.write(name, content)
                if step is not None:
                    remote.upload(Checkpoint(self._path(step)), self._before_each_file)
                    self._pending.discard(step)
            finally:
                self._current = None
                self._remove_spared()
            self._prune()
            if step is None or not self._pending:
                return

    def _next(self) -> int | None:
        """Returns the step to upload next: the newest, unless the best checkpoint that it names is still pending."""
        own = format.own_checkpoints(self._folder)
        self._best |= {step: _best_of(own[step]) for step in own.keys() - self._best.keys()}
        self._pending -= {step for step in self._pending.copy() if not self._path(step).exists()}
        newest = max(self._pending.copy(), default=None)
        best = None if newest is None else self._best.get(newest)
        return best if best in self._pending else newest

    def _prune(self) -> None:
        """Removes the store's surplus checkpoints. Any that the folder still needs stays in the store too."""
        steps, partial = self._remote.listing()
        kept = {*format.own_checkpoints(self._folder), *steps[-1:], *map(self._best.get, steps[-1:])}
        for step in (*partial, *beyond_limit(steps, self._limit, kept)):
            self._lease.check()
            self._remote.remove(step)

    def _small_files(self) -> dict[str, bytes]:
        own = {RECORD, *read_record(self._folder).get("files", ())}
        paths = (self._folder / name for name in _SMALL_FILES if name in own)
        return {path.name: path.read_bytes() for path in paths if path.exists()}

    def _before_each_file(self) -> None:
        self._lease.check()
        self._last_progress = time.monotonic()

    def _path(self, step: int) -> Path:
        return self._folder / format.folder_name(step)

    # After the run.

    def finish(self, go_on: Callable[[bool], bool]) -> str | None:
        """Waits for the store, and complains if it stays behind. `go_on` tells the other ranks whether to wait too."""
        failures = self._failures
        self._last_progress = time.monotonic()
        if self._has_begun:
            self.update()
        if self._pending:
            self._notify(f"Waiting for the upload to {self._remote.name}.")

        def is_behind() -> bool:
            return self._has_begun and self._done < self._asked

        def is_worth_waiting() -> bool:
            is_stalled = time.monotonic() - self._last_progress > self._patience
            return is_behind() and self._failures < failures + _ATTEMPTS and not (is_stalled or self._refusal)

        while go_on(is_worth_waiting()):
            time.sleep(0.1)
        if not is_behind():
            return None
        advice = self._refusal or "Run the same command to upload the rest."
        return f"{self._remote.name} is behind {self._folder}, which has the whole run. {advice}"

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._lease.release()


def _best_of(checkpoint: Path) -> int | None:
    try:
        return decode(Checkpoint(checkpoint).state["loop"]).get("best_step")
    except (CheckpointError, OSError, ValueError):  # it is damaged, or has just been removed
        return None


def _run_of(record: Mapping[str, Any]) -> Any:
    """Returns the values that tell one run from another, or None if the record is of no run."""
    if "recipe" not in record:
        return None
    stated = as_json(Recipe()) | record["recipe"]  # an older release's record lacks the newer settings
    recipe = {name: value for name, value in stated.items() if name not in LENGTH_FIELDS}
    return json.loads(json.dumps([recipe, record.get("identity")]))
