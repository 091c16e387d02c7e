"""Metrics that a trial collects itself, and that are reduced over all ranks."""

import abc
import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from typing_extensions import override

from truestep.engines.ranks import Ranks
from truestep.errors import TrialError


class MetricReducer(abc.ABC):
    """Collects values by a method of your own, and keeps them in its attributes."""

    @abc.abstractmethod
    def reset(self) -> None:
        """Forgets what was collected. Called after each report, and before each validation."""

    @abc.abstractmethod
    def per_slot_reduce(self) -> Any:
        """Returns this rank's part of the metric."""

    @abc.abstractmethod
    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        """Combines all ranks' parts into the metric, or into a dict of metrics if the reducer has no name."""


class FunctionReducer(MetricReducer):
    """Gives a function the list of all that was passed to `update`, on all ranks."""

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self._function = function
        self.reset()

    def update(self, value: Any) -> None:
        self._values.append(value.detach().cpu() if isinstance(value, torch.Tensor) else value)

    @override
    def reset(self) -> None:
        self._values: list[Any] = []

    @override
    def per_slot_reduce(self) -> list[Any]:
        return self._values

    @override
    def cross_slot_reduce(self, per_slot_metrics: list[list[Any]]) -> Any:
        gap = object()
        in_turn = itertools.chain.from_iterable(itertools.zip_longest(*per_slot_metrics, fillvalue=gap))
        values = [value for value in in_turn if value is not gap]
        return self._function(values) if values else None


@dataclass(frozen=True)
class _Wrapped:
    reducer: MetricReducer
    name: str | None
    for_training: bool
    for_validation: bool


class Reducers:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._wrapped: list[_Wrapped] = []
        self.last_report: dict[str, Any] = {}

    def add(self, reducer: Any, name: str | None, for_training: bool, for_validation: bool) -> Any:
        if not isinstance(reducer, MetricReducer):
            if not callable(reducer) or isinstance(reducer, type):
                raise TrialError(f"`wrap_reducer` got {reducer!r}. Give a function, or an instance of a MetricReducer.")
            reducer = FunctionReducer(reducer)
        if any(each.reducer is reducer for each in self._wrapped):
            raise TrialError("`wrap_reducer` got a reducer that is already wrapped. Wrap each once.")
        reducer.reset()
        self._wrapped.append(_Wrapped(reducer, name, for_training, for_validation))
        return reducer

    def report(self) -> dict[str, Any]:
        """Returns the training metrics since the last report, and resets the reducers."""
        self.last_report = self.reduce(training=True)
        self._reset()
        return self.last_report

    def reduce(self, *, training: bool) -> dict[str, Any]:
        chosen = [each for each in self._wrapped if (each.for_training if training else each.for_validation)]
        shares = self._ranks.mesh.data.allgather([each.reducer.per_slot_reduce() for each in chosen]) if chosen else []
        metrics: dict[str, Any] = {}
        for each, parts in zip(chosen, zip(*shares, strict=True), strict=True):
            if (result := each.reducer.cross_slot_reduce(list(parts))) is None:
                continue
            if isinstance(result, Mapping) == (each.name is not None):
                raise TrialError(
                    f"A reducer gave {type(result).__name__}, and `wrap_reducer` got name={each.name!r}. "
                    "Give a name for one value, and none for a dict of them."
                )
            for name, value in (result if each.name is None else {each.name: result}).items():
                if name in metrics:
                    raise TrialError(f"Two reducers from `wrap_reducer` give {name!r}. Rename one.")
                metrics[name] = value.tolist() if hasattr(value, "tolist") else value
        return metrics

    @contextlib.contextmanager
    def ignoring(self) -> Iterator[None]:
        """Whatever the reducers collect in here is forgotten, as for a filler batch."""
        kept = [(vars(each.reducer), vars(each.reducer).copy()) for each in self._wrapped]
        for live, state in kept:
            live.update(_scratch_copy(state))
        try:
            yield
        finally:
            for live, state in kept:
                live.clear()
                live.update(state)

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        """A validation starts afresh, and leaves what training has collected for the next report."""
        with self.ignoring():
            self._reset()
            yield

    def _reset(self) -> None:
        for each in self._wrapped:
            each.reducer.reset()


def _scratch_copy(value: Any) -> Any:
    """Copies containers and arrays, and not the other objects that a reducer refers to, such as its trial."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = _scratch_copy(item)
        return copied
    if isinstance(value, list):
        return [_scratch_copy(item) for item in value]
    # A torchmetrics Metric holds what was collected, too.
    is_state = isinstance(value, set | np.ndarray) or hasattr(value, "reset") or hasattr(value, "append")
    return copy.deepcopy(value) if is_state else value
