"""Loads a job's model, and makes it ready to train: new tokens, frozen parts and adapters."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from truestep.checkpoint.engine_state import base_of
from truestep.config.job import Job
from truestep.config.layout import Layout
from truestep.data.readers.table import listing
from truestep.engines.choose import sharded_construction
from truestep.engines.state import OWN_ROWS
from truestep.engines.tracing import with_fake_tensors
from truestep.errors import UsageError
from truestep.jobs.prepare import PreparedData
from truestep.loop.state import LoopState
from truestep.models import internals, loading, lora
from truestep.models.forward.dropout import use_example_dropout, use_torch_dropout
from truestep.models.forward.trained_rows import looking_rows_up_directly
from truestep.models.forward.vision import vision_modules
from truestep.models.kinds import LANGUAGE_MODEL, ModelKind
from truestep.models.large import quantized
from truestep.models.origin import weights_fingerprint
from truestep.models.starting_point import StartingPoint

WEIGHTS, ADAPTER = "model_name_or_path's content", "the adapter's content"  # in a run's identity
_TEXT_PART = "training only the text model"
_TOWER, _PROJECTOR = "vision tower", "projector"
_FIRST_LORA_FLAGS = ("lora_r", "lora_alpha", "lora_dropout", "lora_target_modules")  # in every run's identity


def load_for(
    job: Job,
    start: StartingPoint,
    kind: ModelKind,
    data: PreparedData,
    state: LoopState,
    resumed: Mapping[str, Any] | None,
) -> tuple[Any, dict[str, Any]]:
    """Returns the model, and its part of the run's identity. On a resume, `resumed` is the stored run's identity."""
    settings, layout, config, adapter, notify = job.model, state.layout, start.config, start.adapter, state.notice
    text_part = kind == LANGUAGE_MODEL and loading.is_multimodal(config)
    trained_parts = _trained_parts(job, data)
    if text_part and settings.lora_r and not (adapter or data.images) and internals.loads_only_text(config):
        text_part, config = False, config.get_text_config()  # as peft loads it. A merge brings back the other parts
    elif text_part and resumed is not None and _TEXT_PART not in resumed:
        text_part, config = False, _as_first_trained(config, notify)
    new_tokens = _new_tokens(start, config, data, notify)
    is_strict = not data.task.has_former_defaults
    untrained = _untrained_tokens(start, data) if kind == LANGUAGE_MODEL and job.run.do_train and is_strict else []
    is_adapted = _check_adapters(job, start, kind, new_tokens, untrained)
    stored_dtype = config.dtype or torch.float32
    in_4bit = _check_quantization(job, start, layout, is_adapted, notify)
    # DeepSpeed casts frozen weights itself.
    is_narrow = not layout.master_weights or (is_adapted and layout.engine != "deepspeed")
    dtype = state.runtime.dtype if is_narrow else torch.float32
    options: dict[str, Any] = {
        "dtype": dtype,
        "trust_remote_code": settings.trust_remote_code,
        "attention": layout.attn_implementation,
    }
    sharding, new = {} if state.weightless else _sharding(job, start, kind, config, state), list[str]()
    if state.weightless:
        model = loading.model_without_weights(start.name, config, kind, **options)
    else:
        options |= {"seed": state.recipe.seed, "revision": start.revision, "device": state.ranks.device}
        options |= {"whole_tables": is_adapted and bool(untrained), "quantization": adapter and adapter.quantization}
        model, new = loading.load_model(start.name, config, kind, in_4bit=in_4bit, **options, **sharding)
    if getattr(model, "is_quantized", False):  # transformers dequantizes some kinds where their kernels are missing
        _check_quantized_job(job, start, layout, is_adapted)
    state.final_dtype = stored_dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if text_part:
        _freeze_all_but_text(model, trained_parts, notify)
    if new and not adapter and resumed is None:
        _check_new_weights(model, new, start.name, job.run.do_train, notify)
    if adapter:
        notify(
            f"{adapter.folder} is an adapter on {start.name}"
            + (", and is trained further." if job.run.do_train else ".")
        )
    with torch.device("meta") if state.weightless else contextlib.nullcontext():
        if adapter:
            model = (
                adapter.shape_on(model, kind)
                if state.weightless
                else adapter.on(model, trains=job.run.do_train, kind=kind)
            )
        elif is_adapted:
            if is_strict:
                lora.check_targets(model, settings)
            rows = [] if state.weightless else sorted({*new_tokens, *untrained})
            model = lora.add_adapters(model, settings, new, rows, state.recipe.seed, kind, notify)
    if is_adapted and data.images and job.run.do_train:
        _check_adapted_parts(base_of(model), trained_parts, bool(adapter))
    state.cleanup.enter_context(looking_rows_up_directly(model))
    use_example_dropout(model)
    state.cleanup.callback(use_torch_dropout, model)
    if state.weightless:
        return with_fake_tensors(model), {}
    if "own_rows" in sharding:
        setattr(model, OWN_ROWS, True)
    identity: dict[str, Any] = {
        WEIGHTS: weights_fingerprint(start.name, start.revision, like=(resumed or {}).get(WEIGHTS))
    }
    flags = [] if adapter else [*_FIRST_LORA_FLAGS, *lora.stated_lora_flags(settings)]
    identity |= {flag: getattr(settings, flag) for flag in flags}
    identity |= {ADAPTER: adapter.content if is_strict else adapter.fingerprint} if adapter else {}
    identity |= {"load_in_4bit": True} if in_4bit else {}
    identity |= {_TEXT_PART: True} if text_part else {}
    identity |= {f"training the {part}": True for part in trained_parts}
    return model, start.loaded.restore(model, identity) if start.loaded else identity


def _sharding(job: Job, start: StartingPoint, kind: ModelKind, config: Any, state: LoopState) -> dict[str, Any]:
    """Returns the arguments by which `load_model` keeps a rank from holding the whole model."""
    adapter, ranks, sharding = start.adapter, state.ranks, dict[str, Any]()
    reads_weights = job.model.use_dora or bool(adapter and (adapter.mixes_rows or adapter.kind != kind))
    if zero := sharded_construction(state.layout):
        sharding, reads_weights = {"deepspeed_config": zero}, reads_weights or bool(adapter and adapter.copies_weights)
    elif state.layout.engine == "fsdp" and ranks.size > 1:
        sharding = {"own_rows": (ranks.rank % state.layout.shards, state.layout.shards)}
    if sharding and reads_weights:
        reason = "its adapter starts from the model's weights"
    elif zero and loading.unties_on_loading(config):
        reason = "transformers would else tie its head to its embeddings"
    else:
        return sharding
    state.notice(f"Loading the model whole before sharding it, as {reason}.")
    return {}


def is_in_4bit(job: Job, start: StartingPoint) -> bool:
    """Whether weights that are whole in their files are going to be quantized."""
    is_asked = job.model.load_in_4bit or bool(start.adapter and start.adapter.in_4bit)
    return is_asked and quantized.method_of(start.config) is None


def _check_quantization(
    job: Job, start: StartingPoint, layout: Layout, is_adapted: bool, notify: Callable[[str], None]
) -> bool:
    if (method := quantized.method_of(start.config)) and job.model.load_in_4bit:
        if not quantized.has_4_bits(start.config):
            raise UsageError(f"--load_in_4bit needs plain weights, and {start.name} is quantized by {method}. Drop it.")
        notify(f"{start.name} is in 4 bits already, and is loaded as it is.")
    if in_4bit := is_in_4bit(job, start):
        _check_quantized_job(job, start, layout, is_adapted)
        if not job.model.load_in_4bit:
            notify(f"{start.name} is loaded in 4 bits, as the adapter was trained.")
    elif method == "bitsandbytes":
        _check_quantized_job(job, start, layout, is_adapted)
    return in_4bit


def can_hold_quantized(job: Job, start: StartingPoint, layout: Layout) -> bool:
    """Whether the job's quantized weights can be on this layout."""
    if layout.engine == "fsdp":
        return is_in_4bit(job, start) or quantized.has_4_bits(start.config)
    return layout.zero_stage != 3


