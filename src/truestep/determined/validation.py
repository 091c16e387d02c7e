"""A `DeepSpeedTrial`'s validation."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from truestep.determined.callbacks import Hooks
from truestep.determined.context import DeepSpeedTrialContext, trial_state_of
from truestep.determined.feeds import ValidationFeed
from truestep.determined.metrics import Reducer, detached, reduce, scalars
from truestep.determined.trial import DeepSpeedTrial
from truestep.engines.agreement import failing_together
from truestep.engines.base import evaluating
from truestep.errors import TrialError
from truestep.loop import signals

_LOSS_NAMES = re.compile(r"(val|valid|validation|test)_?loss")


class Validation:
    def __init__(self, trial: DeepSpeedTrial, context: DeepSpeedTrialContext, hooks: Hooks, *, whole: bool) -> None:
        self._own = trial_state_of(context)
        self._trial, self._context, self._hooks, self._whole = trial, context, hooks, whole
        self.feed = ValidationFeed(trial, context, sharded=not whole)

    def run(self, *, one_batch: bool) -> dict[str, Any] | None:
        """The metrics under the loop's names, or None if a signal cut the validation short."""
        context, hooks = self._context, self._hooks
        with contextlib.ExitStack() as stack:
            stack.enter_context(evaluating(context.models))
            stack.enter_context(self._own.loop.reducers.validating())
            for engine in self._own.engines.values():
                stack.enter_context(engine.other_shapes())
            self._own.seed("validation")
            hooks.fire("on_validation_start")
            hooks.fire("on_validation_epoch_start")
            results = self._whole_dataset() if self._whole else self._batches(1 if one_batch else self.feed.calls)
            if results is None:
                return None
            metrics = self._reduce(results)
            hooks.fire("on_validation_epoch_end", [returned for returned, _ in results])
            metrics |= self._own.loop.reducers.reduce(training=False)
            hooks.fire("on_validation_end", dict(metrics))
        named = {"eval_" + name.removeprefix("eval_"): value for name, value in metrics.items()}
        # The loop looks for the best checkpoint by eval_loss.
        losses = [value for name, value in metrics.items() if _LOSS_NAMES.fullmatch(name)]
        return {"eval_loss": losses[0]} | named if losses else named

    def _batches(self, calls: int) -> list[tuple[Any, int]] | None:
        """Calls `evaluate_batch` so many times, and returns each result with its weight, or None after a signal."""
        context, iterator, results = self._context, self.feed.iterator(), []
        for call in range(calls):
            if context.distributed.max([signals.received()])[0]:
                return None
            weight = self.feed.weight(call)
            try:
                with contextlib.nullcontext() if weight else self._own.loop.reducers.ignoring():
                    returned = self._trial.evaluate_batch(iterator, call)
            except StopIteration:
                raise TrialError(
                    "`evaluate_batch` ran out of data. Draw one micro-batch in each call, or a pipeline's whole batch."
                ) from None
            if weight:
                results.append((detached(returned, "cpu"), weight))
            self._own.loop.runtime.note_progress()
        return results

    def _whole_dataset(self) -> list[tuple[Any, int]]:
        """Calls `evaluate_full_dataset` on one rank, and also on the others if a forward pass needs them."""
        context = self._context
        counts = context.distributed.allgather(self._own.reports).index(True) == context.distributed.rank
        is_spread = self._own.mpu.data_parallel_world_size < context.distributed.size
        if counts:
            return [(detached(self._trial.evaluate_full_dataset(self.feed.loader)), 1)]
        if is_spread or any(engine.forward_needs_all_ranks for engine in self._own.engines.values()):
            with self._own.loop.reducers.ignoring():
                self._trial.evaluate_full_dataset(self.feed.loader)
        return []

    def _reduce(self, results: list[tuple[Any, int]]) -> dict[str, Any]:
        context, method = self._context, "evaluate_full_dataset" if self._whole else "evaluate_batch"
        with failing_together(context.distributed):
            own = [
                (scalars(returned, method, context.notice), weight, sorted(returned))
                for returned, weight in (results if self._own.reports else [])
            ]
        rows = [row for share in context.distributed.allgather(own) for row in share]
        for values, _, keys in rows:
            if (keys, values.keys()) != (rows[0][2], rows[0][0].keys()):
                raise TrialError(
                    f"`{method}` returned the keys {rows[0][2]} for one batch and {keys} for another. "
                    "Return the same keys, with the same kinds of values, every time."
                )
        weights = [weight for _, weight, _ in rows]
        return {
            name: reduce(self._reducer(name), [values[name] for values, _, _ in rows], weights)
            for name in (rows[0][0] if rows else ())
        }

    def _reducer(self, name: str) -> Reducer:
        chosen = self._trial.evaluation_reducer()
        if not isinstance(reducer := chosen.get(name) if isinstance(chosen, Mapping) else chosen, Reducer):
            raise TrialError(
                f"`evaluation_reducer` gave {reducer!r} for {name!r}. Return a Reducer, or a dict of one for each key."
            )
        return reducer
