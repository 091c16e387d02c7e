"""Where tokenized data and compiled code are kept between runs, and how a run tells `truestep cache` what it uses."""

import contextlib
import fcntl
import functools
import os
from pathlib import Path

IN_USE = ".truestep-in-use"


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "truestep"
    return Path(os.environ.get("TRUESTEP_CACHE") or default).expanduser().absolute()


def cache_dir(kind: str) -> Path:
    """Nothing in it is cleared while this process lives: a compiler may come back to its files at any time."""
    folder = cache_root() / kind
    _hold_for_good(folder / IN_USE)
    return folder


def hold(path: Path, flags: int = 0) -> int:
    """A shared lock, which lasts until the descriptor is closed or the process ends in any way."""
    descriptor = os.open(path, os.O_RDONLY | flags, 0o666)
    with contextlib.suppress(OSError):  # where there are no locks, nothing is cleared either
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


@functools.cache
def _hold_for_good(path: Path) -> None:
    with contextlib.suppress(OSError):  # the cache is read-only
        path.parent.mkdir(parents=True, exist_ok=True)
        hold(path, os.O_CREAT)
