"""The errors that truestep raises on purpose. Each message names the cause and the remedy."""

import contextlib
import contextvars
import importlib.util
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from typing_extensions import override


class Wording(NamedTuple):
    """How messages, which are written for the command line, read for a caller in Python."""

    arguments: Mapping[str, bool]  # the flags that are arguments there, and whether each is a switch
    phrases: Mapping[str, str]  # other words of a message, and what replaces them


_WORDING: contextvars.ContextVar[Wording] = contextvars.ContextVar("wording")
_VALUES = r"true|false|\d+|auto|off|torch|fsdp|deepspeed|cpu|nvme|inductor|eager|bf16|fp16"
_COMMAND = r"`[^`]*`|(?<=: )truestep \w+ .*"  # a quoted command is never reworded
_FLAG = rf"(?<![^\s(])--(?P<name>\w+)(?: (?P<value>(?:{_VALUES})\b(?![.,/]\w)|'.'))?"


@contextlib.contextmanager
def in_wording(wording: Wording) -> Iterator[None]:
    token = _WORDING.set(wording)
    try:
        yield
    finally:
        _WORDING.reset(token)


def naming_arguments(arguments: Mapping[str, bool]) -> contextlib.AbstractContextManager[None]:
    """Meanwhile, messages name these flags as Python's arguments. A name's value says whether it is a switch."""
    return in_wording(Wording(arguments, {}))


def for_the_caller(message: str) -> str:
    arguments, phrases = _WORDING.get(Wording({}, {}))

    def reworded(match: re.Match[str]) -> str:
        if (name := match["name"]) not in arguments:
            return phrases.get(match[0], match[0])
        value = match["value"] or ("true" if arguments[name] else "")
        is_literal = value.isdecimal() or value.startswith("'")
        literal = value.capitalize() if value in ("true", "false") else value if is_literal else repr(value)
        return f"{name}={literal}" if value else name

    known = (rf"{re.escape(phrase)}(?![\w-])" for phrase in phrases if phrase in message)
    return re.sub("|".join([_COMMAND, *known, _FLAG]), reworded, message) if arguments else message


class TruestepError(Exception):
    """A failure that needs no traceback: the command line prints the message alone."""

    exit_code = 1
    on_all_ranks = False  # every rank is known to raise it at the same point, so none is gone

    def __init__(self, *args: object) -> None:
        super().__init__(*(for_the_caller(each) if isinstance(each, str) else each for each in args))


class UsageError(TruestepError, ValueError):
    """A mistake in the settings or the input."""

    exit_code = 2


class TrialError(UsageError):
    """A trial broke its contract with the loop."""


class CheckpointError(TruestepError):
    """A checkpoint could not be written or read."""


class RestartNeeded(TruestepError):
    """The ranks cannot go on, but will if started again: the remedy is already in the run's folder."""

    exit_code = 75  # EX_TEMPFAIL


class Interrupted(TruestepError):
    """A signal stopped the run, with its work saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number

    @override
    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), (str(self), self.exit_code - 128)


def first_line(error: object) -> str:
    """The start of another library's error, to quote inside a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def require_extra(extra: str, modules: list[str], subject: str) -> None:
    """Refuses a feature whose optional libraries are not installed."""
    if not all(map(importlib.util.find_spec, modules)):
        raise UsageError(f"{subject} needs an extra. In truestep's folder, run: pip install '.[{extra}]'")
