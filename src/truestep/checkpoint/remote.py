"""Checkpoints in a store that fsspec reaches. One counts only once its marker is gone, so it is whole or invisible.

A request that fails raises an error. It is never taken to mean that something is absent.
"""

import contextlib
import json
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from truestep.checkpoint import format
from truestep.checkpoint.files import set_aside
from truestep.checkpoint.reader import Checkpoint, Damaged
from truestep.config.urls import shown, without_credentials
from truestep.errors import CheckpointError, TruestepError, UsageError, first_line

# In a checkpoint that is being uploaded or removed. It lists the files, so that no others are ever removed.
_MARKER = ".partial"
_ABANDONED = ".abandoned"  # in a checkpoint that the run has gone back from. It is neither resumed nor pruned
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


class StoreError(CheckpointError):
    """Its message holds no credential."""


class Listing(NamedTuple):
    """Checkpoints' steps, oldest first."""

    whole: list[int]
    partial: list[int]  # what a kill has left of an upload or a removal


class Remote:
    def __init__(self, url: str) -> None:
        self.name, self._url, scheme = shown(url), url, url.partition("://")[0]
        try:
            self._files, root = fsspec.core.url_to_fs(url, skip_instance_cache=True)
        except Exception as error:  # each store's library has errors of its own
            extra = isinstance(error, ImportError) and _EXTRAS.get(scheme)
            cause = (
                f"it needs an extra. In truestep's folder, run `pip install '.[{extra}]'`"
                if extra
                else self._cause(error)
            )
            raise UsageError(f"Cannot use --checkpoint_url {self.name}: {cause}.") from None
        self._root = root.rstrip("/")
        self.local = Path(self._root) if isinstance(self._files, LocalFileSystem) else None

    def listing(self) -> Listing:
        with self._explained():
            self._files.invalidate_cache()
            folders = (re.fullmatch(r"checkpoint-(0|[1-9]\d*)", name) for name in self._names(""))
            found = {int(folder[1]): self._names(folder[0]) for folder in folders if folder}
        kinds = {step: names & {format.MANIFEST, _MARKER, _ABANDONED} for step, names in sorted(found.items())}
        whole = [step for step, kind in kinds.items() if kind == {format.MANIFEST}]
        return Listing(whole, [step for step, kind in kinds.items() if _MARKER in kind])

    def read(self, name: str) -> bytes | None:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            return self._files.cat_file(self._path(name))
        return None

    def write(self, name: str, content: bytes) -> None:
        """A reader finds the old content or the new. An object store sees to that, and a file system needs a rename."""
        with self._explained():
            if self.local:
                self._files.pipe_file(aside := self._with_parents(f"{name}.new"), content)
                Path(aside).replace(self._path(name))
            else:
                self._files.pipe_file(self._with_parents(name), content)

    def remove_file(self, name: str) -> None:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            self._files.rm_file(self._path(name))

    def upload(self, checkpoint: Checkpoint, before_each_file: Callable[[], None]) -> None:
        folder = checkpoint.path.name
        self.remove(checkpoint.step)  # a damaged or half-uploaded one, which another layout may have written
        self.write(f"{folder}/{_MARKER}", json.dumps({"files": list(checkpoint.files)}).encode())
        for name in (*checkpoint.files, format.MANIFEST):
            before_each_file()
            with self._explained():
                self._files.put_file(str(checkpoint.path / name), self._with_parents(f"{folder}/{name}"))
        self.remove_file(f"{folder}/{_MARKER}")

    def download(self, step: int, run: Path) -> None:
        """The checkpoint appears in the run's folder once it has passed its checksums. One there is set aside."""
        folder = format.folder_name(step)
        aside = run / f".{folder}.partial"

        def get(name: str) -> None:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            with self._explained(), contextlib.suppress(FileNotFoundError):  # which the check then finds
                self._files.get_file(self._path(f"{folder}/{name}"), str(aside / name))

        try:
            get(format.MANIFEST)
            for name in (checkpoint := Checkpoint(aside)).files:
                get(name)
            checkpoint.check()
            if (run / folder).exists():
                set_aside(run / folder)
            aside.rename(run / folder)
        except Damaged as error:
            raise Damaged(f"{self.name}/{folder}", error.args[1]) from None
        finally:
            shutil.rmtree(aside, ignore_errors=True)

    def abandon(self, step: int) -> None:
        self.write(f"{format.folder_name(step)}/{_ABANDONED}", b"")

    def remove(self, step: int) -> None:
        folder = format.folder_name(step)
        marker = f"{folder}/{_MARKER}"
        if (listed := self.read(marker)) is None:
            if (listed := self.read(f"{folder}/{format.MANIFEST}")) is None:
                return
            self.write(marker, listed)
        names: list[str] = []
        with contextlib.suppress(ValueError, KeyError, TypeError):  # a torn list
            names = [name for name in json.loads(listed)["files"] if ".." not in Path(name).parts]
        for name in (format.MANIFEST, *names, _ABANDONED, _MARKER):
            self.remove_file(f"{folder}/{name}")
        if self.local:  # only a file system keeps empty folders
            for path in [*sorted((self.local / folder).rglob("*"), reverse=True), self.local / folder]:
                with contextlib.suppress(OSError):
                    path.rmdir()

    def _names(self, folder: str) -> set[str]:
        """fsspec's `find` and `walk` would take a listing that fails for an empty one."""
        try:
            paths = self._files.ls(self._path(folder).rstrip("/"), detail=False)
        except FileNotFoundError:
            return set()
        return {path.rstrip("/").rpartition("/")[2] for path in paths}

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _with_parents(self, name: str) -> str:
        if not self._files.async_impl:  # the object stores have no folders, and would make a mistyped bucket
            self._files.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
        return self._path(name)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except TruestepError:
            raise
        except Exception as error:
            raise StoreError(self._cause(error)) from None

    def _cause(self, error: Exception) -> str:
        return first_line(without_credentials(str(error) or type(error).__name__, self._url))
