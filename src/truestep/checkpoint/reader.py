"""Opens a checkpoint, checks it, and reads any range of any tensor. Nothing in the folder is ever run."""

import collections
import functools
import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from typing_extensions import override

from truestep.checkpoint import format
from truestep.checkpoint.codec import decode
from truestep.checkpoint.files import fingerprint
from truestep.engines.state import WEIGHT, Piece
from truestep.errors import CheckpointError, UsageError


class Damaged(CheckpointError):
    exit_code = 2

    @override
    def __str__(self) -> str:
        path, cause = self.args
        return f"{path} is damaged: {cause}."


def _raise_if_inaccessible(path: Path, error: Exception) -> None:
    """A fault of the disk or of a permission says nothing about the checkpoint, so that is not skipped."""
    if isinstance(error, OSError) and not isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        raise CheckpointError(
            f"Could not read {path}: {error}. Check the disk and the permissions, and run the same command again. "
            "If the checkpoint is lost for good, move it away."
        ) from None


class Checkpoint:
    def __init__(self, path: Path, copy: Path | None = None) -> None:
        """On a host that does not see `path`, the files are read from its `copy`."""
        self.path, self.home = path, copy or path
        if format.is_from_hf_trainer(self.home):
            raise UsageError(
                f"{path} is a Hugging Face Trainer checkpoint, whose optimizer state truestep cannot take over. "
                f"Start a new run from its weights instead: --model_name_or_path {path}"
            )
        try:
            manifest = json.loads((self.home / format.MANIFEST).read_bytes())
            kind, version, self.files = manifest["format"], int(manifest["version"]), dict(manifest["files"])
            self.extras = list(map(str, manifest.get("extras", ())))
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            _raise_if_inaccessible(path, error)
            raise Damaged(path, f"{format.MANIFEST} is missing or unreadable") from None
        if kind == format.FORMAT and version > format.VERSION:
            raise UsageError(
                f"{path} has format {version}, and this truestep reads up to {format.VERSION}. Upgrade it."
            )
        outside = any(Path(name).is_absolute() or ".." in Path(name).parts for name in self.files)
        if kind != format.FORMAT or outside or format.STATE not in self.files:
            raise Damaged(path, f"{format.MANIFEST} is not truestep's")

    def check(self, part: int = 0, parts: int = 1) -> None:
        """Compares one share of the files with their checksums."""
        for name in sorted(self.files)[part::parts]:
            try:
                found = fingerprint(self.home / name)
            except OSError as error:
                _raise_if_inaccessible(self.path, error)
                raise Damaged(self.path, f"{name} cannot be read ({error.strerror})") from None
            if found != self.files[name]:
                raise Damaged(self.path, f"{name} does not match its size and checksum")

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        return json.loads((self.home / format.STATE).read_bytes())

    @property
    def step(self) -> int:
        return self.state["step"]

    def engine(self, name: str) -> "StoredEngine":
        files = [self.home / file for file in self.files if Path(file).parent == Path(format.ENGINES, name)]
        return StoredEngine(self.path, self.state["engines"][name], files)


class StoredEngine:
    def __init__(self, checkpoint: Path, entry: dict[str, Any], files: list[Path]) -> None:
        self.entry, self.tensors = entry, entry["tensors"]
        self._checkpoint = checkpoint
        self._ranges: dict[tuple[str, str], list[tuple[int, int, Path]]] = collections.defaultdict(list)
        for file in files:
            with safe_open(file, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118
                    name, kind, start = format.parse_piece_key(key)
                    self._ranges[name, kind].append((start, start + opened.get_slice(key).get_shape()[0], file))

    def optimizer_state(self, name: str) -> dict[str, dict[str, Any]]:
        return decode(self.tensors[name].get("optimizer_state", {}))

    def read_into(self, piece: Piece) -> None:
        position, end = piece.start, piece.start + len(piece.tensor)
        for start, stop, file in sorted(self._ranges[piece.name, piece.kind]):
            if start <= position < min(stop, end):
                until = min(stop, end)
                # Opened for each read, so that the pages it maps are let go of at once.
                with safe_open(file, "pt") as opened:
                    values = opened.get_slice(format.piece_key(piece.name, piece.kind, start))
                    piece.tensor[position - piece.start : until - piece.start].copy_(
                        values[position - start : until - start]
                    )
                position = until
        if position < end:
            raise Damaged(self._checkpoint, f"part of {piece.name}'s {piece.kind} is missing")

    def dtype(self, name: str) -> torch.dtype:
        for start, _, file in self._ranges[name, WEIGHT]:
            with safe_open(file, "pt") as opened:
                return opened.get_slice(format.piece_key(name, WEIGHT, start))[:0].dtype
        return torch.float32

    def weight(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        shape = self.tensors[name]["shape"]
        flat = torch.empty(math.prod(shape), dtype=dtype)
        self.read_into(Piece(name, WEIGHT, 0, flat))
        return flat.view(shape)
