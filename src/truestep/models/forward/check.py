"""How a start-up check runs. A faster way is taken only if it gives the model's own results on a small batch."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from truestep.compile.compiler import Compiler
from truestep.engines.base import Engine, evaluating
from truestep.engines.hardware import is_out_of_memory
from truestep.engines.ranks import NoOtherRanks, Ranks

RunModel = Callable[[Callable[[], Any]], Any]  # runs a function where the model's parameters can be read

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}  # relative to the outputs' norm
_TF32_TOLERANCE = 1e-2


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    uses_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return max(_TOLERANCES.get(dtype, _TOLERANCES[torch.float32]), _TF32_TOLERANCE if uses_tf32 else 0)


@dataclass(frozen=True)
class Check:
    """Every rank runs a check, and takes the chief's verdict, so that all go the same way."""

    model: nn.Module
    compiler: Compiler
    device: torch.device
    dtype: torch.dtype
    notify: Callable[[str], None]
    run: RunModel = lambda function: function()
    ranks: Ranks = field(default_factory=NoOtherRanks)

    @classmethod
    def on(cls, engine: Engine, dtype: torch.dtype | None = None) -> Self:
        runtime, ranks = engine.runtime, engine.runtime.ranks

        def run(function: Callable[[], Any]) -> Any:
            return engine.run(lambda _: function())

        return cls(engine.model, runtime.compiler, ranks.device, dtype or runtime.dtype, runtime.notify, run, ranks)

    @property
    def tolerance(self) -> float:
        return tolerance(self.dtype, self.device)

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        """Runs the model without dropout, gradients or compiling."""
        with evaluating([self.model]), self.compiler.paused():
            yield

    def agrees(self, found: Tensor, expected: Tensor) -> bool:
        return found.shape == expected.shape and bool((found - expected).norm() <= self.tolerance * expected.norm())

    def objection(self, attempt: Callable[[], str | None], where: str) -> str | None:
        """What `attempt` finds wrong, which may be that it raises. `where` ends the sentence that says so."""
        try:
            with self.quietly():
                found = attempt()
        except Exception as error:  # any architecture may be here, and may fail in any way
            if is_out_of_memory(error):
                raise
            logging.getLogger(__name__).info("The start-up check failed %s", where, exc_info=True)
            found = f"it raises {type(error).__name__} {where}"
        return self.ranks.broadcast(found)
