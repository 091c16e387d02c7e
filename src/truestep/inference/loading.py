"""A finished model from a Hub name, a model's or an adapter's folder, a run's folder or a checkpoint."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash

from truestep.checkpoint import format
from truestep.config.fields import local_path
from truestep.data.images.format import ImageFormat
from truestep.data.store import cache
from truestep.errors import UsageError
from truestep.inference.precision import cast, gpu_dtype, precision_at, precision_in
from truestep.loop.final_model import checkpoint_to_use
from truestep.loop.record.own_files import read_record
from truestep.models import loading, saving
from truestep.models.adapters import adapter_in
from truestep.models.kinds import LANGUAGE_MODEL, ModelKind, kind_of
from truestep.models.lora import Adapter
from truestep.models.origin import processor_files

REVISION = "truestep_revision"  # on a config, for those who read more of its model's files


@dataclasses.dataclass
class ModelSource:
    """A finished model. Its weights are read last, so that bad input is refused early."""

    name: str  # for messages
    folder: str  # or a name on the Hub
    trust_remote_code: bool
    notify: Callable[[str], None]
    revision: str | None = None
    precision: str | None = None  # that a checkpoint was trained in, which its exported `folder` does not tell

    def __post_init__(self) -> None:
        folder, trust = self.folder, self.trust_remote_code
        self._adapter = Adapter(Path(folder), trust) if adapter_in(Path(folder)) else None
        self.config = self._adapter.config if self._adapter else loading.load_config(folder, trust, self.revision)
        if self.revision:
            setattr(self.config, REVISION, self.revision)
        self._architecture = (self.config.architectures or [""])[0]

    @property
    def kind(self) -> ModelKind | None:
        return self._adapter.kind if self._adapter else kind_of(self.config)

    def require(self, kind: ModelKind) -> None:
        # A model for text and images holds a language model. Where the config is silent, the weights will tell.
        may_be = not self._architecture or (kind == LANGUAGE_MODEL and self.config.get_text_config() != self.config)
        if self.kind != kind and not kind.describes(self.config) and not (self.kind is None and may_be):
            found = self.kind.noun if self.kind else self._architecture
            raise UsageError(f"{self.name} is a {found}, and this command needs a {kind.noun}. {kind.remedy}")

    def tokenizer(self) -> Any:
        if self._adapter is not None:
            return self._adapter.tokenizer()
        return loading.load_tokenizer(self.folder, self.trust_remote_code, self.revision)

    def image_format(self, tokenizer: Any, max_pixels: int | None = None) -> ImageFormat:
        if not loading.sees_images(self.config):
            raise UsageError(f"{self.name} reads only text. For images, choose a vision-language model.")
        name, revision = self.folder, self.revision
        if self._adapter and not processor_files(name, None):
            name, revision = self._adapter.base, self._adapter.revision
        processor = loading.load_processor(name, self.config, self.trust_remote_code, revision)
        return loading.image_format(self.name, processor, tokenizer, self.config, max_pixels)

    def settings_digest(self, model: Any) -> str:
        """A digest of all that decides the loaded model's outputs besides its weights."""
        generation = getattr(model, "generation_config", None)
        own = [cache.tokenizer_digest(self.tokenizer()), cache.config_digest(self.config)]
        return cache.digest([*own, generation and cache.config_digest(generation)])

    def model(self, dtype: torch.dtype | None, device: torch.device, kind: ModelKind | None = None) -> Any:
        """Without a `dtype` the model is in fp32 for a CPU, where 16 bits are slow, and as trained for a GPU."""
        if dtype is None and device.type == "cuda":
            precision = self.precision or precision_at(self.folder, self.revision)
            dtype = gpu_dtype(precision, self.config.dtype, self.notify)
        dtype = dtype or torch.float32
        kind = kind or self.kind
        if self._adapter is not None and self._adapter.is_over_quantized:
            return self._adapter.unmerged(kind, dtype=dtype, device=device)
        if self._adapter is not None:
            return cast(self._adapter.merged(self.notify, kind), dtype)
        options: dict[str, Any] = {
            "dtype": dtype,
            "trust_remote_code": self.trust_remote_code,
            "revision": self.revision,
        }
        if kind is None:
            own_class = getattr(transformers, self._architecture, transformers.AutoModel)
            with loading.explained("model", self.name):
                return own_class.from_pretrained(self.folder, **options)
        model, absent = loading.load_model(self.folder, self.config, kind, device=device, **options)
        if absent:
            raise UsageError(
                f"{self.name} lacks the weight {absent[0]}, so it is no trained {kind.noun}. {kind.remedy}"
            )
        return model


@contextlib.contextmanager
def open_model(
    name: str, trust_remote_code: bool, notify: Callable[[str], None], revision: str | None = None
) -> Iterator[ModelSource]:
    path = Path(name := local_path(name))
    loading.check_revision(name, revision)
    has_checkpoint = path.is_dir() and ((path / format.ENGINES).exists() or format.list_checkpoints(path))
    # A finished run that was then lengthened still holds its earlier model.
    is_current = read_record(path).get("status") in (None, "finished", "evaluated")
    has_weights = (
        any(path.glob("*model*.safetensors")) or any(path.glob("*model*.bin")) or adapter_in(path) not in (None, path)
    )
    if not has_checkpoint or (is_current and has_weights and ((path / "config.json").exists() or adapter_in(path))):
        yield ModelSource(name, name, trust_remote_code, notify, revision)
        return
    checkpoint = checkpoint_to_use(path, notify)
    with tempfile.TemporaryDirectory(prefix="truestep-") as aside:
        folder = Path(aside, "model")
        saving.export(checkpoint, next(iter(checkpoint.state["engines"])), folder)
        if not (folder / "config.json").exists() and not adapter_in(folder):
            raise UsageError(
                f"{name} holds the weights of a module that is not from transformers. Write them out with "
                "`truestep export`, load them into the module, and give that to `truestep.init_inference`."
            )
        yield ModelSource(name, str(folder), trust_remote_code, notify, precision=precision_in(checkpoint.state))


def fingerprint(model: Any) -> str:
    """Tells one model from another, wherever it came from, by all of its weights."""
    digest = xxhash.xxh3_64(str(model.dtype).encode())
    for parameter in model.parameters():
        digest.update(parameter.data.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
