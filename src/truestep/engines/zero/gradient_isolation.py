"""Keeps one engine's loss out of another's update, as a generator's loss must stay out of its discriminator."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from truestep.engines.base import freezing
from truestep.engines.zero import internals
from truestep.engines.zero.adopted import AdoptedEngine
from truestep.errors import TrialError
from truestep.patching import patched


@contextlib.contextmanager
def guarding_against_leaks(engines: Sequence[AdoptedEngine]) -> Iterator[None]:
    """Makes each engine's `backward` train that engine alone, as `Engine.update` does."""
    guard = _Guard(engines)
    patches: dict[str, Callable[..., Any]] = {"zero_grad": guard.zero_grad}
    if len(engines) > 1:
        patches |= {"backward": guard.backward, "step": guard.step, internals.OUTPUT_HOOK: guard.start}
    with contextlib.ExitStack() as stack:
        for engine in engines:
            for name, patch in patches.items() if not engine.is_pipeline else ():
                stand_in = functools.partial(patch, engine, getattr(engine.deepspeed, name))
                stack.enter_context(patched(engine.deepspeed, name, stand_in))
        yield


class _Guard:
    """Each method stands in for one of an engine's, and gets the engine and the original."""

    def __init__(self, engines: Sequence[AdoptedEngine]) -> None:
        self._running: AdoptedEngine | None = None
        self._with_a_loss: set[AdoptedEngine] = set()
        self._foreign = {}
        for engine in engines:
            own = set(engine.parameters.values())
            self._foreign[engine] = [p for other in engines for p in other.parameters.values() if p not in own]

    def backward(self, engine: AdoptedEngine, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._with_a_loss.add(engine)
        # Autograd asks a leaf again whether it wants its gradient, so this works after the forward pass too.
        with freezing(self._foreign[engine]), patched(self, "_running", engine):
            return backward(*args, **kwargs)

    def start(self, engine: AdoptedEngine, start: Callable[[], None]) -> None:
        """A gradient that only passes through an engine must not begin a reduction there."""
        if self._running in (None, engine):
            self._with_a_loss.add(engine)
            start()

    def step(self, engine: AdoptedEngine, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if engine not in self._with_a_loss and engine.deepspeed.is_gradient_accumulation_boundary():
            raise TrialError(
                f"`train_batch` steps {engine.name!r} without its `backward`, and another engine's leaves it no "
                "gradient. Put the modules that one loss trains into one engine."
            )
        return step(*args, **kwargs)

    def zero_grad(self, engine: AdoptedEngine, zero_grad: Callable[[], None]) -> None:
        if internals.holds_unapplied_gradients(engine.deepspeed):
            raise TrialError(
                f"`train_batch` calls `zero_grad` on {engine.name!r} within an accumulation, which would drop the "
                "earlier micro-batches. Remove the call: `step` clears the gradients, and none leak between engines."
            )
        zero_grad()
