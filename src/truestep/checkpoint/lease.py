"""Keeps a second live run out of a store. The holder keeps rewriting one small file, which a newcomer watches.

No clocks are compared, so hosts need not agree on the time.
"""

import contextlib
import socket
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import psutil
import xxhash

from truestep.checkpoint.remote import Remote, StoreError
from truestep.errors import UsageError

_FILE = ".lease"  # holds the run's place, the holder's id, and a count of its renewals
RENEWAL_SECONDS, EXPIRY_SECONDS = 5.0, 20.0
_RELEASE_SECONDS = 5.0


class Lease:
    def __init__(self, remote: Remote, folder: Path) -> None:
        """This process must hold the lock on `folder`, which proves that an earlier run in that folder has ended."""
        self._remote, self._renewals, self._is_taken = remote, 0, False
        place = socket.gethostname(), psutil.boot_time(), folder.stat().st_dev, folder.stat().st_ino
        self._place, self._id = xxhash.xxh3_64_hexdigest(repr(place).encode()), uuid.uuid4().hex
        self._released, self._renewing = threading.Event(), threading.RLock()

    def take(self, notify: Callable[[str], None]) -> None:
        if self._is_taken:
            return
        if (first := self._read()) and first[0] != self._place:
            notify(f"Watching {self._remote.name} for {EXPIRY_SECONDS:g} s, to see whether its last run has ended.")
            deadline = time.monotonic() + EXPIRY_SECONDS
            while (found := self._read()) == first and time.monotonic() < deadline:
                time.sleep(RENEWAL_SECONDS / 10)
            if found and found != first:
                raise self._refusal()
        self._write()
        self._is_taken = True
        threading.Thread(target=self._renew, name="lease", daemon=True).start()

    def check(self) -> None:
        """Before each change to the store, since a run that was cut off from it for long may have been replaced."""
        with self._renewing:  # some stores empty a file before they write it
            if self._read()[:2] != [self._place, self._id]:
                raise self._refusal()

    def release(self) -> None:
        """A store that hangs does not hold up the run's end."""
        self._released.set()
        (remover := threading.Thread(target=self._remove, daemon=True)).start()
        remover.join(_RELEASE_SECONDS)

    def _remove(self) -> None:
        with self._renewing, contextlib.suppress(StoreError, UsageError):  # the lease then expires, or is another's
            if self._is_taken:
                self.check()
                self._remote.remove_file(_FILE)

    def _renew(self) -> None:
        with contextlib.suppress(UsageError):  # the next upload finds that out too, and says so
            while not self._released.wait(RENEWAL_SECONDS):
                with self._renewing, contextlib.suppress(StoreError):
                    self.check()
                    self._write()

    def _read(self) -> list[str]:
        return (self._remote.read(_FILE) or b"").decode(errors="replace").split()

    def _write(self) -> None:
        self._renewals += 1
        self._remote.write(_FILE, f"{self._place} {self._id} {self._renewals}\n".encode())

    def _refusal(self) -> UsageError:
        return UsageError(f"Another run is using {self._remote.name}. Stop it, or choose another --checkpoint_url.")
