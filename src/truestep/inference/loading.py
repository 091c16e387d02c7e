"""A finished model from a Hub name, a model's or an adapter's folder, a run's folder or a checkpoint."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from truestep.checkpoint import format
from truestep.checkpoint.discovery import candidates, first_valid
from truestep.checkpoint.export import export_engine
from truestep.errors import UsageError
from truestep.models import loading, lora
from truestep.models.kinds import BY_PEFT_TYPE, LANGUAGE_MODEL, ModelKind


class ModelSource:
    """The config and the tokenizer come first, so that bad input is refused before the weights are read."""

    def __init__(self, name: str, folder: str, trust_remote_code: bool) -> None:
        self.name, self._folder, self._trust = name, folder, trust_remote_code
        self._adapter: Any = None
        self._base = described = folder
        if lora.is_adapter_folder(Path(folder)):
            import peft

            self._adapter = peft.PeftConfig.from_pretrained(folder)
            self._base, own = self._adapter.base_model_name_or_path, Path(folder, lora.BASE_CONFIG)
            described = str(own) if own.exists() else self._base
        self.config = loading.load_config(described, trust_remote_code)
        self._architecture = (self.config.architectures or [""])[0]

    @property
    def kind(self) -> ModelKind | None:
        if self._adapter is not None:
            return BY_PEFT_TYPE.get(self._adapter.task_type, LANGUAGE_MODEL)
        if self._architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
            return LANGUAGE_MODEL
        return next((kind for kind in BY_PEFT_TYPE.values() if kind.describes(self.config)), None)

    def require(self, kind: ModelKind) -> None:
        # A model for text and images holds a language model. Where the config is silent, the weights will tell.
        may_be = not self._architecture or (kind == LANGUAGE_MODEL and self.config.get_text_config() != self.config)
        if self.kind != kind and not kind.describes(self.config) and not (self.kind is None and may_be):
            found = self.kind.noun if self.kind else self._architecture
            raise UsageError(f"{self.name} is a {found}, and this command needs a {kind.noun}. {kind.remedy}")

    def tokenizer(self) -> Any:
        has_own = Path(self._folder, "tokenizer_config.json").exists()
        return loading.load_tokenizer(self._folder if has_own else self._base, self._trust)

    def model(self, dtype: torch.dtype | None, device: torch.device, kind: ModelKind | None = None) -> Any:
        """On the CPU. Without a `dtype` it is fp32 for a CPU, where 16 bits are slow, and as stored for a GPU."""
        dtype = dtype or (self.config.dtype if device.type == "cuda" else None) or torch.float32
        kind = kind or self.kind
        if self._adapter is not None:
            return lora.load_merged(Path(self._folder), dtype, self._trust, kind)
        if kind is None:
            own_class = getattr(transformers, self._architecture, transformers.AutoModel)
            with loading.explained("model", self.name):
                return own_class.from_pretrained(self._folder, dtype=dtype, trust_remote_code=self._trust)
        options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": self._trust}
        model, absent = loading.load_model(self._folder, self.config, kind, **options)
        if absent:
            raise UsageError(
                f"{self.name} lacks the weight {absent[0]}, so it is no trained {kind.noun}. {kind.remedy}"
            )
        return model


@contextlib.contextmanager
def open_model(name: str, trust_remote_code: bool, notify: Callable[[str], None]) -> Iterator[ModelSource]:
    path = Path(name).expanduser()
    has_checkpoint = path.is_dir() and ((path / format.ENGINES).exists() or format.list_checkpoints(path))
    if not has_checkpoint or (path / "config.json").exists() or lora.is_adapter_folder(path):
        yield ModelSource(name, str(path) if path.exists() else name, trust_remote_code)
        return
    checkpoint = first_valid(candidates(path), notify)
    if checkpoint.path != path:
        notify(f"{name} has no final model yet, so {checkpoint.path.name} is used.")
    with tempfile.TemporaryDirectory(prefix="truestep-") as aside:
        folder = Path(aside, "model")
        export_engine(checkpoint, next(iter(checkpoint.state["engines"])), folder)
        if not (folder / "config.json").exists() and not lora.is_adapter_folder(folder):
            raise UsageError(
                f"{name} holds the weights of a module that is not from transformers. Write them out with "
                "`truestep export`, load them into the module, and give that to `truestep.init_inference`."
            )
        yield ModelSource(name, str(folder), trust_remote_code)


def fingerprint(model: Any) -> str:
    """Tells one model from another, wherever it came from, by a sample of each weight."""
    digest = xxhash.xxh3_64(str(model.dtype).encode())
    for parameter in model.parameters():
        values = parameter.detach().flatten()
        digest.update(values[:: max(len(values) // 251, 1)].float().cpu().numpy().tobytes())
    return digest.hexdigest()
