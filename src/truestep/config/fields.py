"""What every group of settings shares: help beside the field, and validation on construction."""

import dataclasses
import functools
import os
import typing
from pathlib import Path
from typing import Annotated, Any

import pydantic

from truestep.errors import UsageError

Count = Annotated[int, pydantic.Field(gt=0)]
Natural = Annotated[int, pydantic.Field(ge=0)]
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]


def setting(default: Any, description: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": description})


@functools.cache
def _adapters(group: type) -> dict[str, pydantic.TypeAdapter[Any]]:
    config = pydantic.ConfigDict(coerce_numbers_to_str=True)
    hints = typing.get_type_hints(group, include_extras=True)
    return {field.name: pydantic.TypeAdapter(hints[field.name], config=config) for field in dataclasses.fields(group)}


def coerce(group: type, name: str, value: Any) -> Any:
    """`value`, from Python, YAML or the command line, as the type of the setting `name`."""
    try:
        return _adapters(group)[name].validate_python(os.fspath(value) if isinstance(value, Path) else value)
    except pydantic.ValidationError as error:
        reason = error.errors()[0]["msg"].replace("Input should", "it should")
        raise UsageError(f"--{name} cannot be {value!r}: {reason}.") from None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, coerce(type(self), field.name, getattr(self, field.name)))
        self._check()

    def _check(self) -> None:
        """Refuses combinations that make no sense."""
