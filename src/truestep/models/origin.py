"""Where a loaded model came from: its files, its commit on the Hub, and a fingerprint of its weights."""

import contextlib
import functools
import json
from pathlib import Path
from typing import Any

import transformers
import xxhash

from truestep.data.store.cache import digest, file_digest

_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")


def file_at(name: str, file: str, revision: str | None, *, download: bool = True) -> Path | None:
    with contextlib.suppress(OSError, ValueError):
        found = transformers.utils.cached_file(name, file, revision=revision, local_files_only=not download)
        return Path(found) if found else None
    return None


def commit_of(name: str, revision: str | None) -> str | None:
    """The Hub commit of a model that was just loaded, or None for a folder."""
    config = None if Path(name).is_dir() else file_at(name, "config.json", revision, download=False)
    return config.parent.name if config else None  # the Hub's cache has a folder for each commit


def revision_of(model: Any) -> str | None:
    """A model's commit on the Hub, which is known only if truestep loaded the model."""
    return getattr(model, "truestep_commit", None)


def weights_fingerprint(name: str, revision: str | None = None, *, like: str | None = None) -> str | None:
    """Tells one model's files from another's wherever they lie, by all of their bytes.

    `like` is a stored fingerprint to compare it with. A short one is of a sample, which is then taken again.
    """
    if (path := file_at(name, "config.json", revision, download=False)) is None:
        return None
    files = next(filter(None, (sorted(path.parent.glob(pattern)) for pattern in _WEIGHT_FILES)), [])
    config = json.loads(path.read_bytes())
    config.pop("transformers_version", None)
    if like is not None and len(like) == 16:
        return _of_a_sample(config, files)
    if not files and (index := path.with_name("model.safetensors.index.json")).exists():
        files = sorted({path.with_name(file) for file in json.loads(index.read_bytes())["weight_map"].values()})
    stats = {str(file): file.stat() for file in files}
    return digest([config, *(_content(file, stat.st_ino, stat.st_ctime_ns) for file, stat in stats.items())])


@functools.cache
def _content(file: str, *version: int) -> str:
    """A file's digest. A run asks several times, and reads each `version` of the file only once."""
    return file_digest(file)


def _of_a_sample(config: dict[str, Any], files: list[Path]) -> str:
    sample = xxhash.xxh3_64(json.dumps(config, sort_keys=True).encode())
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // 256, 2**14)):
                file.seek(offset)
                sample.update(file.read(2**14))
    return sample.hexdigest()


def stored_vocabulary(name: str, revision: str | None) -> int | None:
    config = json.loads(path.read_bytes()) if (path := file_at(name, "config.json", revision, download=False)) else {}
    return (config.get("text_config") or config).get("vocab_size")


def processor_files(name: str, revision: str | None) -> dict[str, bytes]:
    files = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
    return {file: path.read_bytes() for file in files if (path := file_at(name, file, revision))}
