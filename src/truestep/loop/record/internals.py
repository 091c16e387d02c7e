"""The settings of the whole process that a tracker needs."""

import contextlib
import sys
from collections.abc import Iterator

from truestep.config.urls import without_secrets


@contextlib.contextmanager
def hiding_secret_arguments() -> Iterator[None]:
    """wandb copies the command line into a run as it starts one, and has no setting for that."""
    typed, sys.argv = sys.argv, without_secrets(sys.argv)
    try:
        yield
    finally:
        sys.argv = typed