def _check_quantized_job(job: Job, start: StartingPoint, layout: Layout, is_adapted: bool) -> None:
    subject = "--load_in_4bit" if is_in_4bit(job, start) else f"{start.name} is quantized, which"
    if job.run.do_train and not is_adapted:
        raise UsageError(f"{subject} needs adapters, as quantized weights cannot be trained. Give --lora_r 16.")
    if can_hold_quantized(job, start, layout):
        return
    if can_hold_quantized(job, start, Layout(engine="fsdp")):
        raise UsageError(f"{subject} does not work on ZeRO-3. Use --engine fsdp, which also shards the weights.")
    raise UsageError(f"{subject} needs whole weights on each rank. Use --engine torch, or --zero_stage 2.")


def _check_adapters(job: Job, start: StartingPoint, kind: ModelKind, new_tokens: range, untrained: list[int]) -> bool:
    """Refuses adapters that do not fit the job, and returns whether the model will have any."""
    if (adapter := start.adapter) is None:
        if (flags := lora.stated_lora_flags(job.model)) and not (job.model.lora_r and job.run.do_train):
            raise UsageError(f"--{flags[-1]} needs training, and --lora_r above 0. Give that, or drop it.")
        return bool(flags)
    adapter.check_flags(job.model)
    gets_head = adapter.kind == LANGUAGE_MODEL and kind.sized_by_labels and job.run.do_train
    if adapter.kind != kind and not gets_head:
        raise UsageError(
            f"{adapter.folder} is a {adapter.kind.noun}, and this data needs a {kind.noun}. "
            f"Use other data. {lora.MERGE_FIRST}"
        )
    unnamed = {index: f"LABEL_{index}" for index in start.config.id2label}  # as transformers makes a new head
    lacks_tokens = new_tokens or (untrained and not adapter.trains_head)
    if lacks_tokens or not (gets_head or adapter.labels in (start.config.id2label, unnamed)):
        what = "tokens" if lacks_tokens else "labels"
        raise UsageError(
            f"The data has {what} that the adapter in {adapter.folder} lacks. Remove them. {lora.MERGE_FIRST}"
        )
    return True


