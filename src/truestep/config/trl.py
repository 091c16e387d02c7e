"""The YAML files of TRL's command line and of the alignment handbook, in truestep's names."""

from collections.abc import Callable
from typing import Any

from truestep.config.fields import is_off
from truestep.config.stated import Stated
from truestep.errors import UsageError

_RENAMED = {
    "dataset_config": "dataset_config_name",
    "max_length": "max_seq_length",
    "tokenizer_name_or_path": "tokenizer_name",
}
# Each is ignored with a notice. Where values are listed, any other is refused.
_IGNORED: dict[str, tuple[str, tuple[Any, ...]]] = {
    "assistant_only_loss": ("of a conversation only the assistant's turns are learned", (True,)),
    "auto_insert_empty_system_msg": ("no turn is added to a conversation", (False,)),
    "bnb_4bit_quant_storage": ("the engine chooses how 4-bit weights are stored", ()),
    "bnb_4bit_quant_type": ("4-bit weights are NF4", ("nf4",)),
    "completion_only_loss": ("a prompt is never learned", (True,)),
    "dataset_num_proc": ("the tokenizer uses all cores", ()),
    "disable_dropout": ("preferences and rollouts are trained without dropout", (True,)),
    "eos_token": ("an answer's end token is taken from the chat template", ()),
    "load_in_8bit": ("weights are quantized only by --load_in_4bit", (False,)),
    "log_completions": ("rollouts.jsonl has every completion", ()),
    "max_prompt_length": ("a row is cut at its end, as in today's TRL", ()),
    "use_bnb_nested_quant": ("4-bit weights are quantized once", (False,)),
    "use_flash_attention_2": ("truestep chooses the attention's kernel", ()),
    "use_vllm": ("truestep generates by itself", ()),
    **dict.fromkeys(("dataset_streaming", "streaming"), ("data is memory-mapped", (False,))),
    **dict.fromkeys(("pad_to_multiple_of", "padding_free"), ("micro-batches are packed without padding", ())),
    **dict.fromkeys(("precompute_ref_log_probs", "precompute_ref_batch_size"), ("truestep does that by itself", ())),
}
# In such a file these names, which are truestep's or Trainer's too, have TRL's meaning.
_IGNORED_THERE: dict[str, tuple[str, tuple[Any, ...]]] = {
    "attn_implementation": ("truestep chooses the attention's kernel", ()),
    "hub_strategy": ("--push_to_hub uploads the final model", ("every_save", "end")),
    "overwrite_output_dir": ("the same command resumes, unless it is given as a flag", ()),
    "packing": ("a step has as many rows as the batch sizes say, and those are always packed", ()),
}
_MIXTURES = ("dataset_mixer", "dataset_mixture", "datasets")
# The keys by which such a file is known.
_OWN = {*_RENAMED, *_IGNORED, *_MIXTURES, "dataset_text_field", "reward_model_name_or_path", "use_peft"} - {"streaming"}
_LORA = {"lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05}  # TRL's defaults
_TRLS_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")


def translated(given: dict[str, Any], stated: Stated, origin: Callable[[str], str]) -> dict[str, Any]:
    """Returns a file's settings in truestep's names. One that has none of TRL's own keys stays as it is."""
    is_trls = given.keys() & _OWN or any(name in _TRLS_REWARDS for name in _listed(given.get("reward_funcs")))
    if not is_trls or "train_file" not in stated.homes:
        return given
    stated.is_trls = True
    stated.notices.append(
        "The file is read as one for TRL. What it leaves out has truestep's default, and of a conversation only the "
        "assistant's turns are learned. For TRL's meaning in full, use truestep.trl."
    )
    own = {name: value for name, value in given.items() if value is not None}
    ignored = {name: _IGNORED["use_vllm"] for name in own if name.startswith("vllm_") and name not in stated.homes}
    ignored |= _IGNORED | _IGNORED_THERE
    for name in [name for name in own if name in ignored]:
        (why, allowed), value = ignored[name], own.pop(name)
        if allowed and value not in allowed:
            stated.problems.append(f"{origin(name)} cannot be {value!r}: {why}. Drop it, or use truestep.trl.")
        else:
            warning = "Warning: " if name == "packing" and value else ""  # TRL's steps then have more rows
            stated.notices.append(f"{warning}{origin(name)} is ignored: {why}.")
    for name in own.keys() & _RENAMED.keys():
        if own.setdefault(_RENAMED[name], own[name]) != own.pop(name):
            stated.problems.append(f"{origin(name)} contradicts {_RENAMED[name]}. Drop one, or make them agree.")
    if (column := own.pop("dataset_text_field", "text")) != "text":
        own["text_columns"] = column
    try:
        _translate_mixture(own)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        name = origin(next(name for name in _MIXTURES if name in given))
        raise UsageError(f"{name} is not a mixture as TRL or the alignment handbook writes one: {error}.") from None
    if "use_peft" not in own and own.get("lora_r"):
        stated.problems.append(f"{origin('lora_r')} has no effect in TRL without use_peft. Set that to true or false.")
    _translate_lora(own)
    if given.get("disable_dropout"):
        own.pop("lora_dropout", None)
    if "reward_funcs" in own or "reward_model_name_or_path" in own:
        functions = [*_listed(own.pop("reward_model_name_or_path", None)), *_listed(own.get("reward_funcs"))]
        own["reward_funcs"] = [f"trl.rewards.{name}" if name in _TRLS_REWARDS else name for name in functions]
        stated.counts_completions = True
    return own


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _translate_lora(own: dict[str, Any]) -> None:
    if own.pop("lora_task_type", None) == "SEQ_CLS":
        own.setdefault("task", "reward")
    if (uses_peft := own.pop("use_peft", None)) is None:
        return
    if not is_off(uses_peft):
        own.update(_LORA | own)
        return
    for name in [name for name in own if name.startswith("lora_") or name in ("use_dora", "use_rslora")]:
        del own[name]


def _translate_mixture(own: dict[str, Any]) -> None:
    if mixer := own.pop("dataset_mixer", None):  # the handbook's first form
        splits = own.pop("dataset_splits", ["train", "test"])
        configs = own.pop("dataset_configs", [None] * len(mixer))
        own["datasets"] = [{"path": path, "name": name} for path, name in zip(mixer, configs, strict=True)]
        own["mix_weights"] = list(mixer.values())
        for use in ("train", "test"):
            if chosen := [split for split in splits if use in split]:
                (own[f"dataset_{use}_split"],) = chosen
    if mixture := own.pop("dataset_mixture", None):  # and its second
        parts, names = [dict(part) for part in mixture["datasets"]], {"id": "path", "config": "name"}
        own["mix_weights"] = [1 if (weight := part.pop("weight", None)) is None else weight for part in parts]
        own["datasets"] = [{names.get(key, key): value for key, value in part.items()} for part in parts]
        own["test_split_size"] = mixture.get("test_split_size")
    if size := own.pop("test_split_size", None):
        if not 0 < size < 1:
            raise ValueError("test_split_size must be a share of the rows, such as 0.05")
        own["validation_split_percentage"] = 100 * size
    if set(own.get("mix_weights", ())) == {1}:
        del own["mix_weights"]
