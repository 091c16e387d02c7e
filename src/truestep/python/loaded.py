"""A model that the caller has loaded, as the files that ranks start from. The object itself is never changed."""

import contextlib
import copy
import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash

from truestep.checkpoint import format
from truestep.checkpoint.engine_state import base_of, is_adapter
from truestep.checkpoint.export import Tensors, write_tensors
from truestep.config.job import Job
from truestep.errors import UsageError
from truestep.models.adapters import BASE_CONFIG
from truestep.models.internals import uncompiled
from truestep.models.kinds import CLASSIFIER
from truestep.models.origin import commit_of, file_at, revision_of
from truestep.models.starting_point import LoadedModel
from truestep.python.internals import has_hooks

_USE_TRAINER = "To train it as it is, use `truestep.hf.Trainer`."
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_HEAD = re.compile(r"((pre_)?classifier|score)\.")  # which peft saves with a classifier's adapter
# Drawn at random whenever a script makes its model again, so they cannot tell whether a run resumes.
_DRAWN = re.compile(r"(^|\.)((pre_)?classifier|classification_head|score|pooler|lora_A|lora_embedding_B)\.")
_INCIDENTAL = ("_name_or_path", "transformers_version", "use_cache")  # in a config


def _base_of(model: Any) -> Any:
    return base_of(model)


def checked(model: Any, *, has_tokenizer: bool) -> Any:
    """Refuses what files cannot hold."""
    model = uncompiled(model)
    base, name = _base_of(model), type(_base_of(model)).__name__
    if not isinstance(base, transformers.PreTrainedModel):
        remedy = "For a module of your own, write a Trial." if isinstance(base, torch.nn.Module) else ""
        raise UsageError(
            f"--model_name_or_path is a {name}. Give a name, or a transformers or PEFT model. {remedy}".strip()
        )
    if base.main_input_name != "input_ids":
        raise UsageError(f"{name} reads {base.main_input_name}, and the tasks read only text. {_USE_TRAINER}")
    modules, parameters = list(model.modules()), list(model.parameters())
    problems = {
        f"is of a class of your own. {_USE_TRAINER}": not type(base).__module__.startswith("transformers"),
        f"has hooks or a replaced forward. {_USE_TRAINER}": has_hooks(base),
        "is quantized. Load it without that.": getattr(base, "is_quantized", False),
        "has weights that are not in memory. Give its name instead.": any(
            each.is_meta or not each.numel() for each in parameters
        ),
        "has an adapter from `add_adapter`. Add it with peft's `get_peft_model`.": (
            base is model and getattr(base, "peft_config", None) and any(".lora_" in n for n in base.state_dict())
        ),
        "has several adapters. Delete all but one.": is_adapter(model) and len(model.peft_config) > 1,
        f"learns a prompt. {_USE_TRAINER}": base is not model and model.active_peft_config.is_prompt_learning,
        "has its adapter merged. Call `unmerge_adapter()`.": any(getattr(m, "merged", 0) is True for m in modules),
        "came from no folder or name that has a tokenizer. Give tokenizer too.": not (
            base.name_or_path or has_tokenizer
        ),
    }
    if problem := next((problem for problem, applies in problems.items() if applies), None):
        raise UsageError(f"The {name} {problem}")
    return model


def implied_flags(model: Any) -> dict[str, Any]:
    base = _base_of(model)
    flags = {"model_name_or_path": base.name_or_path or type(base).__name__}
    renamed = "is_activation_checkpointing"  # in later versions of transformers, which warn of the old name
    recomputes = renamed if hasattr(base, renamed) else "is_gradient_checkpointing"
    switches = {
        "gradient_checkpointing": getattr(base, recomputes),
        "trust_remote_code": type(base).__module__.startswith("transformers_modules"),  # which is running already
    }
    return flags | {name: True for name, is_on in switches.items() if is_on}


def label_names(model: Any) -> list[str] | None:
    """A classifier's, where the caller has named them."""
    base = _base_of(model)
    labels = [str(label) for _, label in sorted(base.config.id2label.items())]
    is_named = type(base).__name__.endswith(CLASSIFIER.suffix) and len(labels) > 1 and labels[0] != "LABEL_0"
    return labels if is_named else None