def _new_tokens(start: StartingPoint, config: Any, data: PreparedData, notify: Callable[[str], None]) -> range:
    """Returns the tokens that the model lacks, if the data uses any: many tokenizers have spare, unused ones."""
    rows, tokens = loading.vocabulary_size(config), len(start.tokenizer)
    known, pad_id = min(rows, start.own_tokens), getattr(config.get_text_config(), "pad_token_id", None) or 0
    if not 0 < known < tokens or max(pad_id, *(each.input_ids.max() for own in data.in_use for each in own)) < known:
        return range(0)
    notify(f"The tokenizer has {tokens - known:,} tokens that the model lacks, so it gets new rows, which are trained.")
    config.get_text_config().vocab_size = max(rows, tokens)
    return range(known, tokens)


def _untrained_tokens(start: StartingPoint, data: PreparedData) -> list[int]:
    """A model that does not stop at the answers' end token has not learned it, nor its chat template's other tokens."""
    if start.end_tokens.issuperset(data.end_tokens):
        return []
    template, added = str(start.tokenizer.chat_template), start.tokenizer.get_added_vocab()
    return sorted({*data.end_tokens, *(token for text, token in added.items() if text.strip() and text in template)})


class AbsentWeights(UsageError):
    pass


def _check_new_weights(model: Any, new: list[str], name: str, trains: bool, notify: Callable[[str], None]) -> None:
    body = {id(parameter) for parameter in model.base_model.parameters()}
    absent = [each for each in new if ".pooler." not in f".{each}"]
    if absent := [each for each in absent if not trains or id(model.get_parameter(each)) in body]:
        remedy = "Check that its files belong to its config.json." if trains else "Train it first."
        raise AbsentWeights(
            f"{name} holds no {listing(absent, 3)} of the right shape, so they would be random. {remedy}"
        )
    notify(f"New weights, which {name} does not hold: {listing(new, 4)}.".replace("'", ""))


def _trained_parts(job: Job, data: PreparedData) -> list[str]:
    """The parts of a vision-language model that are trained beside its text model."""
    tower, projector = job.model.freeze_vision_tower, job.model.freeze_multi_modal_projector
    if (not tower or projector is False) and not data.images:
        flag = "freeze_multi_modal_projector" if tower else "freeze_vision_tower"
        raise UsageError(f"--{flag} false is for images, and no row has one. Drop it.")
    return [_TOWER] * (not tower) + [_PROJECTOR] * (not (tower if projector is None else projector))


def _seeing_parameters(model: Any) -> dict[Any, str]:
    """Each with its part. Qwen keeps its projector inside the tower, as the merger."""
    tower = {each for name, each in model.get_encoder("image").named_parameters() if "merger" not in name}
    seeing = (each for module in vision_modules(model) for each in module.parameters(recurse=False))
    return {each: _TOWER if each in tower else _PROJECTOR for each in seeing}


def _check_adapted_parts(model: Any, asked: list[str], is_continued: bool) -> None:
    """With adapters, the flags cannot thaw a part that has none, nor freeze a stored adapter's part."""
    found = {part for each, part in _seeing_parameters(model).items() if each.requires_grad}
    flags = {_TOWER: "--freeze_vision_tower", _PROJECTOR: "--freeze_multi_modal_projector"}
    if asked and asked[0] not in found:
        raise UsageError(f"The {asked[0]} gets no adapter, so it cannot be trained. Drop {flags[asked[0]]} false.")
    if is_continued and (others := sorted(found.difference(asked))):
        raise UsageError(f"The adapter also trains the {others[-1]}. Give {flags[others[-1]]} false.")


def _freeze_all_but_text(model: Any, trained_parts: list[str], notify: Callable[[str], None]) -> None:
    """Freezes a multimodal model's other parts. Text gives them no gradient, and weight decay would shrink them."""
    parts = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
    trained = {parameter for part in parts if part is not None for parameter in part.parameters()}
    if trained_parts:
        trained |= {each for each, part in _seeing_parameters(model).items() if part in trained_parts}
    for parameter in set(model.parameters()) - trained:
        parameter.requires_grad_(False)
    if len(trained_parts) < 2:
        which = " and the ".join(["text model", *trained_parts])
        verb = "are" if trained_parts else "is"
        notify(f"Only the {which} of {type(model).__name__} {verb} trained. Its other parts are saved as they are.")


def _as_first_trained(config: Any, notify: Callable[[str], None]) -> Any:
    """Returns the config for resuming a run that began before multimodal models were kept whole."""
    if not internals.loads_only_text(config):
        return config
    notify("Warning: this run began with the text model alone, so its result lacks the other parts.")
    return config.get_text_config()
