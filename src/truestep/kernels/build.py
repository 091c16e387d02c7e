"""Builds truestep's own C++ kernels for this CPU, once."""

import ctypes
import functools
import logging
import os
import subprocess
import tempfile
from pathlib import Path

import xxhash

from truestep.config.cache import cache_dir
from truestep.launch.failures import stop_signals_blocked

_FLAGS = ("-O3", "-std=c++17", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")
NEEDS = "a C++ compiler with OpenMP (apt install g++)"


@functools.cache
def load_kernel(source: Path) -> ctypes.CDLL | None:
    """Loads a C++ source's library, and builds it first if need be. Returns None where that fails."""
    command = [os.environ.get("CXX", "g++"), *_FLAGS]
    try:
        # The macros name the compiler's version and this CPU's instructions: hosts of several kinds may share a cache.
        macros = _output([*command, "-dM", "-E", "-x", "c++", os.devnull])
        key = xxhash.xxh3_64_hexdigest(repr([command, sorted(macros.splitlines()), source.read_bytes()]).encode())
        library = cache_dir("compile") / "kernels" / f"{source.stem}-{key}.so"
        try:
            return ctypes.CDLL(str(library))
        except OSError:
            return _build([*command, str(source)], library)
    except (OSError, subprocess.CalledProcessError):
        logging.getLogger(__name__).debug("%s could not be built", source.name, exc_info=True)
        return None


def _build(command: list[str], library: Path) -> ctypes.CDLL:
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix=".build-", dir=library.parent)
    except OSError:  # the cache is read-only
        folder = tempfile.TemporaryDirectory(prefix="truestep-")
        library = Path(folder.name, library.name)
    with folder:
        draft = Path(folder.name, "draft.so")
        _output([*command, "-o", str(draft)])
        return ctypes.CDLL(str(draft.replace(library)))  # other ranks see all of it, or nothing


def _output(command: list[str]) -> bytes:
    with stop_signals_blocked():
        return subprocess.run(command, check=True, capture_output=True).stdout
