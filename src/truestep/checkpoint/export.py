"""Writes a checkpoint's weights as a model's folder, one file's worth at a time."""

import json
import math
import re
import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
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
    split = split_state_dict_into_shards_factory(
        {key: math.prod(stored.tensors[own]["shape"]) * dtypes[own].itemsize for key, own in sources.items()},
        get_storage_size=int,
        filename_pattern=stem + "{suffix}.safetensors",
        max_shard_size=SHARD_BYTES if config.exists() else sys.maxsize,  # only transformers reads an index
    )
    for file, keys in split.filename_to_tensors.items():
        tensors = {key: stored.weight(sources[key], dtypes[sources[key]]) for key in keys}
        save_file(tensors, folder / file, {"format": "pt"})
        del tensors  # before the next shard is read
        (folder / file).chmod(folder.stat().st_mode & 0o666)
        flush(folder / file)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / f"{stem}.safetensors.index.json", index)


def _adapter_key(name: str) -> str:
    """peft stores an adapter without its name."""
    return re.sub(r"\.(modules_to_save\.)?default(?=\.|$)", "", name)
