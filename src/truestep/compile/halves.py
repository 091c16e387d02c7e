"""Times a step in which every other block is compiled: both ways then have the same batch, at the same moment."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Halves:
    def __init__(self, device_type: str) -> None:
        self.turn = 0  # which half is compiled
        self._on_gpu = device_type == "cuda"
        self._numbers: dict[int, int] = {}
        self._spans: list[tuple[bool, list[Any]]] = []  # whether compiled, and the start and end
        self._hooks: list[Any] = []

    def compiles(self, block: object) -> bool:
        return self._numbers.setdefault(id(block), len(self._numbers)) % 2 == self.turn

    def timed(self, block: object, inputs: Any, call: Callable[[], Any]) -> Any:
        """A block's backward pass lasts from its output's gradient to its input's."""
        forward, backward = [self._now()], list[Any]()
        output = call()
        forward.append(self._now())
        self._spans += [(self.compiles(block), span) for span in (forward, backward)]
        ends = _first_tensor(output), _first_tensor(inputs)
        if all(end is not None and end.requires_grad for end in ends):
            self._hooks += [end.register_hook(lambda _: backward.append(self._now())) for end in ends]
        return output

    def eager_share(self) -> float | None:
        """Returns the eager blocks' share of all blocks' time since the last call, or None unless both halves ran."""
        if self._on_gpu:
            torch.cuda.synchronize()
        totals = [0.0, 0.0]
        for compiled, (start, end) in (each for each in self._spans if len(each[1]) == 2):
            totals[compiled] += start.elapsed_time(end) if self._on_gpu else end - start
        for hook in self._hooks:
            hook.remove()
        self._spans, self._hooks = [], []
        return totals[False] / sum(totals) if all(totals) else None

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event


def _first_tensor(values: Any) -> Any:
    return next(
        (each for each in (values if isinstance(values, tuple) else [values]) if isinstance(each, Tensor)), None
    )
