"""Loads Hugging Face configs, tokenizers and models, by name or from a folder."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from torch import nn

from truestep.data.batching.seeds import seed_generators
from truestep.engines.choose import gathered
from truestep.errors import UsageError
from truestep.models import internals
from truestep.models.kinds import ModelKind

DEFAULT_MAX_LENGTH = 1024
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")


@contextlib.contextmanager
def explained(what: str, name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, ImportError, RuntimeError) as error:
        if isinstance(error, UsageError | torch.OutOfMemoryError):
            raise
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        remedy = "Check --model_name_or_path: it is a name on the Hugging Face Hub, or a model's folder."
        if "trust_remote_code" in str(error):
            cause, remedy = "it runs code of its own", "Give --trust_remote_code if you trust it."
        elif name.startswith(("/", ".", "~")) and not Path(name).exists():
            cause = "there is no such folder"
        raise UsageError(f"Cannot load the {what} {name}: {cause}. {remedy}") from error


def load_config(name: str, trust_remote_code: bool = False) -> Any:
    if (Path(name) / "manifest.json").exists() and (Path(name) / "engines").is_dir():
        raise UsageError(f"{name} is a checkpoint. Make it a model first: truestep export {name} --output_dir DIR")
    with explained("model", name):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    with explained("tokenizer of", name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one where the files are missing
        raise UsageError(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    return tokenizer


def position_limit(config: Any) -> int | None:
    config = config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    # These count positions from past the padding token's id.
    offset = "roberta" in config.model_type or config.model_type in ("mpnet", "camembert", "longformer", "xmod")
    return positions - ((config.pad_token_id or 0) + 1 if offset else 0)


def resolve_max_length(requested: int | None, config: Any, tokenizer: Any) -> int:
    limit = position_limit(config)
    if requested is None:
        return min(DEFAULT_MAX_LENGTH, limit or DEFAULT_MAX_LENGTH, tokenizer.model_max_length)
    if limit and requested > limit:
        raise UsageError(f"--max_seq_length {requested} is more than the model's {limit} positions. Lower it.")
    return requested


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
    attention: str | None = None,
    deepspeed_config: dict[str, Any] | None = None,
) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that its files lack, which are initialised alike on every layout."""
    if not internals.has_model_for(kind.auto_class, config):
        raise UsageError(f"transformers has no {kind.noun} for {name} ({config.model_type}). Choose another model.")
    attention = exact_attention(config, attention)
    labels = config.id2label
    stored = load_config(name, trust_remote_code) if kind.sized_by_labels and deepspeed_config else config
    # Under ZeRO-3, transformers cannot skip a head of another size, so it is loaded and then replaced.
    replaces_head = kind.describes(stored) and len(stored.id2label) != len(labels)
    if replaces_head:
        config.id2label = stored.id2label
    with explained("model", name), internals.sharded_loading(deepspeed_config):
        model, report = kind.auto_class.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            attn_implementation=attention,
            trust_remote_code=trust_remote_code,
            ignore_mismatched_sizes=kind.sized_by_labels,
            output_loading_info=True,
        )
    absent = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    if replaces_head:
        path, old = [(path, module) for path, module in model.named_modules() if isinstance(module, nn.Linear)][-1]
        model.set_submodule(path, head := nn.Linear(old.in_features, len(labels), old.bias is not None, dtype=dtype))
        model.config.id2label, model.num_labels = labels, len(labels)
        absent.update(key for key, _ in head.named_parameters(path))
    parameters = dict(model.named_parameters())
    new = sorted(key for key in absent if key in parameters)
    _initialise(model, new, seed)
    return model, new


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


def weights_fingerprint(name: str) -> str | None:
    """Tells one model's files from another's wherever they lie, from a sample of their bytes."""
    folder = Path(transformers.utils.cached_file(name, "config.json")).parent
    files = next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHT_FILES)), [])
    config = json.loads((folder / "config.json").read_bytes())
    config.pop("transformers_version", None)
    digest = xxhash.xxh3_64(json.dumps(config, sort_keys=True).encode())
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // 256, 2**14)):
                file.seek(offset)
                digest.update(file.read(2**14))
    return digest.hexdigest()
