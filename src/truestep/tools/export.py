"""A checkpoint as a model's folder, which appears whole or not at all."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError

from truestep.checkpoint.discovery import candidates, first_valid
from truestep.checkpoint.export import export_engine
from truestep.checkpoint.reader import Checkpoint
from truestep.errors import CheckpointError, UsageError


def export(
    source: Path, folder: Path, *, dtype: str, name: str | None, merge: bool, notify: Callable[[str], None]
) -> Checkpoint:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"{folder} exists and is not an empty folder. Name a new one.")
    checkpoint = first_valid(candidates(source), notify)
    engines = checkpoint.state["engines"]
    name = name or next(iter(engines))
    if name not in engines:
        raise UsageError(f"{checkpoint.path} has no model {name!r}. Choose from: {', '.join(engines)}.")
    if merge and not engines[name]["adapter"]:
        raise UsageError(f"{checkpoint.path} holds a whole model, and no adapter to merge. Drop --merge.")
    folder = folder.resolve()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as aside:
            staged = Path(aside, "model")
            export_engine(checkpoint, name, staged, torch.float32 if merge else getattr(torch, dtype))
            if merge:
                from truestep.models.lora import save_merged

                save_merged(staged, staged := Path(aside, "merged"), getattr(torch, dtype))
            staged.replace(folder)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Could not write {folder}: {error}.") from None
    return checkpoint
