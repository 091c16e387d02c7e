"""`PyTorchCallback`, and the loop's callback that drives it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from typing_extensions import override

from truestep.errors import TrialError
from truestep.loop.callbacks import Callback
from truestep.loop.context import Context, state_of
from truestep.loop.means import means_by_name


class PyTorchCallback:
    """Every hook runs on every rank, and each rank's state is its own."""

    def on_trial_startup(self, first_batch_idx: int, checkpoint_uuid: str | None) -> None:
        """Runs before the loaders are built. `checkpoint_uuid` is the path of the checkpoint to be loaded."""

    def on_training_start(self) -> None:
        """Runs after any checkpoint is loaded."""

    def on_trial_shutdown(self) -> None:
        """Runs at the end, also after an error."""

    def on_training_epoch_start(self, epoch_idx: int) -> None:
        """Runs before an epoch's first batch."""

    def on_training_epoch_end(self, epoch_idx: int) -> None:
        """Runs after an epoch's last batch."""

    def on_training_workload_end(self, avg_metrics: dict[str, Any], batch_metrics: list[dict[str, Any]]) -> None:
        """Runs at each report, with the metrics of the batches since the last one."""

    def on_validation_start(self) -> None:
        """Runs before a validation."""

    def on_validation_epoch_start(self) -> None:
        """Runs after `on_validation_start`."""

    def on_validation_epoch_end(self, outputs: list[Any]) -> None:
        """Runs after a validation, with what this rank's calls of `evaluate_batch` returned."""

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        """Runs after a validation, with the metrics reduced over all ranks."""

    def on_checkpoint_save_start(self, checkpoint: dict[str, Any]) -> None:
        """Runs before a save. Whatever it adds to `checkpoint` is saved too."""

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None:
        """Gets the dict that `on_checkpoint_save_start` filled, before anything is restored."""

    def on_checkpoint_write_end(self, checkpoint_dir: str) -> None:
        """Runs once the checkpoint is complete on the disk, which can be some batches after it was taken."""

    def state_dict(self) -> dict[str, Any]:
        """Returns the state to save: numbers, strings, tensors, and lists or dicts of them."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the state that `state_dict` returned."""


class Hooks(Callback):
    """A trial's callbacks. The loop fires the hooks that it has too, and the step source fires the others."""

    def __init__(self, named: Any) -> None:
        if not isinstance(named, Mapping) or not all(isinstance(each, PyTorchCallback) for each in named.values()):
            raise TrialError(f"`build_callbacks` returned {named!r}. Return a dict of names to PyTorchCallbacks.")
        self.named: dict[str, PyTorchCallback] = dict(named)
        self.unreported: list[dict[str, float]] = []

    def fire(self, hook: str, *args: Any) -> None:
        for callback in self.named.values():
            getattr(callback, hook)(*args)

    @override
    def on_start(self, context: Context) -> None:
        self.fire("on_training_start")

    @override
    def on_report(self, context: Context, metrics: Mapping[str, Any]) -> None:
        batches, self.unreported = self.unreported, []
        self.fire("on_training_workload_end", means_by_name(batches) | state_of(context).reducers.last_report, batches)

    @override
    def on_checkpoint(self, context: Context, path: Path) -> None:
        self.fire("on_checkpoint_write_end", str(path))
