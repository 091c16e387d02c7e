"""How much of the host's memory this process may take."""

import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

# By a cgroup's controllers: its mount, and its names for the limit, the usage and the cache that can be dropped.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_host_memory(root: Path = Path("/")) -> int:
    """Returns the free bytes. SLURM and containers kill a job at its cgroup's limit, whatever the host has free."""
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _cgroups(root))])


def host_capacity(ranks_here: int, root: Path = Path("/")) -> float:
    """The bytes that not all of this host's ranks can exceed at once, even if every other process ends."""
    if sys.platform != "linux":  # swap grows on demand there
        return math.inf
    limits = [limit for limit, _ in _cgroups(root)]  # not divided, as each rank may have a cgroup of its own
    return min([psutil.virtual_memory().total / ranks_here, *limits]) + psutil.swap_memory().total


def _cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """Yields the memory limit and the usage of each cgroup that holds this process."""
    own = root / "proc/self/cgroup"
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in _CGROUPS:
            continue
        mount, limit, usage, cache = _CGROUPS[controllers]
        group = Path(path.lstrip("/"))
        for folder in (root / mount / level for level in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # a level that is hidden, or whose limit is "max"
                stats = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit).read_text()), int((folder / usage).read_text()) - int(stats.get(cache, 0))
