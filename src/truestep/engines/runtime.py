"""What the engines of one run share, and what they report of a step."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from truestep.compile.compiler import Compiler
from truestep.config.layout import Layout
from truestep.engines.hardware import DTYPES
from truestep.engines.ranks import Ranks


@dataclass
class Runtime:
    ranks: Ranks
    layout: Layout  # resolved: no `auto` engine or precision
    compiler: Compiler
    seed: int
    max_grad_norm: float
    notify: Callable[[str], None]
    trained: list[torch.nn.Parameter] = field(default_factory=list)  # the parameters that any engine trains
    updates: list["Update"] = field(default_factory=list)  # of the step in progress
    # The host's work for the next step, done while the device is still busy with this one's backward pass.
    while_device_works: Callable[[], object] = lambda: None
    # A save in the background reads the weights in place, so they may not change until this returns.
    before_weights_change: Callable[[], None] = lambda: None
    # Keeps a filler micro-batch out of the trial's own metrics.
    around_filler: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    last_progress: float = 0.0  # on the monotonic clock, for the watchdog

    def note_progress(self) -> None:
        self.last_progress = time.monotonic()

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.layout.mixed_precision]


@dataclass(frozen=True)
class Update:
    """What one `Engine.update` did."""

    engine: str
    loss: float  # the sum of the terms
    terms: dict[str, float]  # each a mean over the whole window
    grad_norm: float  # before clipping
    learning_rate: float
    optimizer_seconds: float

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)
