"""Evaluation through the same plan as training: each example counts once, on any layout."""

import collections
import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from truestep.data.batching.seeds import seed_generators
from truestep.data.batching.window import UNNAMED, Role, Window
from truestep.engines.base import Engine
from truestep.engines.ranks import Ranks
from truestep.errors import TrialError
from truestep.loop import signals
from truestep.loop.state import LoopState
from truestep.loop.steps.examples import ExampleSource
from truestep.loop.steps.planner import Planner
from truestep.loop.steps.preparation import prepare
from truestep.loop.trial import Trial


class Evaluation:
    """One pass over the evaluation data. Its stages are a step's, with `trial.evaluate` in place of the update."""

    def __init__(self, trial: Trial, engine: Engine, state: LoopState) -> None:
        self._trial, self._engine, self._state, self.totals = trial, engine, state, Totals()
        self.largest = 0  # as in Window, for the latest window

    def run(self, parts: Mapping[str, tuple[ExampleSource, Planner]], *, one_batch: bool) -> dict[str, Any] | None:
        """The metrics over all parts together, or None after a signal. A part with a name also gets its own loss."""
        ranks, totals, losses = self._state.ranks.mesh.data, self.totals, {}
        for name, (source, planner) in parts.items():
            loss, weight = totals.own_loss()
            if not self.add(source, planner, one_batch=one_batch):
                return None
            if name:
                loss_now, weight_now = totals.own_loss()
                losses[f"{name}_loss"] = sum(ranks.allgather(loss_now - loss)) / (weight_now - weight or math.inf)
        figures = figures_of(self._trial, totals, ranks, losses)
        return {f"eval_{name}": value for name, value in figures.items()} | {"eval_samples": totals.examples}

    def add(self, source: ExampleSource, planner: Planner, *, one_batch: bool = False) -> bool:
        """Adds the source's examples to `totals`. Returns false if a signal has stopped that."""
        with contextlib.closing(source):
            while source.epoch == 0 and not (one_batch and source.position):
                if self._state.ranks.max([signals.received()])[0]:
                    return False
                number = source.position + 1
                self._add(planner.window(prepare(self._trial, source.next(), self._state), number))
        return True

    def _add(self, window: Window) -> None:
        runtime, ranks, self.largest = self._state.runtime, self._state.ranks.mesh.data, window.largest
        self.totals.weights.update(window.weights)
        self.totals.examples += window.examples
        for index, micro_batch in enumerate(window.micro_batches):
            seed_generators(runtime.seed, "evaluation", window.step, ranks.rank, index, device=ranks.device)
            if micro_batch.role == Role.OPENS:
                self._engine.open_prefix(micro_batch)
                continue
            with contextlib.nullcontext() if micro_batch.examples else runtime.around_filler():
                results = self._engine.run(lambda model: self._trial.evaluate(model, micro_batch.batch))  # noqa: B023
            if micro_batch.examples:
                self.totals.add(results)
            runtime.note_progress()


class Totals:
    def __init__(self) -> None:
        self.weights: collections.Counter[str] = collections.Counter()
        self.examples = 0
        self.sums: dict[str, Any] = {}
        self.rows: dict[str, list[Any]] = collections.defaultdict(list)
        self.key_sets: set[tuple[str, ...]] = set()

    @classmethod
    def joined(cls, parts: Iterable["Totals"]) -> "Totals":
        whole = cls()
        for part in parts:
            whole.weights.update(part.weights)
            whole.examples += part.examples
            whole.key_sets |= part.key_sets
            for name, value in part.sums.items():
                whole.sums[name] = whole.sums.get(name, 0) + float(value)
            for name, values in part.rows.items():
                whole.rows[name] += values
        return whole

    def add(self, results: Any) -> None:
        if not isinstance(results, Mapping):
            raise TrialError(f"`evaluate` returned {type(results).__name__}. Return a mapping of names to results.")
        self.key_sets.add(tuple(sorted(results)))
        for name, value in results.items():
            if isinstance(value, torch.Tensor) and value.dim():
                self.rows[name].append(value.to("cpu", copy=True))
            elif hasattr(value, "__len__") and not isinstance(value, torch.Tensor):
                self.rows[name].extend(value)
            else:
                self.sums[name] = self.sums.get(name, 0) + torch.as_tensor(value, dtype=torch.float64)

    def own_loss(self) -> tuple[float, float]:
        """Returns this rank's summed loss so far, and the total weight over all ranks."""
        return float(self.sums.get("loss", 0)), self.weights[UNNAMED]

    def over(self, ranks: Ranks) -> tuple[dict[str, float], dict[str, Any]]:
        """Returns all ranks' sums as means, and their rows joined."""
        floats = {name: float(value) for name, value in self.sums.items()}
        shares = ranks.allgather((self.key_sets, floats, dict(self.rows)))
        key_sets = sorted(set().union(*(keys for keys, _, _ in shares)))
        if len(key_sets) > 1:
            raise TrialError(
                f"`evaluate` returned the keys {list(key_sets[0])} for one batch and {list(key_sets[1])} for another. "
                "Return the same keys every time."
            )
        sums: collections.Counter[str] = collections.Counter()
        rows: dict[str, list[Any]] = collections.defaultdict(list)
        for _, own_sums, own_rows in shares:
            sums.update(own_sums)
            for name, values in own_rows.items():
                rows[name].extend(values)
        totals = {name: self.weights.get(name, self.weights.get(UNNAMED, self.examples)) for name in sums}
        means = {name: total / totals[name] if totals[name] else 0.0 for name, total in sums.items()}
        return means, {name: _join(values) for name, values in rows.items()}


def figures_of(
    trial: Trial, totals: Totals, ranks: Ranks, parts_losses: Mapping[str, float] | None = None
) -> dict[str, float]:
    means, rows = totals.over(ranks)
    if means and "loss" not in means and type(trial).evaluate is Trial.evaluate:
        means["loss"] = sum(means.values())
    figures = means | {name: float(value) for name, value in trial.metrics(rows | means).items()}
    return figures | dict(parts_losses if parts_losses and "loss" in means else {})


def _join(values: list[Any]) -> Any:
    """Joins the batches' rows into one tensor if their shapes allow it, and otherwise into a list."""
    if not values or not all(isinstance(value, torch.Tensor) and value.dim() for value in values):
        return values
    if len({value.shape[1:] for value in values}) == 1:
        return torch.cat(values)
    return [row for value in values for row in value]
