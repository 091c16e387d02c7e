"""Tokenized data kept between runs: built once, by whichever process comes first, and named only when whole."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import weakref
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import xxhash

from truestep.config.cache import cache_root, hold
from truestep.data.store.token_store import TokenStore
from truestep.errors import UsageError

REPORT = "report.json"
CHECKSUM = "checksum"
# A tokenizer's attributes that tell where it came from or what it has warned of, and those that hold the others.
_INCIDENTAL = re.compile(
    r".*(_file|_path|_dir)|is_local|local_files_only|files_loaded|init_kwargs|deprecation_warnings"
)


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def file_digest(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None


def file_stamps(paths: Iterable[str]) -> list[tuple[int, int]]:
    return [(stat.st_size, stat.st_mtime_ns) for stat in (Path(path).stat() for path in paths)]


def code_digest(folders: Iterable[Path]) -> str:
    """Changes with the source here and in `folders`, so that an upgrade never meets tokens made under other rules."""
    files = {file for folder in (Path(__file__).parents[1], *folders) for file in folder.rglob("*.py")}
    return digest(sorted(file_digest(str(file)) for file in files))


def tokenizer_digest(tokenizer: Any) -> str:
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
        # Truncation and padding are left over from the latest call.
        rules = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    else:
        rules = tokenizer.get_vocab()
    # Every plain setting counts, whatever its name, such as a translation's languages.
    settings = [
        {name: value for name, value in own.items() if _is_plain(value) and not _INCIDENTAL.fullmatch(name)}
        for own in (tokenizer.init_kwargs, vars(tokenizer))
    ]
    files = [tokenizer.init_kwargs.get(name) for name in tokenizer.vocab_files_names] if backend is None else []
    settings.append({"files": [file_digest(file) for file in files if isinstance(file, str) and Path(file).is_file()]})
    behaviour = tokenizer("A test:  déjà vu,\n1234 中文.")["input_ids"]
    versions = list(map(metadata.version, ("transformers", "tokenizers")))
    named = [tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.model_input_names]
    return digest([type(tokenizer).__name__, versions, rules, behaviour, settings, named])


def config_digest(config: Any) -> str:
    """A digest of a model's whole config, wherever it was loaded from."""
    return digest({name: value for name, value in json.loads(config.to_json_string()).items() if name[0] != "_"})


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)


def cached(key: str, build: Callable[[Path], dict[str, Any]]) -> tuple[TokenStore, dict[str, Any]]:
    """The store under `key`, and its report. `build` writes a store into a folder and returns the report."""
    folder = cache_root() / "data" / key
    existed = os.path.isdir(folder)  # noqa: PTH112, as Path's raises where the cache cannot be entered
    if entry := _load(folder):
        return entry
    existed = existed and os.path.isdir(folder)  # noqa: PTH112, as it may just have been cleared
    store, report = _build(folder, build)
    if existed:
        report.setdefault("notes", []).append(f"its tokens in {folder} were damaged, and have been made again.")
    return store, report


def lookup(key: str) -> tuple[TokenStore, dict[str, Any]] | None:
    """Returns an entry if it exists. This is for one that several ranks have to build together."""
    return _load(cache_root() / "data" / key)


def _build(folder: Path, build: Callable[[Path], dict[str, Any]]) -> tuple[TokenStore, dict[str, Any]]:
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if entry := _load(folder):
                return entry
            for leftover in (folder, partial):
                shutil.rmtree(leftover, ignore_errors=True)
            partial.mkdir()
            try:
                (partial / REPORT).write_text(json.dumps(build(partial)))
                (partial / CHECKSUM).write_text(_checksum(partial))
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            return _open(folder)
    except OSError as error:
        raise UsageError(
            f"The tokenized data cannot be written to {folder.parent}: {error.strerror or error}. "
            "Set TRUESTEP_CACHE to a writable folder with room."
        ) from None


def _open(folder: Path) -> tuple[TokenStore, dict[str, Any]]:
    """Opens an entry, and keeps `truestep cache` from removing it, as a loader's worker opens it by path."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, hold(folder / CHECKSUM))
        store, report = TokenStore(folder), json.loads((folder / REPORT).read_text())
        weakref.finalize(store, stack.pop_all().close)
    with contextlib.suppress(OSError):  # notes the last use, unless the cache is read-only
        os.utime(folder / CHECKSUM)
    return store, report


def _checksum(folder: Path) -> str:
    return digest({file.name: file_digest(str(file)) for file in folder.iterdir() if file.name != CHECKSUM})


def _load(folder: Path) -> tuple[TokenStore, dict[str, Any]] | None:
    with contextlib.suppress(OSError, ValueError, UsageError):  # absent or damaged
        if (folder / CHECKSUM).read_text() == _checksum(folder):
            return _open(folder)
    return None
