"""Loads Hugging Face configs, tokenizers and models, by name or from a folder."""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from truestep.data.batching.seeds import seed_generators
from truestep.data.images.files import pillow
from truestep.data.images.format import ImageFormat
from truestep.engines.choose import gathered
from truestep.errors import UsageError, first_line
from truestep.models import internals
from truestep.models.kinds import LANGUAGE_MODEL, ModelKind
from truestep.models.large import quantized
from truestep.models.large.streaming import keeping_own_rows
from truestep.models.origin import commit_of, file_at


@contextlib.contextmanager
def explained(what: str, name: str, flag: str = "--model_name_or_path") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, ImportError, RuntimeError) as error:
        if isinstance(error, UsageError | torch.OutOfMemoryError):
            raise
        cause = first_line(error)
        remedy = f"Check {flag}: it is a name on the Hugging Face Hub, or a model's folder."
        if "trust_remote_code" in str(error):
            cause, remedy = "it runs code of its own", "Give --trust_remote_code if you trust it."
        elif name.startswith(("/", ".", "~")) and not Path(name).exists():
            cause = "there is no such folder"
        elif "gated" in str(error):
            cause, remedy = "it is gated", "Ask for access on its page, and set HF_TOKEN or run `hf auth login`."
        elif not Path(name).exists():
            remedy += " For a private one, set HF_TOKEN."
        raise UsageError(f"Cannot load the {what} {name}: {cause}. {remedy}") from error


def check_revision(name: str, revision: str | None) -> None:
    if revision not in (None, "main") and Path(name).exists():  # Trainer's scripts always pass main
        raise UsageError(f"--model_revision is for a model on the Hub, and {name} is a folder. Drop it.")


def load_config(name: str, trust_remote_code: bool = False, revision: str | None = None) -> Any:
    if (Path(name) / "manifest.json").exists() and (Path(name) / "engines").is_dir():
        raise UsageError(f"{name} is a checkpoint. Make it a model first: truestep export {name} --output_dir DIR")
    with explained("model", name):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, revision=revision)


def load_tokenizer(
    name: str, trust_remote_code: bool = False, revision: str | None = None, flag: str = "--model_name_or_path"
) -> Any:
    with explained("tokenizer of", name, flag):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, trust_remote_code=trust_remote_code, revision=revision
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one where the files are missing
        raise UsageError(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    return tokenizer


def load_processor(name: str, config: Any, trust_remote_code: bool = False, revision: str | None = None) -> Any:
    """Where torchvision is absent, a processor comes without its part for videos, which alone needs that library."""
    pillow()
    kind: Any = transformers.PROCESSOR_MAPPING.get(type(config), None)
    with explained("processor of", name):
        if kind and "video_processor" in kind.get_attributes() and not transformers.utils.is_torchvision_available():
            parts = [part for part in kind.get_attributes() if part != "video_processor"]
            kind = type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts)})
            return kind.from_pretrained(name, revision=revision, video_processor=None)
        return transformers.AutoProcessor.from_pretrained(name, trust_remote_code=trust_remote_code, revision=revision)


def sees_images(config: Any) -> bool:
    return is_multimodal(config) and getattr(config, "vision_config", None) is not None


def image_format(
    name: str, processor: Any, tokenizer: Any, config: Any, max_pixels: int | None, *, keeps_template: bool = False
) -> ImageFormat:
    """Also gives the tokenizer the processor's chat template, as its own may know no images."""
    if not (getattr(processor, "image_token", None) and hasattr(processor, "image_processor")):
        raise UsageError(f"{name} has no processor that gives images tokens. Save one beside the model.")
    if processor.chat_template and not keeps_template:
        tokenizer.chat_template = processor.chat_template
    processor = copy.copy(processor)
    processor.tokenizer = tokenizer
    images = ImageFormat(processor, getattr(config, "image_token_id", None) or processor.image_token_id, max_pixels)
    if all(around := [getattr(config, f"vision_{end}_token_id", None) for end in ("start", "end")]):
        images.inline = images.placeholder.join(tokenizer.convert_ids_to_tokens(around))
    return images


def tokenizer_at(name: str, revision: str | None) -> Any:
    """The tokenizer that lies beside a loaded model, if any."""
    if any(file_at(name, file, revision) for file in ("tokenizer_config.json", "tokenizer.json")):
        with contextlib.suppress(UsageError):
            return load_tokenizer(name, revision=revision)
    return None


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config and not config.is_encoder_decoder


def unties_on_loading(config: Any) -> bool:
    """From T5 1.1 on, the config says that the head is tied, and only comparing the loaded weights unties it."""
    return (
        config.is_encoder_decoder and "t5" in config.model_type and not getattr(config, "scale_decoder_outputs", False)
    )


def exact_attention(config: Any, asked: str | None) -> str | None:
    """sdpa has no soft cap, and some versions of transformers use it all the same."""
    if not getattr(config.get_text_config(), "attn_logit_softcapping", None):
        return asked
    if asked == "sdpa":
        raise UsageError(f"--attn_implementation sdpa would drop {config.model_type}'s soft cap. Use eager.")
    return asked or "eager"


