"""A peft adapter's folder: what a checkpoint keeps for it, and its files as peft saves them."""

import copy
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from safetensors.torch import load_file

from truestep.checkpoint import format
from truestep.checkpoint.engine_state import base_of
from truestep.checkpoint.export import Tensors, read_tensors, write_tensors
from truestep.checkpoint.files import write_json
from truestep.checkpoint.reader import Checkpoint, StoredEngine
from truestep.engines.choose import gathered
from truestep.models.loading import vocabulary_size
from truestep.models.origin import file_at, revision_of, stored_vocabulary, weights_fingerprint

CONFIG = "adapter_config.json"
# Beside an adapter, this keeps the label names. As config.json, it would make the folder pass for a whole model.
BASE_CONFIG = "base_config.json"
BASE_FINGERPRINT = "truestep_base_fingerprint"  # a key in that file
# Among a checkpoint's assets: each adapter's tensors by peft's names, and those of them that are not trained.
_NAMES, _FROZEN = ".adapter-names.json", ".adapter-frozen.safetensors"


def adapter_in(folder: Path) -> Path | None:
    """peft puts an adapter that is not named `default` into a folder of its name."""
    if (folder / CONFIG).exists():
        return folder
    named = [path.parent for path in folder.glob(f"*/{CONFIG}")] if (folder / BASE_CONFIG).exists() else []
    return named[0] if len(named) == 1 else None


def find_adapter(name: str, revision: str | None) -> Path | None:
    """The folder of the adapter that `name` is, if it is one. One on the Hub is downloaded."""
    if Path(name).exists():
        return Path(name) if adapter_in(Path(name)) else None
    if file_at(name, "config.json", revision) or not file_at(name, CONFIG, revision):
        return None
    beside = ["adapter_*", "*.json", "*.jinja", "*.model", "*.txt"]  # with its tokenizer
    return Path(
        huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=beside, ignore_patterns="*/*")
    )


def assets_writer(model: Any) -> Callable[[Path], None]:
    base, live = base_of(model), model.state_dict(keep_vars=True)
    origin, revision = getattr(base, "name_or_path", ""), revision_of(base)
    is_resized = bool(origin) and stored_vocabulary(origin, revision) not in (None, vocabulary_size(base.config))
    names = {adapter: names_in_files(model, adapter, live, is_resized) for adapter in model.peft_config}
    frozen = {own: live[own] for theirs in names.values() for own in theirs.values() if not live[own].requires_grad}
    with gathered(frozen.values()):
        frozen = {own: tensor.detach().to("cpu", copy=True).contiguous() for own, tensor in frozen.items()}
    fingerprint = weights_fingerprint(origin, revision) if origin else None

    def write(folder: Path) -> None:
        for adapter, own in model.peft_config.items():
            config = copy.deepcopy(own)
            config.inference_mode, config.revision = True, config.revision or revision
            if origin and Path(origin).is_dir():  # the adapter may be loaded from another directory
                config.base_model_name_or_path = str(Path(origin).resolve())
            mapping = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
            config.save_pretrained(_place(folder, adapter), auto_mapping_dict=None if config.task_type else mapping)
        write_json(folder / _NAMES, names)
        if frozen:
            write_tensors(frozen, folder / _FROZEN)
        if hasattr(getattr(base, "config", None), "to_json_string"):
            extra = {"architectures": [type(base).__name__], BASE_FINGERPRINT: fingerprint}
            (folder / BASE_CONFIG).write_text(json.dumps(json.loads(base.config.to_json_string()) | extra, indent=2))
        if getattr(base, "generation_config", None) is not None and base.can_generate():
            base.generation_config.to_json_file(folder / "generation_config.json")

    return write


