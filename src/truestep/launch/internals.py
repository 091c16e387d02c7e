"""Settings of Python itself, and of the C library."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from pathlib import Path

# Scraps in these caches keep freed tensors from merging, so a CPU rank's heap creeps up. They are set only at start-up.
NO_MALLOC_CACHES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"


def restart_without_malloc_caches(*, use_cpu: bool) -> None:
    """For the command's own process, before it has done anything. Asking torch for a GPU would take seconds."""
    may_use_gpu = not use_cpu and os.environ.get("CUDA_VISIBLE_DEVICES") != "" and Path("/dev/nvidiactl").exists()
    if not may_use_gpu and "GLIBC_TUNABLES" not in os.environ:
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"GLIBC_TUNABLES": NO_MALLOC_CACHES}
        )


@contextlib.contextmanager
def hiding_module(name: str) -> Iterator[None]:
    """Importing that module fails meanwhile, as if it were not installed, unless it has been imported already."""
    sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[name] is None:
            del sys.modules[name]


@contextlib.contextmanager
def importing(until: contextlib.ExitStack) -> Iterator[None]:
    """The libraries make a million objects that stay. The collector does not walk them, now or `until` that closes."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # or the freeze is someone else's
            gc.freeze()
            until.callback(gc.unfreeze)
        if was_enabled:
            gc.enable()
