"""Which files in a run's folder are truestep's. It replaces and deletes no others, and never an input."""

import contextlib
import fnmatch
import json
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from truestep.errors import UsageError

RECORD = "run.json"
DOWNLOADED = "downloaded"  # true in a record that came from a store, until its run has gone on in this folder
METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
EVAL_RESULTS = "eval_results.json"
EVAL_DETAILS, TEST_RESULTS, TEST_DETAILS = "eval_details.json", "test_results.json", "test_details.json"
COMPILE_REPORT = "compile.json"
SAMPLES = "samples.jsonl"
ROLLOUTS = "rollouts.jsonl"
LOGS = "logs"
RANK_LOGS = f"{LOGS}/rank-*.log"
TENSORBOARD = "tensorboard"
PROFILES = "profile-rank*.json"
MEMORY_CAPS = "memory-cap-*.json"
ALWAYS_WRITTEN = (METRICS, EVENTS, COMPILE_REPORT, MEMORY_CAPS)
RESULTS = (EVAL_RESULTS, EVAL_DETAILS, TEST_RESULTS, TEST_DETAILS)
# The files that count as truestep's if a record has no list of `files`.
_UNLISTED = (*ALWAYS_WRITTEN, EVAL_RESULTS, SAMPLES, RANK_LOGS, PROFILES, f"{TENSORBOARD}/events.out.tfevents.*")
_HALF_WRITTEN = re.compile(r"\.(checkpoint-\d+|model|[0-9a-f]{32}|[\w-]+\.jsonl?\.\d+)\.partial")
_WEIGHTS = ("model.safetensors*", "model-[0-9]*-of-*.safetensors", "pytorch_model*.bin*", "adapter_model.*")
_IN_FOLDER = ("config.json", "adapter_config.json", *_WEIGHTS)
# For each of these files, the others that a library would load with it or in its place.
_LOADED_WITH = {
    "config.json": ("adapter_config.json", "generation_config.json", *_WEIGHTS),
    "adapter_config.json": ("config.json", *_WEIGHTS),
    "tokenizer_config.json": ("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
}


def read_record(folder: Path) -> dict[str, Any]:
    """Reads the folder's run.json. The result is empty if truestep has written none."""
    with contextlib.suppress(OSError):
        return record_in((folder / RECORD).read_bytes())
    return {}


def record_in(content: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, TypeError):
        record = json.loads(content)
        if isinstance(record, dict) and "truestep" in record.get("versions", {}):
            return record
    return {}


class OwnFiles:
    """The files that a record claims for truestep. Names are relative to the folder, and may be patterns."""

    def __init__(self, folder: Path, record: Mapping[str, Any], inputs: Iterable[Path]) -> None:
        self._folder, self._inputs = folder, [path.resolve() for path in inputs]
        # An older record names a further model's folder, and not its files.
        self.model: list[str] = [
            each
            for name in record.get("model_files", [])
            for each in (self._names([f"{name}/{own}" for own in _IN_FOLDER]) if (folder / name).is_dir() else [name])
        ]
        self.others: list[str] = record.get("files", list(_UNLISTED) if record else [])
        self._own = {*self.find([*self.model, *self.others]), *([folder / RECORD] if "versions" in record else [])}

    def find(self, names: Iterable[str]) -> list[Path]:
        found = []
        for name in dict.fromkeys(names):
            parent, pattern = (self._folder / name).parent, Path(name).name
            if parent.is_dir() and parent.resolve().is_relative_to(self._folder.resolve()):
                found += sorted(path for path in parent.iterdir() if fnmatch.fnmatchcase(path.name, pattern))
        return list(dict.fromkeys(found))

    def _names(self, patterns: Iterable[str]) -> list[str]:
        return [path.relative_to(self._folder).as_posix() for path in self.find(patterns)]

    def foreign(self, names: Iterable[str]) -> list[Path]:
        return [path for path in self.find(names) if path not in self._own]

    def in_the_way(self, names: Collection[str]) -> list[Path]:
        """The files of others that writing `names` would replace or mix with."""
        names = [*names, *(other for name in names for other in _LOADED_WITH.get(name, ()))]
        if path := next(filter(self._holds_input, self.find(names)), None):
            raise UsageError(f"{path} is an input of this run, which would replace it. Choose another --output_dir.")
        return self.foreign(names)

    def remove(self, names: Iterable[str]) -> None:
        for path in self.find(names):
            if path in self._own and not self._holds_input(path):
                _delete(path)

    def remove_half_written(self) -> None:
        for path in self._folder.iterdir():
            if _HALF_WRITTEN.fullmatch(path.name):
                _delete(path)

    def _holds_input(self, path: Path) -> bool:
        return any(each.is_relative_to(path.resolve()) for each in self._inputs)


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file())


def _delete(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def read_models_record(folder: Path) -> dict[str, Any]:
    """The record of the run that trained a model, whose folder may be one of that run's checkpoints."""
    return read_record(folder) or (read_record(folder.parent) if folder.name.startswith("checkpoint-") else {})
