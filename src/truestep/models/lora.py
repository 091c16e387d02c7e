"""LoRA adapters, through peft."""

from pathlib import Path
from typing import Any

import torch

from truestep.config.job import ModelSettings
from truestep.data.batching.seeds import seed_generators
from truestep.errors import UsageError
from truestep.models.kinds import BY_PEFT_TYPE, LANGUAGE_MODEL, ModelKind
from truestep.models.loading import load_config, load_model, load_tokenizer

# Beside an adapter, this keeps the label names. As config.json, it would make the folder pass for a whole model.
BASE_CONFIG = "base_config.json"


def add_adapters(model: Any, settings: ModelSettings, new_weights: list[str], seed: int, kind: ModelKind) -> Any:
    import peft

    config = peft.LoraConfig(
        task_type=kind.peft_type,
        r=settings.lora_r,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_r,
        lora_dropout=settings.lora_dropout,
        target_modules=list(settings.lora_target_modules)
        if settings.lora_target_modules not in ((), ("all-linear",))
        else "all-linear",
        # Weights that the base model's files lack are trained whole, or the adapter would not load as it was trained.
        modules_to_save=sorted({name.rpartition(".")[0] for name in new_weights if not _in_head(name)}) or None,
    )
    if Path(model.name_or_path).is_dir():  # the adapter names its base model, and may be loaded from elsewhere
        model.name_or_path = str(Path(model.name_or_path).resolve())
    seed_generators(seed, "adapters")
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"Cannot add LoRA adapters: {cause} Check --lora_target_modules.") from error


def _in_head(name: str) -> bool:
    """peft saves these by itself."""
    return name.startswith(("classifier.", "score."))


def is_adapter_folder(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists()


def load_merged(
    folder: Path, dtype: torch.dtype = torch.float32, trust_remote_code: bool = False, kind: ModelKind | None = None
) -> Any:
    """The plain model that an adapter's folder and its base model make together."""
    import peft

    adapter = peft.PeftConfig.from_pretrained(str(folder))
    base = adapter.base_model_name_or_path
    config = load_config(str(folder / BASE_CONFIG) if (folder / BASE_CONFIG).exists() else base, trust_remote_code)
    kind = kind or BY_PEFT_TYPE.get(adapter.task_type, LANGUAGE_MODEL)
    model, _ = load_model(base, config, kind, trust_remote_code=trust_remote_code)
    return peft.PeftModel.from_pretrained(model, str(folder)).merge_and_unload().to(dtype)


def save_merged(adapter: Path, folder: Path, dtype: torch.dtype) -> None:
    load_merged(adapter, dtype).save_pretrained(folder)
    if (adapter / "tokenizer_config.json").exists():
        load_tokenizer(str(adapter)).save_pretrained(folder)
