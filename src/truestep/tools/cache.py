"""What truestep keeps between runs. Its folder may hold others' files, so an entry is known by name and content."""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from truestep.config.cache import IN_USE
from truestep.data.store.cache import CHECKSUM, REPORT

_DATA = re.compile(r"[0-9a-f]{32}(\.lock)?")
_VERSION = re.compile(r"\d+\.\d+\.\d+[\w.+]*")
_OF_INDUCTOR = ("fxgraph", "aotautograd", "locks", "triton")
_KERNEL = re.compile(r"\w+-[0-9a-f]{16}\.so|\.build-\w{8}")


@dataclass(frozen=True)
class CacheEntry:
    kind: str
    paths: list[Path]  # in the order in which they go
    locks: list[Path]  # a process that uses or builds it holds one of these
    size: int  # in bytes
    last_used: float

    @property
    def in_use(self) -> bool:
        try:
            with _alone([lock for lock in self.locks if lock.exists()], os.O_RDONLY):
                return False
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def remove(self) -> bool:
        """False if it is in use. A run that wants it meanwhile waits, and then makes it again."""
        try:
            with _alone(self.locks, os.O_RDWR | os.O_CREAT):  # NFS locks only what is open for writing
                for path in self.paths:
                    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        except BlockingIOError:
            return False
        return True


def cache_entries(root: Path) -> Iterator[CacheEntry]:
    for key in sorted({path.with_suffix("") for path in _children(root / "data") if _DATA.fullmatch(path.name)}):
        lock, partial = key.with_suffix(".lock"), key.with_suffix(".partial")
        is_whole = (key / CHECKSUM).is_file() and (key / REPORT).is_file() and not key.is_symlink()
        if is_whole:
            yield _entry("data", [key, partial, lock], [lock, key / CHECKSUM])
        elif lock.is_file() and not lock.stat().st_size and not os.path.lexists(key):  # being built, or given up
            yield _entry("data", [partial, lock], [lock])
    compiled = root / "compile"
    for path in _children(compiled):
        if _VERSION.fullmatch(path.name) and any((path / name).is_dir() for name in _OF_INDUCTOR):
            yield _entry("compile", [path], [compiled / IN_USE])
    for path in _children(compiled / "kernels"):
        if _KERNEL.fullmatch(path.name):
            yield _entry("kernels", [path], [compiled / IN_USE])


def _children(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.is_symlink()) if folder.is_dir() else []


def _entry(kind: str, paths: list[Path], locks: list[Path]) -> CacheEntry:
    inside = (Path(folder, name) for path in paths for folder, _, names in os.walk(path) for name in names)
    size, last_used = 0, 0.0
    for file in (*(path for path in paths if not path.is_dir()), *inside):
        with contextlib.suppress(FileNotFoundError):  # a run may be at work here
            stat = file.lstat()
            size, last_used = size + stat.st_size, max(last_used, stat.st_mtime, stat.st_atime)
    return CacheEntry(kind, paths, locks, size, last_used)


@contextlib.contextmanager
def _alone(locks: list[Path], flags: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for lock in locks:
            stack.callback(os.close, descriptor := os.open(lock, flags, 0o666))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
