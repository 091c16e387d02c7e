"""What a user ported from Determined writes."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from typing_extensions import override

from truestep.determined.callbacks import PyTorchCallback
from truestep.determined.context import DeepSpeedTrialContext
from truestep.determined.metrics import Reducer
from truestep.errors import TrialError


class DeepSpeedTrial:
    """Subclass this, pass what `deepspeed.initialize` returns to `context.wrap_model_engine`, and run the engines."""

    def __init__(self, context: DeepSpeedTrialContext | None = None) -> None:
        """A subclass need not call this."""

    @override
    def __init_subclass__(cls, **kwargs: Any) -> None:
        # Here, because a script may import and start DeepSpeed at any time after it has defined its trial.
        from truestep.engines.zero.startup import prepare_deepspeed

        super().__init_subclass__(**kwargs)
        prepare_deepspeed()

    def train_batch(
        self, dataloader_iter: Iterator[Any] | None, epoch_idx: int, batch_idx: int
    ) -> torch.Tensor | Mapping[str, Any]:
        """Forward, `backward` and `step` for one micro-batch, or for a whole batch if pipelined or manual."""
        raise TrialError(f"{type(self).__name__} has no `train_batch`. Write it, and return the loss.")

    def build_training_data_loader(self) -> Iterable[Any] | None:
        """A `truestep.DataLoader` of micro-batches over the whole dataset."""
        raise TrialError(f"{type(self).__name__} has no `build_training_data_loader`. Write it.")

    def build_validation_data_loader(self) -> Iterable[Any] | None:
        """A `truestep.DataLoader` over the validation data, or None for no validation."""
        return None

    def evaluate_batch(self, dataloader_iter: Iterator[Any] | None, batch_idx: int) -> Mapping[str, Any]:
        """The metrics of one micro-batch, or of a whole batch if pipelined. The same keys each time."""
        raise TrialError(f"{type(self).__name__} has validation data, and no `evaluate_batch`. Write it.")

    def evaluate_full_dataset(self, data_loader: Iterable[Any] | None) -> Mapping[str, Any]:
        """Write this instead of `evaluate_batch` to go through the whole, unsharded loader yourself."""
        raise NotImplementedError

    def evaluation_reducer(self) -> Reducer | Mapping[str, Reducer]:
        """How the results of `evaluate_batch` are combined: one way for all metrics, or one for each."""
        return Reducer.AVG

    def build_callbacks(self) -> Mapping[str, PyTorchCallback]:
        """Callbacks, under the names that their state is saved by."""
        return {}

    def save(self, context: DeepSpeedTrialContext, path: Path) -> None:
        """Writes files of the trial's own, on every rank. The engines are saved in any case."""

    def load(self, context: DeepSpeedTrialContext, load_path: Path) -> None:
        """Reads what `save` wrote, on every rank, after the engines are restored."""
