"""What `train_batch` and `evaluate_batch` return, as numbers that can be reduced."""

import enum
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from truestep.errors import TrialError


class Reducer(enum.Enum):
    """How a metric's values from all batches and ranks become one. AVG weighs each batch by its examples."""

    AVG = 1
    SUM = 2
    MAX = 3
    MIN = 4


def reduce(reducer: Reducer, values: Sequence[float], weights: Sequence[int]) -> float:
    if reducer is Reducer.AVG:
        return float(np.average(values, weights=weights))
    return float({Reducer.SUM: np.sum, Reducer.MAX: np.max, Reducer.MIN: np.min}[reducer](values))  # type: ignore[operator]


def detached(returned: Any, device: str | None = None) -> Any:
    """Frees the graph of what a trial returned. `scalars` checks the values later, outside any collective."""
    if isinstance(returned, Mapping):
        return {name: detached(value, device) for name, value in returned.items()}
    return returned.detach().to(device, copy=True) if isinstance(returned, torch.Tensor) else returned


def scalars(returned: Any, method: str, notify: Callable[[str], None]) -> dict[str, float]:
    if method == "train_batch" and isinstance(returned, torch.Tensor):
        returned = {"loss": returned}
    if not isinstance(returned, Mapping) or not all(isinstance(name, str) for name in returned):
        raise TrialError(
            f"`{method}` returned {type(returned).__name__}. Return a dict of names to metrics"
            f"{', or a loss tensor' if method == 'train_batch' else ''}."
        )
    found = {}
    for name, value in returned.items():
        if isinstance(value, torch.Tensor | np.ndarray | np.generic) and np.prod(value.shape) == 1:
            value = value.item()
        if isinstance(value, numbers.Real):
            found[name] = float(value)
        else:
            notify(f"`{method}`'s {name!r} is not one number, so it is not reported. `wrap_reducer` can reduce it.")
    return found