def export(checkpoint: Checkpoint, name: str, folder: Path, dtype: torch.dtype) -> None:
    import peft

    stored, assets = checkpoint.engine(name), checkpoint.path / format.ASSETS / name
    names = json.loads((assets / _NAMES).read_bytes()) if (assets / _NAMES).exists() else _names_by_rule(stored)
    frozen = load_file(assets / _FROZEN) if (assets / _FROZEN).exists() else {}
    for adapter, sources in names.items():
        trained = {key: stored.entry["aliases"].get(own, own) for key, own in sources.items() if own not in frozen}
        tensors = read_tensors(stored, trained, dtype)
        tensors |= {key: frozen[own].clone() for key, own in sources.items() if key not in tensors}
        if (config := peft.PeftConfig.from_pretrained(str(place := _place(folder, adapter)))).is_prompt_learning:
            tensors = _with_prompt_encoded(config, tensors)
        write_tensors(tensors, place / "adapter_model.safetensors")


def _place(folder: Path, adapter: str) -> Path:
    return folder if adapter == "default" else folder / adapter


def names_in_files(model: Any, adapter: str, live: Tensors, is_resized: bool) -> dict[str, str]:
    """peft is given a number in place of each tensor, and so tells which it saves under which name."""
    import peft

    if model.peft_config[adapter].is_prompt_learning:  # peft would run the prompt's encoder
        prompts = [
            name for name in live if re.search(rf"(prompt_encoder|modules_to_save)\.{re.escape(adapter)}\.", name)
        ]
        return {_without_adapter(name, adapter): name for name in prompts}
    names = list(live)
    marks = {name: torch.tensor([[index]]) for index, name in enumerate(names)}
    # New rows that do not train are random, so nothing else would give them back.
    frozen_rows = (
        not any(each.requires_grad for each in model.get_input_embeddings().parameters()) if is_resized else False
    )
    saved, own = peft.get_peft_model_state_dict(model, marks, adapter, save_embedding_layers=frozen_rows), {}
    for key, mark in saved.items():
        is_mark = mark.shape == (1, 1) and mark.dtype == torch.int64
        own[key] = names[int(mark)] if is_mark else key
        live.setdefault(own[key], mark)  # a tensor that is in no state_dict
    # peft would leave out a base model's weight that was unfrozen, though it loads one.
    listed, others = {id(live[name]) for name in own.values()}, model.peft_config.keys() - {adapter}
    trained = (name for name in names if live[name].requires_grad and id(live[name]) not in listed)
    own |= {_without_adapter(name, adapter): name for name in trained if others.isdisjoint(name.split("."))}
    prefix = "base_model.model." if base_of(model) is model else ""  # as peft's wrapper would name them
    return {prefix + key.replace("_orig_mod.", ""): name for key, name in own.items()}


def _names_by_rule(stored: StoredEngine) -> dict[str, dict[str, str]]:
    """Derives peft's names for a checkpoint that lists none. It holds one adapter, with its config at the top."""
    found = re.search(r"(?:lora_A|prompt_encoder|modules_to_save)\.(\w+)", " ".join(stored.tensors))
    return {"default": {_without_adapter(name, found[1] if found else "default"): name for name in stored.tensors}}


def _without_adapter(name: str, adapter: str) -> str:
    return re.sub(rf"\.(modules_to_save\.)?{re.escape(adapter)}(?=\.|$)", "", name)


def _with_prompt_encoded(config: Any, tensors: Tensors) -> Tensors:
    """peft saves what the prompt's encoder gives, and not the encoder."""
    import peft

    prefix = "prompt_encoder."
    own = {key.removeprefix(prefix): tensors.pop(key) for key in list(tensors) if key.startswith(prefix)}
    prompt = own.pop("embedding.weight")
    kind = {"P_TUNING": peft.PromptEncoder, "PREFIX_TUNING": peft.PrefixEncoder}.get(config.peft_type)
    if kind and own:
        config.inference_mode = False
        with torch.device("meta"):
            encoder = kind(config).eval()
        encoder.load_state_dict(own | {"embedding.weight": prompt}, assign=True)
        prompt, own = encoder(torch.arange(len(prompt))[None])[0].detach(), {}
    return tensors | own | {"prompt_embeddings": prompt}
