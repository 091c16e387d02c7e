"""What `trainer.accelerator` is here: the ranks' facts and collectives, without the parts that wrap and step."""

import contextlib
from collections.abc import Iterator
from typing import Any

import accelerate
from torch.utils.data import DataLoader

from truestep.errors import UsageError


class RanksAsAccelerator:
    parallelism_config = None

    def __init__(self) -> None:
        self._is_alone = False

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Meanwhile a loss takes its micro-batch for the whole step. The loop then weighs it."""
        was_alone, self._is_alone = self._is_alone, True
        try:
            yield
        finally:
            self._is_alone = was_alone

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
