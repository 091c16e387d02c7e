"""Refuses a trial's loss that is a mean, which the step would divide a second time.

A term's graph only raises a doubt, as a mean times its count is a sum. Copies of one example then settle it: a sum
grows in proportion to their number, and a mean stays as it is.
"""

import contextlib
import copy
import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truestep.data.batching.seeds import keeping_generators, seed_generators
from truestep.data.batching.window import UNNAMED, Window
from truestep.engines.base import Engine, evaluating
from truestep.engines.hardware import to_device
from truestep.engines.internals import last_means
from truestep.engines.losses import Losses
from truestep.errors import TrialError
from truestep.loop.state import LoopState
from truestep.loop.trial import Trial

Loss = Callable[[nn.Module, Any], Losses]
_DRAWS = 16  # how many times a random loss is measured


class SumCheck:
    def __init__(self, trial: Trial, state: LoopState) -> None:
        self._trial, self._state = trial, state
        self._settled: set[Hashable] = set()
        self._graphs: list[tuple[str, int, int, bool]] = []  # a term's name, its examples, and its `last_means`

    def note(self, engine: Engine, loss: Loss, terms: Mapping[str, Tensor], examples: int) -> None:
        """Takes a micro-batch's terms before their backward pass."""
        unsettled = (name for name in terms if examples and _key(engine, loss, name) not in self._settled)
        self._graphs += [(name, examples, *last_means(terms[name])) for name in unsettled]

    def judge(self, engine: Engine, window: Window, loss: Loss, values: Mapping[str, float]) -> None:
        """Runs after an update, on every rank. A term is judged in the first step in which it is not zero."""
        names = [name for name, value in values.items() if value and _key(engine, loss, name) not in self._settled]
        own, self._graphs = self._graphs, []
        graphs = [graph for theirs in self._state.ranks.allgather(own) for graph in theirs] if names else []
        for name in sorted(names):
            seen = [graph[1:] for graph in graphs if graph[0] == name]
            has_several = any(examples > 1 for examples, _, _ in seen)
            # The mean of one example is its sum, unless its weight says that it has several parts.
            is_weighted = window.weights.get(name, window.weights.get(UNNAMED)) != window.examples
            if any(divides if has_several else means and is_weighted for _, means, divides in seen):
                is_plain_mean = any(0 < means < examples for examples, means, _ in seen)
                verdicts = self._state.ranks.allgather(
                    self._is_mean(engine, loss, name, list(window.spare) * (1 + has_several), is_plain_mean)
                )
                if any(verdicts):
                    raise TrialError(
                        f"`loss` returns a mean{f' for {name!r}' if name else ''}, or a part that does not grow with "
                        "the micro-batch, and truestep would divide it again, by the window's weight. Return the sum "
                        'over the micro-batch: reduction="sum", or the mean times its count.'
                    )
                if False not in verdicts:
                    continue
            self._settled.add(_key(engine, loss, name))

    def _is_mean(self, engine: Engine, loss: Loss, name: str, unit: list[Any], is_plain_mean: bool) -> bool | None:
        """Tries the loss on copies of `unit`. Returns None if the loss is zero there, which tells nothing."""
        device = self._state.ranks.device

        def measure(draw: int) -> list[float]:
            seed_generators("sum check", draw, device=device)
            batches = (self._trial.collate(copy.deepcopy(unit) * times) for times in (1, 2, 3))
            results = (engine.run(lambda model: loss(model, to_device(batch, device))) for batch in batches)  # noqa: B023
            return [float(result[name] if isinstance(result, Mapping) else result) for result in results]

        def attempt(draws: range) -> list[list[float]]:
            try:
                return list(map(measure, draws))
            except Exception:  # a loss may need gradients, or training mode. Then the graph alone decides
                logging.getLogger(__name__).info("The loss failed on copies of one example", exc_info=True)
                return []

        with self._without_a_trace():
            draws = attempt(range(2))
            has_failed, is_random = self._state.ranks.max([not draws, draws[:1] != draws[1:]])
            draws += attempt(range(2, _DRAWS)) if is_random and not has_failed else []
        if has_failed:
            return is_plain_mean
        (once, twice, thrice), missing = np.mean(draws, 0), np.dot(draws, [3, 0, -1]) / 2
        if not once:
            return None
        constant = abs(missing.mean())  # the part of the loss that does not grow
        if is_random:
            return bool(abs(thrice) < 1.7 * abs(once) and constant > 4 * missing.std(ddof=1) / np.sqrt(len(draws)))
        rounding = 1e-3 if self._state.runtime.dtype == torch.float32 else 5e-2
        return bool(constant > max(rounding * abs(once), 10 * abs(once - 2 * twice + thrice)))

    @contextlib.contextmanager
    def _without_a_trace(self) -> Iterator[None]:
        """Puts back the generators, the models' buffers and modes, the reducers and the trial's own state."""
        state, own = self._state, copy.deepcopy(self._trial.state_dict())
        models = [engine.model for engine in state.engines.values()]
        modules = (module for model in models for module in model.modules())
        kept = [(module, *each, each[1].clone()) for module in modules for each in module.named_buffers(recurse=False)]
        try:
            with (
                keeping_generators(state.ranks.device),
                evaluating(models),
                state.compiler.paused(),
                state.runtime.around_filler(),
            ):
                yield
        finally:
            for module, name, buffer, value in kept:
                if not torch.equal(buffer, value):
                    buffer.data = value
                setattr(module, name, buffer)
            if own:
                self._trial.load_state_dict(own)


def _key(engine: Engine, loss: Loss, name: str) -> Hashable:
    """A lambda is a new object in every step, so a loss is known by its code."""
    return engine.name, getattr(loss, "__code__", None), name
