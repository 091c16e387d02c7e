"""A model's folder as its own library would save it. The libraries are imported only for a model of theirs."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from truestep.checkpoint.engine_state import base_of, is_adapter
from truestep.checkpoint.export import Tensors, copy_assets, write_shards
from truestep.checkpoint.files import write_json
from truestep.checkpoint.reader import Checkpoint
from truestep.engines.state import buffers
from truestep.errors import TrialError
from truestep.loop.record.folder import RunFolder


def assets_writer(
    model: Any, tokenizer: Any, run: RunFolder, notify: Callable[[str], None]
) -> Callable[[Path], None] | None:
    """Returns a function that saves all but the weights. Every rank must call this before sharding."""
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TrialError(f"`wrap` got tokenizer={tokenizer!r}. Give a Hugging Face tokenizer or processor.")
    base = base_of(model)
    has_config = hasattr(getattr(base, "config", None), "save_pretrained")
    if not (has_config or is_adapter(model)):
        return tokenizer and tokenizer.save_pretrained
    from truestep.models import adapters, internals, loading
    from truestep.models.origin import processor_files, revision_of

    base = internals.uncompiled(base)
    if hasattr(base, "peft_config") and not is_adapter(model) and hasattr(base, "add_adapter"):
        raise TrialError("`wrap` got the model inside an adapter. Give it what peft's `get_peft_model` returned.")
    write_adapters = adapters.assets_writer(model) if is_adapter(model) else None
    origin, revision = getattr(base, "name_or_path", "") if hasattr(base, "main_input_name") else "", revision_of(base)
    if origin and Path(origin).is_dir():
        run.inputs.append(Path(origin))
        if Path(origin).resolve() == run.path.resolve() and (run.overwrite or write_adapters):
            raise TrialError(
                f"The model is from {run.path}, where the run would replace it. Choose another output_dir."
            )
    default = loading.tokenizer_at(origin, revision) if tokenizer is None and origin else None
    reads_more_than_text = origin and (base.main_input_name != "input_ids" or loading.is_multimodal(base.config))
    processor = processor_files(origin, revision) if reads_more_than_text else {}

    def write(folder: Path) -> None:
        if write_adapters:
            write_adapters(folder)
        else:
            _write_config(base, folder)
        for name, content in processor.items():
            if tokenizer is not None or not run.files.foreign([name]):
                (folder / name).write_bytes(content)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        elif default is not None and not run.files.foreign(["tokenizer_config.json"]):  # or the script saved its own
            notify(f"The tokenizer of {origin} is saved with the model. For another, give `wrap` a tokenizer.")
            default.save_pretrained(folder)

    return write


def _write_config(model: Any, folder: Path) -> None:
    from truestep.models import internals

    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    folder.mkdir(parents=True, exist_ok=True)
    internals.save_remote_code(model, config, folder)
    config.save_pretrained(folder)
    if getattr(model, "generation_config", None) is not None and model.can_generate():
        # Its own save_pretrained refuses settings that many published models have.
        model.generation_config.to_json_file(folder / "generation_config.json")


def export(checkpoint: Checkpoint, name: str, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """Fills the new `folder`: a Hugging Face model, a peft adapter, or a plain model's state_dict."""
    copy_assets(checkpoint, name, folder)
    stored, config = checkpoint.engine(name), folder / "config.json"
    if stored.entry["adapter"]:
        from truestep.models import adapters

        adapters.export(checkpoint, name, folder, dtype)
        return
    sources = {key: key for key in stored.tensors}
    aliases = {alias: key for alias, key in stored.entry["aliases"].items() if key in stored.tensors}
    if not config.exists():  # with its aliases, so that a strict load_state_dict works
        write_shards(stored, sources | aliases, folder, dtype)
        return
    write_json(config, json.loads(config.read_bytes()) | {"dtype": str(dtype).removeprefix("torch.")})
    sources, aliases = ({k.replace("_orig_mod.", ""): own for k, own in each.items()} for each in (sources, aliases))
    convert: Callable[[Tensors], Tensors] = dict
    if (model := _without_weights(folder)) is not None:
        from truestep.models.internals import as_published, saved_names

        wanted, unwanted = saved_names(model)
        sources |= {alias: key for alias, key in aliases.items() if alias in wanted}
        tied_to_wanted = {key for alias, key in aliases.items() if alias in wanted and key not in wanted}
        unwanted = {key for key in unwanted & sources.keys() if not stored.tensors[sources[key]]["trained"]}
        sources = {key: own for key, own in sources.items() if key not in unwanted | tied_to_wanted}
        convert = as_published(model)
    write_shards(stored, sources, folder, dtype, convert)


def write_model(model: Any, folder: Path, dtype: torch.dtype, after_reading: Callable[[], None]) -> None:
    """Saves a model that is not in memory all at once, as `save_pretrained` would."""
    from truestep.models.internals import as_published, saved_names

    model.config.dtype, (wanted, unwanted) = dtype, saved_names(model)
    _write_config(model, folder)
    tensors = {name: each for name, each in model.named_parameters() if name in wanted}
    tensors |= {name: each for name, each in buffers(model).items() if name not in unwanted}
    write_shards(_Live(tensors, after_reading), {name: name for name in tensors}, folder, dtype, as_published(model))


class _Live:
    def __init__(self, tensors: Tensors, after_reading: Callable[[], None]) -> None:
        self._own, self._after_reading = tensors, after_reading
        self.tensors: dict[str, Any] = {name: {"shape": each.shape} for name, each in tensors.items()}

    def dtype(self, name: str) -> torch.dtype:
        return self._own[name].dtype

    def weight(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        own = self._own[name].detach().to(dtype, copy=True)
        self._after_reading()
        return own


def _without_weights(folder: Path) -> Any:
    """Builds the folder's model on the meta device, if its class is transformers' own. No other code is run."""
    import transformers

    stated = json.loads((folder / "config.json").read_bytes())
    kind = getattr(transformers, (stated.get("architectures") or [""])[0], None)
    if kind is None or stated.get("auto_map") or stated.get("model_type") != kind.config_class.model_type:
        return None
    with torch.device("meta"):
        return kind(kind.config_class.from_pretrained(folder))