def write_out(model: Any, job: Job, scratch: Path) -> LoadedModel:
    """Weights are copied only where the files that the model came from do not have them."""
    base, run = _base_of(model), Path(str(job.run.output_dir)).absolute()
    config = type(base.config).from_dict(base.config.to_dict())  # which leaves out its choice of attention
    config.architectures, config.dtype = [type(base).__name__], base.dtype
    with torch.device("meta"):
        plain = type(base)(copy.deepcopy(config))
    weights = _weights_like(plain, base)
    origin, revision = base.name_or_path, job.model.model_revision or revision_of(base)
    changed = _changed(base, weights, config, origin, revision)
    revision = None if changed is None else commit_of(origin, revision)
    is_adapted = is_adapter(model) or bool(job.model.lora_r)
    if is_adapter(model):
        saved = {_PEFT_WRAPPERS.sub("", name) for name in base.state_dict() if ".original_module." in name}
    else:
        saved = set(filter(_HEAD.match, weights))
    fits_origin = changed is not None and changed <= saved
    fingerprint, notices = _fingerprint(base.state_dict(), config), []
    if changed == set() or (fits_origin and is_adapter(model)):
        name = origin
    else:
        is_needed_later = is_adapted and not fits_origin and job.run.do_train
        folder = run / f"base-model-{fingerprint[:8]}" if is_needed_later else scratch / "model"
        resumes = folder.exists() and format.own_checkpoints(run) and not job.run.overwrite_output_dir
        if not resumes:
            plain.load_state_dict(weights, assign=True)
            _save(plain, scratch / "model", folder)
        if is_needed_later:
            why = f"{origin} has another {min(changed - saved)}" if changed else "no files are known to hold it"
            notices.append(f"The adapter's base model is kept in {folder}, as {why}.")
            origin, revision = str(folder), None
        name = str(folder)
    if is_adapter(model):
        _write_adapter(model, config, name, revision if name == origin else None, scratch / "adapter")
    return LoadedModel(
        name=name,
        origin=origin or type(base).__name__,
        commit=revision,
        config=config,
        generation_config=getattr(base, "generation_config", None),
        adapter=scratch / "adapter" if is_adapter(model) else None,
        frozen=_frozen(model, job),
        fingerprint=fingerprint,
        notices=notices,
    )


def _weights_like(plain: Any, base: Any) -> Tensors:
    """The base model's own, without any adapter's."""
    own = {_PEFT_WRAPPERS.sub("", name): tensor for name, tensor in base.state_dict().items()}
    expected = plain.state_dict()
    odd = [name for name, tensor in expected.items() if name not in own or own[name].shape != tensor.shape]
    if not hasattr(base, "peft_config"):
        theirs = dict(plain.named_modules())
        odd += [name for name, module in base.named_modules() if type(module) is not type(theirs.get(name))]
        odd += own.keys() - expected.keys()
    if odd:
        raise UsageError(f"The {type(base).__name__}'s {odd[0]} is not what its config describes. {_USE_TRAINER}")
    return {name: own[name] for name in expected}


def _changed(base: Any, weights: Tensors, config: Any, origin: str, revision: str | None) -> set[str] | None:
    """The weights that the model's origin lacks or has otherwise. None if it is not on this machine."""
    if origin and (found := file_at(origin, "config.json", revision, download=False)):
        options = {"dtype": base.dtype, "ignore_mismatched_sizes": True, "output_loading_info": True}
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            stored, report = type(base).from_pretrained(found.parent, config=copy.deepcopy(config), **options)
            theirs, absent = stored.state_dict(), {*report["missing_keys"], *(e[0] for e in report["mismatched_keys"])}
            return {name for name, own in weights.items() if name in absent or not torch.equal(own.cpu(), theirs[name])}
    return None


def _save(plain: Any, draft: Path, folder: Path) -> None:
    plain.generation_config = transformers.GenerationConfig()  # the model's own reaches the ranks as an object
    try:
        plain.save_pretrained(draft)
        if folder != draft:
            shutil.rmtree(folder, ignore_errors=True)
            folder.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(draft, folder)
    except Exception as error:  # safetensors has a class of its own for a full disk
        raise UsageError(f"The model cannot be copied to {folder}: {error}. Make room, or set TMPDIR.") from error


def _write_adapter(model: Any, config: Any, base: str, revision: str | None, folder: Path) -> None:
    import peft

    ((name, own),) = copy.deepcopy(model.peft_config).items()
    own.base_model_name_or_path, own.revision = base, revision
    if isinstance(getattr(own, "init_lora_weights", None), str):  # PiSSA would take its part out of the base again
        own.init_lora_weights = True
    own.save_pretrained(folder)
    tensors = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    copies = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    write_tensors(copies, folder / "adapter_model.safetensors")
    (folder / BASE_CONFIG).write_text(config.to_json_string())


def _frozen(model: Any, job: Job) -> frozenset[str] | None:
    """None where new adapters, or one that was loaded for inference, decide what is trained."""
    own = dict(_base_of(model).named_parameters())
    frozen = {name for name, parameter in own.items() if not parameter.requires_grad}
    if is_adapter(model):
        renamed = (re.sub(rf"\.{re.escape(model.active_adapter)}(?=\.|$)", ".default", name) for name in frozen)
        return frozenset(renamed) if len(frozen) < len(own) else None
    if job.model.lora_r or not job.run.do_train:
        return None
    if len(frozen) == len(own):
        raise UsageError("All of the model's weights are frozen. Call its `requires_grad_()`, or give --lora_r.")
    return frozenset(frozen) or None


def _fingerprint(weights: Mapping[str, torch.Tensor], config: Any) -> str:
    settings = {name: value for name, value in json.loads(config.to_json_string()).items() if name not in _INCIDENTAL}
    digest = xxhash.xxh3_64(json.dumps(settings, sort_keys=True).encode())
    for name in sorted(name for name in weights if not _DRAWN.search(name)):
        digest.update(weights[name].cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
