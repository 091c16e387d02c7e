"""Runs one of the tools' functions on fresh ranks: python -m truestep.tools.worker FOLDER."""

import importlib
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from truestep.errors import TruestepError
from truestep.launch.capture_output import capturing_output
from truestep.launch.environment import read_placement
from truestep.launch.failures import report

# Given a number of ranks, "module:function" and its arguments, returns the chief's result.
Start = Callable[..., Any]


class WorkerFailed(TruestepError):
    """The launcher has already shown the cause."""

    def __init__(self, exit_code: int) -> None:
        super().__init__("A run failed, as shown above.")
        self.exit_code = exit_code


def start(ranks: int, function: str, *arguments: Any) -> Any:
    from truestep.launch.ranks import run_ranks

    with tempfile.TemporaryDirectory(prefix="truestep-") as folder:  # private to this user, so its pickles are ours
        Path(folder, "call").write_bytes(pickle.dumps((function, arguments)))
        if exit_code := run_ranks([sys.executable, "-m", __name__, folder], ranks):
            raise WorkerFailed(exit_code)
        return pickle.loads(Path(folder, "result").read_bytes())


def call(function: str, *arguments: Any) -> Any:
    module, name = function.split(":")
    return getattr(importlib.import_module(module), name)(*arguments)


def _serve(folder: Path) -> int:
    placement = read_placement()
    try:
        with capturing_output():
            function, arguments = pickle.loads((folder / "call").read_bytes())
            result = call(function, *arguments)
    except Exception as error:
        return report(error)
    if placement is None or placement.rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))
    return 0


if __name__ == "__main__":
    sys.exit(_serve(Path(sys.argv[1])))
