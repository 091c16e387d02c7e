"""A run's small files: writes that survive a crash, JSON lines, and checksums."""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash


def flush(path: Path) -> None:
    """Forces a file, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_text(path: Path, text: str) -> None:
    """A reader finds the old content or the new, never a part."""
    aside = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        aside.write_text(text, encoding="utf-8", errors="backslashreplace")
        flush(aside)
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    replace_text(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def free_name(path: Path) -> Path:
    """Where what is at `path` can be kept."""
    names = (f"set-aside-{f'{count}-' if count else ''}{path.name}" for count in itertools.count())
    return next(free for free in map(path.with_name, names) if not os.path.lexists(free))


def set_aside(path: Path) -> Path:
    """Frees a name without losing what has it."""
    return path.rename(free_name(path))


def read_json_lines(path: Path) -> Iterator[dict[str, Any]]:
    """A run's lines, each of which names its step. A kill can leave half a line, and a young run no file."""
    with contextlib.suppress(FileNotFoundError), path.open(encoding="utf-8", errors="replace") as file:
        for text in file:
            with contextlib.suppress(ValueError):
                if isinstance(line := json.loads(text), dict) and isinstance(line.get("step"), int):
                    yield line


def write_json_lines(path: Path, lines: Iterable[dict[str, Any]]) -> None:
    replace_text(path, "".join(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines))


def fingerprint(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"xxh3_128": hashlib.file_digest(file, xxhash.xxh3_128).hexdigest(), "bytes": file.tell()}
