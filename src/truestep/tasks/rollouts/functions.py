"""The user's own functions: how a setting names one, and calls that cannot hang the run."""

import asyncio
import concurrent.futures
import contextlib
import functools
import importlib.util
import inspect
import os
import pkgutil
import signal
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import pydantic

from truestep.config.fields import local_path
from truestep.errors import UsageError


class GivenFunction(str):
    """A function that a caller in Python gave. As a text it is its name, which is what a run records."""

    function: Callable[..., Any]


def _as_name(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return value if isinstance(value, GivenFunction) else local_path(value)
    if hasattr(value, "save_pretrained") or not callable(value):
        raise ValueError("it should be a function, or a name or folder")
    inner = value.func if isinstance(value, functools.partial) else value
    given = GivenFunction(getattr(inner, "__name__", type(inner).__name__))
    given.function = value
    return given


Function = Annotated[str, pydantic.PlainValidator(_as_name)]


def name_of(name: str) -> str:
    """A function's or a folder's own name, without where it is."""
    return Path(name).name if "/" in name and ":" not in name else name.replace(":", ".").rpartition(".")[2]


def load_function(name: str, flag: str) -> Callable[..., Any]:
    if isinstance(name, GivenFunction):
        return name.function
    file, _, attribute = name.rpartition(":")
    try:
        path = Path(file).resolve()
        found = getattr(_module_in(path, path.read_bytes()), attribute) if file.endswith(".py") else _imported(name)
    except Exception as error:  # the user's module may raise anything
        cause = described(error)
    else:
        if callable(found):
            return found
        cause = f"it is a {type(found).__name__}"
    raise UsageError(f"Cannot load {flag} {name}: {cause}. Give a function as FILE.py:NAME or MODULE.NAME.")


def _imported(name: str) -> Any:
    if name.endswith(".py"):
        raise ValueError("it names no function in the file")
    return pkgutil.resolve_name(name)


@functools.cache
def _module_in(file: Path, source: bytes) -> Any:
    """The file runs again only once it is edited. It may import its neighbours, and replaces no other module."""
    name = file.stem if file.stem not in {*sys.modules, *sys.stdlib_module_names} else f"{file.stem}_{len(sys.modules)}"
    spec: Any = importlib.util.spec_from_file_location(name, file)
    sys.path.append(str(file.parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(source, file, "exec"), vars(module))  # cached bytecode would miss an edit within the same second
    return module


def described(error: BaseException) -> str:
    """An error in the user's code, with the line that raised it."""
    frames = [each for each in traceback.extract_tb(error.__traceback__)[1:] if Path(each.filename).is_file()]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames and frames[-1].filename != __file__ else ""
    return f"{type(error).__name__}: {str(error).strip().rstrip('.')[:500]}{place}"


class CallFailed(Exception):
    def __init__(self, index: int, cause: str) -> None:
        self.index, self.cause = index, cause


class _Overdue(BaseException):
    """Passes through the function's own `except Exception`."""


def results_of(
    calls: Sequence[Callable[[], Any]], seconds: float, on_error: Callable[[BaseException], Any] | None = None
) -> list[Any]:
    """Makes the calls in turn, and awaits the asynchronous ones together. `on_error` turns an error into a result."""
    overdue = f"did not return within {seconds:g} s (--function_timeout)"
    results: list[Any] = [None] * len(calls)
    pending: dict[concurrent.futures.Future[Any], int] = {}

    def settle(index: int, call: Callable[[], Any]) -> None:
        try:
            results[index] = call()
        except _Overdue:
            raise CallFailed(index, overdue) from None
        except (Exception, SystemExit) as error:
            if on_error is None:
                raise CallFailed(index, f"raised {described(error)}") from error
            results[index] = on_error(error)

    try:
        for index, call in enumerate(calls):
            settle(index, functools.partial(_within, seconds, call))
            if inspect.isawaitable(results[index]):
                pending[asyncio.run_coroutine_threadsafe(_awaited(results[index]), _event_loop())] = index
        while pending:  # the calls may queue for a server, so the limit is on the wait for the next one
            done, _ = concurrent.futures.wait(pending, seconds, concurrent.futures.FIRST_COMPLETED)
            if not done:
                raise CallFailed(min(pending.values()), overdue)
            for future in done:
                settle(pending.pop(future), future.result)
    finally:
        for future in pending:
            future.cancel()
    return results


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the process, as a client's connections belong to a loop. A notebook's own is already running."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async functions", daemon=True).start()
    return loop


def _within(seconds: float, call: Callable[[], Any]) -> Any:
    is_main = threading.current_thread() is threading.main_thread()
    with _interrupted_after(seconds) if is_main else contextlib.nullcontext():
        return call()


@contextlib.contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    """Reward functions often set an alarm of their own, so they keep the main thread, and this takes another signal."""

    def interrupt(*_: Any) -> None:
        raise _Overdue

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGVTALRM, previous)
