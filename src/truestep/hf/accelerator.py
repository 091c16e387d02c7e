"""What `trainer.accelerator` is here: the ranks' facts and collectives, without the parts that wrap and step."""

import contextlib
from typing import Any

import accelerate
from torch.utils.data import DataLoader

from truestep.errors import UsageError
from truestep.patching import patched


class RanksAsAccelerator:
    parallelism_config = None
    _is_alone = False

    def alone(self) -> contextlib.AbstractContextManager[None]:
        """Inside this block a loss takes its micro-batch for the whole step. The loop weighs the loss afterwards."""
        return patched(self, "_is_alone", True)

    @property
    def num_processes(self) -> int:
        return 1 if self._is_alone else accelerate.PartialState().num_processes

    def gather(self, tensor: Any, **_: Any) -> Any:
        return tensor if self._is_alone else accelerate.utils.gather(tensor)

    gather_for_metrics = gather

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return tensor if self._is_alone else accelerate.utils.reduce(tensor, reduction, scale)

    def unwrap_model(self, model: Any, **_: Any) -> Any:
        return model

    def prepare(self, loader: Any) -> Any:
        if not isinstance(loader, DataLoader):
            raise UsageError("`accelerator.prepare` is not supported: truestep wraps the model and the optimizer.")
        return loader

    def end_training(self) -> None:
        """The ranks' group lasts as long as the process."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(state := accelerate.PartialState(), name):
            raise AttributeError(f"`accelerator.{name}` is not supported by truestep.hf.Trainer.")
        return getattr(state, name)
