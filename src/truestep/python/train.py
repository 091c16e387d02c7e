"""`truestep.train`: `truestep train` as a function."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from truestep.errors import Interrupted, UsageError
from truestep.launch.environment import read_placement
from truestep.launch.failures import reporting_failures
from truestep.loop.callbacks import Callback

if TYPE_CHECKING:
    from truestep.python.result import TrainResult


def train(
    *,
    model: Any = None,
    tokenizer: Any = None,
    train_data: Any = None,
    eval_data: Any = None,
    test_data: Any = None,
    callbacks: Sequence[Callback] = (),
    config: str | os.PathLike[str] | None = None,
    **flags: Any,
) -> "TrainResult":
    """Fine-tunes a Hugging Face model. The same call again resumes, and an interrupt saves.

    `model` is a name, a folder, or a loaded transformers or PEFT model, which is left as it is.
    Data is a list of dicts, a DataFrame, a `datasets.Dataset` or a file's path. `eval_data` may be a dict of those.
    Every flag of `truestep train` is an argument, such as `output_dir`, `learning_rate` and `num_processes`.
    """
    from truestep.python.running import run_call  # which imports transformers

    named = {"model": model, "tokenizer": tokenizer, "config": config}
    named |= {"train_data": train_data, "eval_data": eval_data, "test_data": test_data}
    arguments = {name: value for name, value in (named | flags).items() if value is not None}
    if placement := read_placement():
        with reporting_failures():
            return run_call(arguments, callbacks, placement)
    try:
        return run_call(arguments, callbacks, None)
    except Interrupted as stop:  # as Python stops, so that a loop of calls which catches Exception ends too
        if stop.exit_code == 128 + signal.SIGINT:
            raise KeyboardInterrupt(str(stop)) from None
        print(stop, file=sys.stderr)
        raise SystemExit(stop.exit_code) from None
    except UsageError as error:  # whose message says it all, where a notebook would show pages of frames
        raise error.with_traceback(None) from None
