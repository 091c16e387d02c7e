"""Temporary changes to another library or to the environment. Each is undone when its `with` block ends."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from truestep.errors import TruestepError


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replaces an attribute of a module, a class or an object. It must exist, or the patch would do nothing."""
    if not hasattr(owner, name):
        raise TruestepError(
            f"truestep replaces {getattr(owner, '__name__', type(owner).__name__)}.{name}, which the installed "
            "version of that library does not have. Install the versions in truestep's constraints.txt."
        )
    is_inherited, before = name not in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextlib.contextmanager
def exported(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)
