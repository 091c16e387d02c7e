"""What a job starts from: a model or an adapter, with the tokenizer and the chat template that its flags ask for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep.config.files import read_text
from truestep.config.job import TokenizerSettings
from truestep.errors import UsageError
from truestep.models import loading
from truestep.models.adapters import adapter_in
from truestep.models.lora import Adapter


@dataclass(frozen=True)
class StartingPoint:
    name: str  # of the model with the weights, which is an adapter's base
    revision: str | None
    config: Any
    tokenizer: Any
    adapter: Adapter | None
    own_tokens: int  # before any were added for a chat template


def starting_point(settings: TokenizerSettings) -> StartingPoint:
    name, trust, revision = settings.model_name_or_path, settings.trust_remote_code, settings.model_revision
    assert name is not None
    loading.check_revision(name, revision)
    adapter = Adapter(Path(name), trust) if adapter_in(Path(name)) else None
    config = adapter.config if adapter else loading.load_config(name, trust, revision)
    if settings.tokenizer_name:
        tokenizer = loading.load_tokenizer(settings.tokenizer_name, trust, flag="--tokenizer_name")
    else:
        tokenizer = adapter.tokenizer() if adapter else loading.load_tokenizer(name, trust, revision)
    own_tokens = len(tokenizer)
    if settings.chat_template:
        _take_template(tokenizer, settings.chat_template, trust)
    name, revision = (adapter.base, adapter.revision) if adapter else (name, revision)
    return StartingPoint(name, revision, config, tokenizer, adapter, own_tokens)


def _take_template(tokenizer: Any, source: str, trust_remote_code: bool) -> None:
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
