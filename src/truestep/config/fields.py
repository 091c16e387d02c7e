"""What every group of settings shares: help beside the field, and validation on construction."""

import contextlib
import contextvars
import dataclasses
import difflib
import functools
import os
import re
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
import yaml

from truestep.config.files import load_yaml
from truestep.config.urls import shown
from truestep.errors import UsageError, naming_arguments

Count = Annotated[int, pydantic.Field(gt=0)]
Natural = Annotated[int, pydantic.Field(ge=0)]
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
Percentage = Annotated[float, pydantic.Field(gt=0, lt=100)]
Steps = Count | Annotated[float, pydantic.Field(gt=0, lt=1)]  # or a share of them all


def local_path(path: str | os.PathLike[str]) -> str:
    """Every path that a user gives passes through here, so that guards and writers mean the same place."""
    text = os.fspath(path)
    if re.match(r"[a-z][a-z0-9+.-]+://", text, re.IGNORECASE):
        raise UsageError(
            f"{shown(text)} is a URL, and truestep needs a path here. Use a local or mounted one. "
            "Checkpoints can go to a URL with --checkpoint_url."
        )
    return os.path.expanduser(text)  # noqa: PTH111 (which leaves the rest as it was typed, and a Hub name too)


LocalPath = Annotated[str, pydantic.AfterValidator(local_path)]


def setting(default: Any, description: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": description})


@functools.cache
def _adapters(group: type) -> dict[str, pydantic.TypeAdapter[Any]]:
    config = pydantic.ConfigDict(coerce_numbers_to_str=True)
    hints = typing.get_type_hints(group, include_extras=True)
    return {field.name: pydantic.TypeAdapter(hints[field.name], config=config) for field in dataclasses.fields(group)}


@functools.cache
def hints_of(group: type) -> dict[str, Any]:
    return typing.get_type_hints(group)


def kinds(group: type, name: str) -> set[Any]:
    """What the setting can be, without parameters: `tuple[str, ...] | None` gives {tuple, NoneType}."""
    hint = hints_of(group)[name]
    members = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    return {typing.get_origin(member) or member for member in members}


def choices(hint: Any) -> list[str]:
    if typing.get_origin(hint) is typing.Literal:
        return [str(choice) for choice in typing.get_args(hint)]
    return [choice for member in typing.get_args(hint) for choice in choices(member)]


def coerce(group: type, name: str, value: Any, origin: str | None = None) -> Any:
    """`value`, from Python, YAML or the command line, as the type of the setting `name`."""
    refusal = f"{origin or '--' + name} cannot be {value!r}"
    allowed = kinds(group, name)
    if isinstance(value, Path):
        value = os.fspath(value)
    elif isinstance(value, bool) and allowed & {int, float}:
        raise UsageError(f"{refusal}: it should be a number.")
    if tuple in allowed and (isinstance(value, str | int | float) or callable(value)):
        value = (value,)
    elif dict in allowed and isinstance(value, str) and (str not in allowed or value.lstrip().startswith("{")):
        value = _parse_mapping(value, refusal)
    if spellings := {choice.lower(): choice for choice in choices(hints_of(group)[name])}:
        value = _respelt(value, spellings)
        value = value[0] if tuple not in allowed and isinstance(value, list) and len(value) == 1 else value
    try:
        return _adapters(group)[name].validate_python(value)
    except pydantic.ValidationError as error:
        if isinstance(own := error.errors()[0].get("ctx", {}).get("error"), UsageError):
            raise UsageError(f"{origin or '--' + name}: {own}") from None
        raise UsageError(f"{refusal}: {reason(error)}.") from None


def _respelt(value: Any, spellings: Mapping[str, str]) -> Any:
    """A choice may be written in any letter case."""
    if isinstance(value, list | tuple):
        return [_respelt(word, spellings) for word in value]
    return spellings.get(value.lower(), value) if isinstance(value, str) else value


def reason(error: pydantic.ValidationError) -> str:
    return error.errors()[0]["msg"].replace("Input should", "it should")


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the known word nearest to `word`, or nothing."""
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.7)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


def is_off(value: Any) -> bool:
    """Whether another tool's setting is switched off, in any of its spellings."""
    if isinstance(value, Mapping) and "enabled" in value:
        return is_off(value["enabled"])
    return not value or str(value).lower() in ("false", "no", "none", "off", "0", "0.0")


def _parse_mapping(text: str, refusal: str) -> Any:
    """JSON, or Hugging Face's `key=value,key=value`."""
    if not text.lstrip().startswith("{"):
        text = "{" + text.replace("=", ": ") + "}"
    try:
        mapping = load_yaml(text)
    except yaml.YAMLError:
        mapping = None
    if not isinstance(mapping, dict) or (mapping and ":" not in text):
        raise UsageError(f"{refusal}: it should be a JSON object, or key=value pairs with commas between them.")
    return mapping


_from_flags = contextvars.ContextVar("from_flags", default=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    @classmethod
    def from_flags(cls, values: Mapping[str, Any]) -> Self:
        """Its errors then name flags, where the constructor's name arguments."""
        context = contextvars.copy_context()
        context.run(_from_flags.set, True)
        return context.run(cls, **values)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, coerce(type(self), field.name, getattr(self, field.name), field.name))
        with contextlib.nullcontext() if _from_flags.get() else naming_arguments(dict.fromkeys(vars(self), False)):
            self._check()

    def _check(self) -> None:
        """Refuses combinations that make no sense."""
