"""What a job starts from: a model or an adapter, with the tokenizer and the chat template that its flags ask for."""

import copy
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truestep.config.files import read_text
from truestep.config.job import TokenizerSettings
from truestep.data.images.format import ImageFormat, writes_images
from truestep.data.store.cache import digest
from truestep.errors import UsageError
from truestep.models import loading
from truestep.models.adapters import find_adapter
from truestep.models.lora import Adapter
from truestep.models.origin import commit_of, file_at, processor_files


@dataclass(frozen=True)
class LoadedModel:
    """A model that was given as an object: where its weights can be read, and what those files do not tell."""

    name: str  # the origin, or a copy
    origin: str  # what a card and an adapter name as their base
    commit: str | None  # the origin's commit on the Hub
    config: Any
    generation_config: Any
    adapter: Path | None
    frozen: frozenset[str] | None  # the frozen parameters' names, unless the flags decide what is trained
    fingerprint: str
    notices: list[str]

    def restore(self, model: Any, identity: dict[str, Any]) -> dict[str, Any]:
        """Makes the model that was read from the files like the object. Returns its part of the run's identity."""
        adapters = getattr(model, "peft_config", {})
        base = model.get_base_model() if adapters else model
        base.name_or_path, base.truestep_commit = self.origin if adapters else self.name, self.commit
        for config in adapters.values():
            config.base_model_name_or_path = self.origin
        if self.generation_config is not None and base.can_generate():
            base.generation_config = copy.deepcopy(self.generation_config)
        own = {name: value for name, value in identity.items() if not name.endswith("content")}
        own["the given model's content"] = self.fingerprint
        if self.frozen is not None:
            for name, parameter in base.named_parameters():  # the object may have been the body alone
                is_frozen = not self.frozen.isdisjoint((name, name.removeprefix(f"{base.base_model_prefix}.")))
                parameter.requires_grad_(not is_frozen and (parameter.requires_grad or bool(adapters)))
            own["the frozen weights' content"] = digest(sorted(self.frozen))
        return own


@dataclass(frozen=True)
class StartingPoint:
    name: str  # names the model that has the weights, which for an adapter is its base
    revision: str | None
    config: Any
    tokenizer: Any
    adapter: Adapter | None
    own_tokens: int  # the tokenizer's size before any tokens were added for a chat template
    settings: TokenizerSettings = field(default_factory=TokenizerSettings)
    loaded: LoadedModel | None = None
    processor: Any = None  # if one was given in place of a tokenizer
    states_tokenizer: bool = False  # it is not the model's own, or its processor's

    def image_format(self, max_pixels: int | None) -> ImageFormat:
        """From the first processor that lies beside the tokenizer, the adapter or the model."""
        folders = filter(None, [self.settings.tokenizer_name, self.adapter and self.adapter.folder])
        places = [*((str(folder), None) for folder in folders), (self.name, self.revision), self.origin]
        name, revision = next((own for own in places if processor_files(*own)), self.origin)
        processor = self.processor or loading.load_processor(
            name, self.config, self.settings.trust_remote_code, revision
        )
        has_own = self.states_tokenizer and writes_images(self.tokenizer, str(getattr(processor, "image_token", None)))
        stated = bool(self.settings.chat_template or has_own)
        return loading.image_format(name, processor, self.tokenizer, self.config, max_pixels, keeps_template=stated)

    @property
    def origin(self) -> tuple[str, str | None]:
        """The base model's name and commit, for the run's record."""
        if self.loaded:
            return self.loaded.origin, self.loaded.commit
        return self.name, commit_of(self.name, self.revision)

    @property
    def end_tokens(self) -> set[int]:
        """The tokens at which the model's own configs say that it stops."""
        places = [(self.name, self.revision), *([(str(self.adapter.folder), None)] if self.adapter else [])]
        files = filter(None, (file_at(name, "generation_config.json", revision) for name, revision in places))
        stated = [json.loads(file.read_bytes()).get("eos_token_id") for file in files]
        stated.append(getattr(self.config.get_text_config(), "eos_token_id", None))
        return {token for each in stated if each is not None for token in (each if isinstance(each, list) else [each])}


def starting_point(
    settings: TokenizerSettings, loaded: LoadedModel | None = None, tokenizer: Any = None
) -> StartingPoint:
    """`loaded` and `tokenizer` take the place of what the settings name."""
    name, trust, revision = settings.model_name_or_path, settings.trust_remote_code, settings.model_revision
    assert name is not None
    if loaded:
        adapter, revision = Adapter(loaded.adapter, trust) if loaded.adapter else None, loaded.commit
        config = adapter.config if adapter else copy.deepcopy(loaded.config)
    else:
        loading.check_revision(name, revision)
        adapter = Adapter(folder, trust) if (folder := find_adapter(name, revision)) else None
        config = adapter.config if adapter else loading.load_config(name, trust, revision)
    processor = tokenizer if hasattr(tokenizer, "image_processor") else None
    is_stated = processor is None and bool(tokenizer is not None or settings.tokenizer_name or adapter)
    if tokenizer is not None:
        tokenizer = copy.deepcopy(
            processor.tokenizer if processor else tokenizer
        )  # a task may give it a padding token or a template
    elif settings.tokenizer_name:
        tokenizer = loading.load_tokenizer(settings.tokenizer_name, trust, flag="--tokenizer_name")
    else:
        tokenizer = adapter.tokenizer() if adapter and not loaded else loading.load_tokenizer(name, trust, revision)
    own_tokens = len(tokenizer)
    if settings.chat_template:
        _take_template(tokenizer, settings.chat_template, trust)
    if loaded:
        name, revision = loaded.name, loaded.commit if loaded.name == loaded.origin else None
    name, revision = (adapter.base, adapter.revision) if adapter else (name, revision)
    return StartingPoint(name, revision, config, tokenizer, adapter, own_tokens, settings, loaded, processor, is_stated)


def is_template_text(source: str) -> bool:
    return "{%" in source or "{{" in source


def _take_template(tokenizer: Any, source: str, trust_remote_code: bool) -> None:
    if is_template_text(source):
        tokenizer.chat_template = source
        return
    if Path(source).is_file():
        tokenizer.chat_template = read_text(source)
        if "{" not in tokenizer.chat_template:
            raise UsageError(f"--chat_template {source} holds no Jinja template. Give a .jinja file, or a model.")
        return
    if source.lower().endswith((".jinja", ".jinja2", ".j2", ".txt")):
        raise UsageError(f"--chat_template: {source} does not exist. Check the path.")
    other = loading.load_tokenizer(source, trust_remote_code, flag="--chat_template")
    if not other.chat_template:
        raise UsageError(f"--chat_template: {source} has no chat template. Name a model that has, or a .jinja file.")
    tokenizer.chat_template = other.chat_template
    # Its markers have to be single tokens here too, or no token would end a turn.
    tokenizer.add_tokens(
        [each for each in other.added_tokens_decoder.values() if each.content in str(other.chat_template)]
    )
