"""Reward functions as TRL calls them, and the advantages that follow from their rewards."""

import copy
import functools
import inspect
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from truestep.data.batching.seeds import seed_generators
from truestep.data.readers.table import excerpt
from truestep.errors import TrialError, UsageError
from truestep.loop.state import LoopState
from truestep.tasks.grpo import BUILT_IN, is_built_in
from truestep.tasks.grpo.reward_model import RewardModel
from truestep.tasks.rollouts.functions import CallFailed, GivenFunction, load_function, name_of, results_of
from truestep.tasks.rollouts.rollout import Rollout, text_of

_LEAST_SPREAD = 1e-4  # is added to the standard deviation, as in TRL


class Rewards:
    """A function is called on one prompt's completions at a time, so that what it sees is the same on every layout."""

    def __init__(self, settings: Any, state: LoopState) -> None:
        if not settings.reward_funcs:
            raise UsageError("--task grpo needs --reward_funcs. Give FILE.py:NAME, a reward model, or exact_match.")
        self._weights, self._state = settings.reward_weights, state
        # A function that hangs is tried twice, and has to be named before the watchdog ends the run.
        self._seconds = min(settings.function_timeout, state.layout.ddp_timeout / 3)
        if settings.function_timeout not in (self._seconds, settings.defaults["function_timeout"]):
            raise UsageError(
                "--function_timeout is over a third of --ddp_timeout, which would end the run. Raise that."
            )
        self.functions: dict[str, Callable[..., Any]] = {}  # by the name of their metric
        for number, name in enumerate(settings.reward_funcs, 1):
            label = f"rewards/{name_of(name)}"
            self.functions[f"{label}_{number}" if label in self.functions else label] = _load(name, state)

    def score(self, groups: list[list[Rollout]], trainer_state: Any) -> None:
        jobs = [(name, group) for name in self.functions for group in groups]
        calls = [functools.partial(self._call, *job, trainer_state) for job in jobs]
        try:
            results = results_of(calls, self._seconds)
        except CallFailed as failure:
            name, group = jobs[failure.index]
            _refuse(name, failure.cause, self._culprit(name, group, trainer_state), group)
        for (name, group), values in zip(jobs, results, strict=True):
            if not hasattr(values, "__len__") or isinstance(values, str | dict) or len(values) != len(group):
                _refuse(name, f"returned {excerpt(values)}, and not a list of {len(group)} rewards", None, group)
            for rollout, value in zip(group, values, strict=True):
                if value is not None and not _is_finite_number(value):
                    _refuse(name, f"returned {excerpt(value)}, where a number or None is needed", rollout, group)
                rollout.logged |= {} if value is None else {name: float(value)}
        for rollout in (rollout for group in groups for rollout in group):
            weighted = zip(self.functions, self._weights, strict=True)
            terms = [weight * rollout.logged[name] for name, weight in weighted if name in rollout.logged]
            rollout.reward = sum(terms) if terms else None

    def _call(self, name: str, group: list[Rollout], trainer_state: Any) -> Any:
        def log_metric(metric: str, value: float) -> None:
            for rollout in group:
                rollout.logged[metric] = float(value)

        def log_extra(column: str, values: list[Any]) -> None:
            for rollout, value in zip(group, values, strict=True):
                rollout.notes[column] = value if isinstance(value, int | float | None) else str(value)

        given = {column: [each.columns.get(column) for each in group] for column in group[0].columns}
        given.pop("prompt", None)
        for key, field in (("prompts", "prompt"), ("completions", "completion"), ("completion_ids", "completion_ids")):
            given[key] = [getattr(each, field) for each in group]
        arguments: dict[str, Any] = copy.deepcopy(given)  # a function may change what it is given
        arguments |= {"trainer_state": trainer_state, "log_metric": log_metric, "log_extra": log_extra}
        taken = inspect.signature(function := self.functions[name]).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in taken.values()):
            arguments = {key: value for key, value in arguments.items() if key in taken}
        seed_generators(group[0].key, name)
        self._state.runtime.note_progress()
        return function(**arguments)

    def _culprit(self, name: str, group: list[Rollout], trainer_state: Any) -> Rollout | None:
        """The first completion on which the function also fails alone."""
        try:
            results_of([functools.partial(self._call, name, [each], trainer_state) for each in group], self._seconds)
        except CallFailed as failure:
            return group[failure.index]
        return None


def _load(name: str, state: LoopState) -> Callable[..., Any]:
    if is_built_in(name):
        return BUILT_IN[name]
    is_function = isinstance(name, GivenFunction) or ":" in name or name.endswith(".py")
    is_model = not is_function and ("/" in name or Path(name).is_dir())
    return RewardModel(name, state) if is_model else load_function(name, "--reward_funcs")


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError):
        return False


def _refuse(name: str, cause: str, rollout: Rollout | None, group: list[Rollout]) -> NoReturn:
    shown = rollout or group[0]
    which = f"Completion {shown.sample}" if rollout else f"The first of its {len(group)} completions"
    raise TrialError(
        f"The reward function {name.removeprefix('rewards/')} {cause}, on row {shown.row} (counted from 0), whose "
        f"prompt is {excerpt(text_of(shown.prompt), 200)}. {which} is {excerpt(text_of(shown.completion), 1000)}. "
        "Mend the function, and run the same command to go on from the last checkpoint."
    )


def set_advantages(groups: list[list[Rollout]], scale_rewards: str) -> None:
    """A completion without a reward has no advantage, and does not count among its group's."""

    def rewards_of(rollouts: list[Rollout]) -> list[float]:
        return [each.reward for each in rollouts if each.reward is not None]

    def spread_of(rewards: list[float]) -> float:
        return (statistics.stdev(rewards) if len(rewards) > 1 else 0) + _LEAST_SPREAD

    of_batch = spread_of([reward for group in groups for reward in rewards_of(group)])
    for group in groups:
        rewards = rewards_of(group)
        spread = {"group": spread_of(rewards), "batch": of_batch, "none": 1}[scale_rewards]
        mean = statistics.mean(rewards or [0])  # which is exact, so equal rewards leave exactly no advantage
        for rollout in group:
            rollout.advantage = 0.0 if rollout.reward is None else (rollout.reward - mean) / spread
