"""The errors that truestep raises on purpose. Each message names the cause and the remedy."""

import contextlib
import contextvars
import re
from collections.abc import Iterator, Mapping

_ARGUMENTS: contextvars.ContextVar[Mapping[str, bool]] = contextvars.ContextVar("arguments")
_VALUES = r"true|false|\d+|auto|off|torch|fsdp|deepspeed|cpu|nvme|inductor|eager|bf16|fp16"
# A command in backticks stays as it is.
_FLAG = re.compile(rf"`[^`]*`|(?<!\S)--(\w+)(?: ({_VALUES})\b)?")


@contextlib.contextmanager
def naming_arguments(arguments: Mapping[str, bool]) -> Iterator[None]:
    """Meanwhile, messages name these flags as Python's arguments. A name's value says whether it is a switch."""
    token = _ARGUMENTS.set(arguments)
    try:
        yield
    finally:
        _ARGUMENTS.reset(token)


def for_the_caller(message: str) -> str:
    arguments = _ARGUMENTS.get({})

    def as_argument(match: re.Match[str]) -> str:
        if (name := match[1]) not in arguments:
            return match[0]
        value = match[2] or ("true" if arguments[name] else "")
        literal = value.capitalize() if value in ("true", "false") else value if value.isdecimal() else repr(value)
        return f"{name}={literal}" if value else name

    return _FLAG.sub(as_argument, message) if arguments else message


class TruestepError(Exception):
    """A failure that needs no traceback: the command line prints the message alone."""

    exit_code = 1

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

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), (str(self), self.exit_code - 128)
