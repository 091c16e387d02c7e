"""Stops one engine's loss from entering another's update, as a generator's does through an unfrozen discriminator."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from truestep.engines.zero.adopted import AdoptedEngine
from truestep.errors import TrialError


@contextlib.contextmanager
def guarding_against_leaks(engines: Sequence[AdoptedEngine]) -> Iterator[None]:
    """An engine that never calls `backward` is trained by another's loss on purpose, and is left alone."""
    guard = _Guard()
    owners = collections.Counter(id(parameter) for engine in engines for parameter in engine.parameters.values())
    with contextlib.ExitStack() as stack:
        for engine in engines if len(engines) > 1 else ():
            engine.deepspeed.backward = functools.partial(guard.backward, engine, engine.deepspeed.backward)
            stack.callback(delattr, engine.deepspeed, "backward")
            for parameter in engine.parameters.values():
                if parameter.requires_grad and owners[id(parameter)] == 1:
                    stack.enter_context(parameter.register_hook(functools.partial(guard.on_gradient, engine)))
        yield


class _Guard:
    def __init__(self) -> None:
        self._running: AdoptedEngine | None = None
        # Each by the number of optimizer steps that the engine had taken at the time.
        self._last_backward: dict[AdoptedEngine, int] = {}
        self._last_leak: dict[AdoptedEngine, tuple[int, AdoptedEngine]] = {}

    def backward(self, engine: AdoptedEngine, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        steps, source = self._last_leak.pop(engine, (None, engine))
        if steps == engine.deepspeed.global_steps and not _was_cleared(engine):
            _refuse(source, engine)
        self._running, self._last_backward[engine] = engine, engine.deepspeed.global_steps
        try:
            return backward(*args, **kwargs)
        finally:
            self._running = None

    def on_gradient(self, engine: AdoptedEngine, gradient: Any) -> None:
        if self._running is None or self._running is engine:
            return
        steps = engine.deepspeed.global_steps
        if engine in self._last_backward and (self._last_backward[engine] == steps or _is_sharded(engine)):
            _refuse(self._running, engine)
        self._last_leak[engine] = steps, self._running


def _is_sharded(engine: AdoptedEngine) -> bool:
    return engine.deepspeed.zero_optimization_stage() > 0


def _was_cleared(engine: AdoptedEngine) -> bool:
    """By `zero_grad`, which cannot reach the gradients that ZeRO has taken in."""
    return not _is_sharded(engine) and not any(p.grad is not None and p.grad.any() for p in engine.parameters.values())


def _refuse(source: AdoptedEngine, target: AdoptedEngine) -> NoReturn:
    raise TrialError(
        f"In `train_batch`, the `backward` of {source.name!r} left gradients in {target.name!r}, which would enter its "
        f"update. Detach what {target.name!r} gives, or freeze it for that pass with `requires_grad_(False)` and call "
        "its `.module`. Drop any `zero_grad`: `step` does that."
    )
