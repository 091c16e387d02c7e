"""A checkpoint as a model's folder, which appears whole or not at all."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from truestep.checkpoint.reader import Checkpoint
from truestep.errors import CheckpointError, UsageError
from truestep.jobs.publishing.card import CARD, model_card, scores_on_test_file
from truestep.loop.final_model import checkpoint_to_use
from truestep.loop.progress import Progress
from truestep.loop.record.own_files import read_record
from truestep.models import saving


def export(
    source: Path,
    folder: Path,
    *,
    dtype: str,
    name: str | None,
    merge: bool,
    trust_remote_code: bool,
    notify: Callable[[str], None],
    for_trainer: bool = False,
) -> Checkpoint:
    refuse_filled(folder)
    checkpoint = checkpoint_to_use(source, notify)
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
            saving.export(checkpoint, name, staged, torch.float32 if merge else getattr(torch, dtype))
            if merge:
                merge_adapter(staged, staged := Path(aside, "merged"), getattr(torch, dtype), trust_remote_code, notify)
            if for_trainer:
                from truestep.hf.handback import write_trainer_state

                write_trainer_state(checkpoint, staged)
            (staged / CARD).write_bytes(_card(checkpoint, bool(engines[name]["adapter"]) and not merge))
            staged.replace(folder)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Could not write {folder}: {error}.") from None
    return checkpoint


def refuse_filled(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"{folder} exists and is not an empty folder. Name a new one.")


def _card(checkpoint: Checkpoint, is_adapter: bool) -> bytes:
    """With this checkpoint's own scores, which may not be the final model's."""
    run, state = checkpoint.path.resolve().parent, checkpoint.state
    record = read_record(run)
    if record.get("identity") != state["identity"]:  # it has been moved
        record = {}
    progress = Progress.at_the_end(checkpoint, record)
    scores = progress.evaluation if progress.evaluated_step == checkpoint.step else {}
    if record.get("final_step") == checkpoint.step:
        scores = scores | scores_on_test_file(run, record)
    own = {name: state[name] for name in ("recipe", "layout", "total_steps", "identity")}
    return model_card(record | own, checkpoint.step, scores, is_adapter=is_adapter)


def merge_adapter(
    source: Path, folder: Path, dtype: Any, trust_remote_code: bool, notify: Callable[[str], None]
) -> None:
    from truestep.models.adapters import BASE_CONFIG, adapter_in
    from truestep.models.large.streaming import keeping_on_disk
    from truestep.models.loading import is_multimodal
    from truestep.models.lora import Adapter
    from truestep.models.origin import processor_files

    if (place := adapter_in(source)) is None:
        raise UsageError("The run has several adapters, or no Hugging Face base model. Merge them with peft.")
    adapter = Adapter(source, trust_remote_code)
    with keeping_on_disk(folder.parent) as release:
        model = adapter.whole(adapter.merged(notify))
        saving.write_model(model, folder, dtype, release)
    for name, content in processor_files(adapter.base, adapter.revision).items() if is_multimodal(model.config) else ():
        (folder / name).write_bytes(content)
    others = shutil.ignore_patterns("adapter_*", BASE_CONFIG, *([] if place == source else [place.name]))
    shutil.copytree(source, folder, ignore=others, dirs_exist_ok=True)  # the tokenizer's and the processor's files
