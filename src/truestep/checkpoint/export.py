"""Writes a checkpoint's weights as a model's folder, one file's worth at a time."""

import json
import math
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from truestep.checkpoint import format
from truestep.checkpoint.files import flush, write_json
from truestep.checkpoint.reader import Checkpoint

SHARD_BYTES = 2**30


def export_engine(checkpoint: Checkpoint, name: str, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """Fills the new `folder`: a Hugging Face model, a peft adapter, or a plain model's state_dict."""
    stored, assets = checkpoint.engine(name), checkpoint.path / format.ASSETS / name
    folder.mkdir(parents=True)
    if assets.is_dir():
        shutil.copytree(assets, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    sources = {key: key for key in stored.tensors}
    stem, config = "model", folder / "config.json"
    if stored.entry["adapter"]:
        stem = "adapter_model"
        sources = {_adapter_key(key): key for key in sources}
    elif config.exists():  # transformers ties weights again on loading
        write_json(config, json.loads(config.read_bytes()) | {"dtype": str(dtype).removeprefix("torch.")})
    else:  # so that a strict load_state_dict works
        sources |= {alias: key for alias, key in stored.entry["aliases"].items() if key in stored.tensors}
    dtypes = {key: dtype if (own := stored.dtype(key)).is_floating_point else own for key in stored.tensors}
    sizes = {key: math.prod(stored.tensors[own]["shape"]) * dtypes[own].itemsize for key, own in sources.items()}
    shards = _in_shards(sizes) if config.exists() else [list(sizes)]  # only transformers reads an index
    names = [f"{stem}-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
    for keys, file in zip(shards, names if len(shards) > 1 else [f"{stem}.safetensors"], strict=True):
        save_file(
            {key: stored.weight(sources[key], dtypes[sources[key]]) for key in keys}, folder / file, {"format": "pt"}
        )
        (folder / file).chmod(folder.stat().st_mode & 0o666)
        flush(folder / file)
    if len(shards) > 1:
        places = {key: file for keys, file in zip(shards, names, strict=True) for key in keys}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        write_json(folder / f"{stem}.safetensors.index.json", index)


def _adapter_key(name: str) -> str:
    """peft stores an adapter without its name."""
    return re.sub(r"\.(modules_to_save\.)?default(?=\.|$)", "", name)


def _in_shards(sizes: dict[str, int]) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    filled = 0
    for key, size in sizes.items():
        if shards[-1] and filled + size > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(key)
        filled += size
    return shards
