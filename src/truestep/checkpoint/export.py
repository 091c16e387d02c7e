"""Writes a checkpoint's weights as a model's folder, one file's worth at a time."""

import math
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor

from truestep.checkpoint import format
from truestep.checkpoint.files import flush, write_json
from truestep.checkpoint.reader import Checkpoint

SHARD_BYTES = 2**30
Tensors = dict[str, Tensor]


class Weights(Protocol):
    """What is read a tensor at a time, such as a checkpoint's engine."""

    tensors: dict[str, Any]  # each with its "shape"

    def dtype(self, name: str) -> torch.dtype: ...
    def weight(self, name: str, dtype: torch.dtype) -> Tensor: ...


def copy_assets(checkpoint: Checkpoint, name: str, folder: Path) -> None:
    """Into the new `folder`, without their permissions, as the run may be write-protected."""
    folder.mkdir(parents=True)
    assets = Path(format.ASSETS, name)
    for file in (Path(file).relative_to(assets) for file in checkpoint.files if Path(file).is_relative_to(assets)):
        if not file.parts[0].startswith("."):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(checkpoint.path / assets / file, folder / file)


def read_tensors(stored: Weights, sources: Mapping[str, str], dtype: torch.dtype) -> Tensors:
    """`sources` gives each one's name in the checkpoint."""
    return {key: stored.weight(own, _dtype_of(stored, own, dtype)) for key, own in sources.items()}


def write_tensors(tensors: Tensors, path: Path) -> None:
    save_file(tensors, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)
    flush(path)


def write_shards(
    stored: Weights,
    sources: Mapping[str, str],
    folder: Path,
    dtype: torch.dtype,
    convert: Callable[[Tensors], Tensors] | None = None,
) -> None:
    """`convert` may rename, split and join the tensors of sibling modules. Only its library reads several files."""
    groups: dict[str, dict[str, str]] = {}
    for key, own in sources.items():
        groups.setdefault(key.rsplit(".", 2)[0], {})[key] = own
    sizes = {
        own: math.prod(stored.tensors[own]["shape"]) * _dtype_of(stored, own, dtype).itemsize
        for own in sources.values()
    }
    split = split_state_dict_into_shards_factory(
        {name: sum(map(sizes.__getitem__, group.values())) for name, group in groups.items()},
        get_storage_size=int,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES if convert else sys.maxsize,
    )
    weight_map: dict[str, str] = {}
    for file, names in split.filename_to_tensors.items():
        tensors = read_tensors(stored, {key: own for name in names for key, own in groups[name].items()}, dtype)
        tensors = convert(tensors) if convert else tensors
        write_tensors(tensors, folder / file)
        weight_map |= dict.fromkeys(tensors, file)
        del tensors  # before the next shard is read
    if split.is_sharded:
        write_json(folder / "model.safetensors.index.json", {"metadata": split.metadata, "weight_map": weight_map})


def _dtype_of(stored: Weights, name: str, floating: torch.dtype) -> torch.dtype:
    return floating if (own := stored.dtype(name)).is_floating_point else own
