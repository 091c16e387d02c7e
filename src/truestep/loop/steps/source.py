"""Where the loop gets its steps from."""

import abc
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from truestep.checkpoint.engine_state import Saveable
from truestep.checkpoint.reader import Checkpoint
from truestep.loop.callbacks import Callback
from truestep.loop.options import FitOptions


class StepSource(abc.ABC):
    """Every method is called on every rank, and gives the same answer on each."""

    steps_per_epoch: int | None  # None for a stream
    epochs_done: int
    global_batch_size: int
    evaluates: bool
    callbacks: Sequence[Callback] = ()  # callbacks that the trial brings itself
    leaves_results = True  # the run ends by writing its final model and evaluation
    skips_by_design = False  # skipped steps are normal, as under DeepSpeed's own loss scaler

    @abc.abstractmethod
    def start(self, stored: Checkpoint | None) -> None:
        """Settles the batch size and the epoch's length. Loads nothing yet."""

    def complete(self, options: FitOptions) -> FitOptions:
        """Runs after `start`. Returns the options, completed by any that the trial states in its own way."""
        return options

    def before_weights_load(self, stored: Checkpoint | None) -> None:  # noqa: B027
        """Runs once the run's length is settled, and before any weight is loaded or trained."""

    @property
    @abc.abstractmethod
    def engines(self) -> Mapping[str, Saveable]:
        """The engines that checkpoints hold, by name."""

    @abc.abstractmethod
    def identity(self) -> dict[str, Any]:
        """JSON values that a resume must find unchanged."""

    def evaluation_identity(self) -> Any:
        """A JSON value that changes with the evaluation data, as far as that can be seen."""
        return None

    @abc.abstractmethod
    def train_step(self, step: int) -> dict[str, Any]:
        """Takes step `step`, counted from 1, and returns its metrics."""

    @abc.abstractmethod
    def evaluate(self, *, one_batch: bool) -> dict[str, Any] | None:
        """The `eval_*` metrics, or None if a signal cut the evaluation short."""

    @abc.abstractmethod
    def save(self, user_folder: Path) -> dict[str, Any]:
        """Writes any files of the trial's own, and returns the position in the data and other small state."""

    @abc.abstractmethod
    def load(self, stored: Checkpoint, state: dict[str, Any]) -> None:
        """Restores the engines, and what `save` wrote and returned."""

    def undo_step(self) -> bool:
        """After an error inside a step: goes back to the step's start, if that is possible."""
        return False

    def close(self) -> None:  # noqa: B027
        """Ends any loading in the background."""