def load_model(
    name: str,
    config: Any,
    kind: ModelKind,
    *,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    trust_remote_code: bool = False,
    revision: str | None = None,
    attention: str | None = None,
    deepspeed_config: dict[str, Any] | None = None,
    own_rows: tuple[int, int] | None = None,
    whole_tables: bool = False,
    in_4bit: bool = False,
    quantization: dict[str, Any] | None = None,
    device: torch.device | None = None,
) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that its files lack, which are initialised alike on every layout.

    `config` may have more tokens than the files do. `own_rows` is a rank and the number of ranks under FSDP, which
    `whole_tables` lifts for the embeddings and the head. Only a quantized model goes straight to the `device`.
    `quantization` is a stored `quantization_config`, for plain files.
    """
    auto_class = _auto_class(name, kind, config)
    attention = exact_attention(config, attention)
    labels, stored = config.id2label, load_config(name, trust_remote_code, revision)
    # Under ZeRO-3, transformers cannot skip a head of another size, so it is loaded and then replaced.
    replaces_head = deepspeed_config and kind.sized_by_labels and kind.describes(stored)
    if replaces_head := replaces_head and len(stored.id2label) != len(labels):
        config.id2label = stored.id2label
    text, known = config.get_text_config(), vocabulary_size(stored)
    tokens, pad_id = vocabulary_size(config), getattr(text, "pad_token_id", None)
    if tokens > known:
        text.vocab_size, text.pad_token_id = known, pad_id if pad_id is None or pad_id < known else None
    # New tokens move the ranks' bounds in the tables that grow, and start from all of their rows.
    whole_rows = known if whole_tables or tokens > known else None
    streaming = keeping_own_rows(*own_rows, whole_rows) if own_rows else contextlib.nullcontext()
    with explained("model", name), internals.sharded_loading(deepspeed_config):
        with streaming:
            model, report = auto_class.from_pretrained(
                name,
                config=config,
                dtype=dtype,
                attn_implementation=attention,
                trust_remote_code=trust_remote_code,
                revision=revision,
                ignore_mismatched_sizes=kind.sized_by_labels,
                output_loading_info=True,
                **quantized.loading_options(config, kind, quantization, in_4bit=in_4bit, dtype=dtype, device=device),
            )
        if tokens > known:
            _add_tokens(model, known, tokens)
            model.config.get_text_config().pad_token_id = pad_id
    model.truestep_commit = commit_of(name, revision)
    absent = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    quantized.settle(model, absent, dtype)
    if replaces_head:
        path, old = [(path, module) for path, module in model.named_modules() if isinstance(module, nn.Linear)][-1]
        model.set_submodule(path, head := nn.Linear(old.in_features, len(labels), old.bias is not None, dtype=dtype))
        model.config.id2label, model.num_labels = labels, len(labels)
        absent.update(key for key, _ in head.named_parameters(path))
    parameters = dict(model.named_parameters())
    new = sorted(key for key in absent if key in parameters)
    _initialise(model, new, seed)
    return model, new


def vocabulary_size(config: Any) -> int:
    return getattr(config.get_text_config(), "vocab_size", None) or 0


def model_without_weights(
    name: str,
    config: Any,
    kind: ModelKind,
    *,
    dtype: torch.dtype,
    trust_remote_code: bool,
    attention: str | None = None,
) -> Any:
    """Builds the model on the meta device."""
    auto_class, attention = _auto_class(name, kind, config), exact_attention(config, attention)
    with explained("model", name), torch.device("meta"):
        options = {"attn_implementation": attention} if attention else {}
        return auto_class.from_config(
            copy.deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code, **options
        )


def _auto_class(name: str, kind: ModelKind, config: Any) -> Any:
    """A language model that also sees or hears is loaded whole, so that it is saved whole."""
    whole = kind == LANGUAGE_MODEL and is_multimodal(config) and not getattr(config, "auto_map", None)
    for auto_class in (*([transformers.AutoModelForMultimodalLM] if whole else []), kind.auto_class):
        if internals.has_model_for(auto_class, config):
            return auto_class
    raise UsageError(f"transformers has no {kind.noun} for {name} ({config.model_type}). Choose another model.")


@torch.no_grad()
def _add_tokens(model: Any, known: int, tokens: int) -> None:
    """New rows start as the mean of the others, which is the same on every layout and barely moves the loss."""
    model.resize_token_embeddings(tokens, mean_resizing=False)
    modules = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    with gathered(parameters := list(dict.fromkeys(each for module in modules for each in module.parameters()))):
        for parameter in parameters:
            parameter[known:] = parameter[:known].float().mean(0)


@torch.no_grad()
def _initialise(model: Any, names: list[str], seed: int) -> None:
    """What transformers draws depends on the device and on ZeRO-3, so new weights are drawn again, by name."""
    for owner in dict.fromkeys(name.rpartition(".")[0] for name in names):
        module = model.get_submodule(owner)
        own = dict(module.named_parameters(owner, recurse=False))
        with gathered(own.values()):
            homes = {name: parameter.data for name, parameter in own.items()}
            for parameter in own.values():
                parameter.data = parameter.data.to("cpu", copy=True)
            seed_generators(seed, "new weights", owner)
            internals.initialise(model, module, [own[name] for name in own if name in names])
            for name, parameter in own.items():
                parameter.data = homes[name].copy_(parameter.data) if name in names else homes[name]
