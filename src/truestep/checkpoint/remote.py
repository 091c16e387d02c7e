"""Checkpoints in a store that fsspec reaches. One counts only once its marker is gone, so it is whole or invisible."""

import contextlib
import json
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from truestep.checkpoint import format
from truestep.checkpoint.reader import Checkpoint, Damaged
from truestep.config.urls import shown, without_credentials
from truestep.errors import CheckpointError, TruestepError, UsageError

# In a checkpoint that is being uploaded or removed. It lists the files, so that no others are ever removed.
_MARKER = ".partial"
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


class StoreError(CheckpointError):
    """Its message holds no credential."""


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

    def check_writable(self) -> None:
        with self._explained():
            probe = f".{uuid.uuid4().hex}{_MARKER}"
            self._write(probe, b"")
            self._remove(probe)

    def steps(self) -> list[int]:
        """Of the whole checkpoints, oldest first."""
        with self._explained():
            return sorted(
                step for step, names in self._listing().items() if format.MANIFEST in names and _MARKER not in names
            )

    def read(self, name: str) -> bytes | None:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            return self._files.cat_file(self._path(name))
        return None

    def write(self, contents: Mapping[str, bytes]) -> None:
        with self._explained():
            for name, content in contents.items():
                self._write(name, content)

    def upload(self, checkpoint: Checkpoint, on_progress: Callable[[], None]) -> None:
        folder = checkpoint.path.name
        with self._explained():
            self._remove_checkpoint(folder)  # a damaged or half-uploaded one, which another layout may have written
            self._write(f"{folder}/{_MARKER}", json.dumps({"files": list(checkpoint.files)}).encode())
            for name in (*checkpoint.files, format.MANIFEST):
                self._files.put_file(str(checkpoint.path / name), self._with_parents(f"{folder}/{name}"))
                on_progress()
            self._remove(f"{folder}/{_MARKER}")

    def download(self, step: int, run: Path) -> None:
        """Into the run's folder, where it appears once it has passed its checksums."""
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
            aside.rename(run / folder)
        except Damaged as error:
            raise Damaged(f"{self.name}/{folder}", error.args[1]) from None
        finally:
            shutil.rmtree(aside, ignore_errors=True)

    def keep_only(self, steps: list[int]) -> None:
        """Also removes what a kill has left of an upload."""
        with self._explained():
            for step in self._listing().keys() - steps:
                self._remove_checkpoint(format.folder_name(step))

    def _remove_checkpoint(self, folder: str) -> None:
        marker = f"{folder}/{_MARKER}"
        if (listed := self.read(marker)) is None:
            if (listed := self.read(f"{folder}/{format.MANIFEST}")) is None:
                return
            self._write(marker, listed)
        names: list[str] = []
        with contextlib.suppress(ValueError, KeyError, TypeError):  # a torn list
            names = [name for name in json.loads(listed)["files"] if ".." not in Path(name).parts]
        for name in (format.MANIFEST, *names, _MARKER):
            self._remove(f"{folder}/{name}")
        if self.local:  # only a file system keeps empty folders
            for path in [*sorted((self.local / folder).rglob("*"), reverse=True), self.local / folder]:
                with contextlib.suppress(OSError):
                    path.rmdir()

    def _listing(self) -> dict[int, set[str]]:
        self._files.invalidate_cache()
        found: dict[int, set[str]] = {}
        for path in self._files.find(self._root, maxdepth=2):
            if match := re.fullmatch(r"/checkpoint-(0|[1-9]\d*)/([^/]+)", path.removeprefix(self._root)):
                found.setdefault(int(match[1]), set()).add(match[2])
        return found

    def _write(self, name: str, content: bytes) -> None:
        self._files.pipe_file(self._with_parents(name), content)

    def _remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._files.rm_file(self._path(name))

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
        return without_credentials(str(error) or type(error).__name__, self._url).partition("\n")[0].rstrip(".")
