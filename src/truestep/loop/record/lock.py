"""Keeps a second run out of a run's folder."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from truestep.errors import UsageError


@contextlib.contextmanager
def locked(path: Path, notify: Callable[[str], None]) -> Iterator[None]:
    """Locks the folder, making it if need be. The kernel drops the lock when the process ends in any way."""
    made = [folder for folder in (path, *path.parents) if not folder.exists()]
    try:
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise UsageError(f"Cannot use {path} as the run's folder: {error.strerror}.") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno != errno.EBADF:  # NFS locks only what is open for writing
                raise
            os.close(descriptor)
            descriptor = os.open(path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise UsageError(f"Another run is using {path}. Stop it, or choose another --output_dir.") from None
    except OSError as error:
        notify(f"Warning: {path} cannot be locked ({error.strerror}), so a second run there would go unseen.")
    try:
        yield
    finally:
        os.close(descriptor)
        with contextlib.suppress(OSError):
            for folder in made:  # only empty folders go, so that a refused run leaves nothing behind
                folder.rmdir()
