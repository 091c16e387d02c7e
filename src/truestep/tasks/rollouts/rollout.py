"""One completion of a prompt, with all that a step needs to know of it."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truestep.data.example import IGNORED, Example
from truestep.data.text.messages import Message
from truestep.loop.means import means_by_name


@dataclass
class Rollout:
    key: int  # its noise follows from this
    row: int  # in its file, from 0
    sample: int  # in its group
    prompt: str | list[Message]
    columns: dict[str, Any]  # for the reward functions
    prompt_ids: list[int]
    completion: str | list[Message] = ""  # of the same kind as the prompt
    completion_ids: list[int] = field(default_factory=list)
    is_drawn: list[bool] = field(default_factory=list)  # for each of those. A tool's result is not, nor trained on
    is_truncated: bool = False
    # For each drawn token:
    sampled: list[float] = field(default_factory=list)  # the sampler's log-probability, if it gave any
    floors: list[float] = field(default_factory=list)  # this and the next are as in TokenDraw
    log_masses: list[float] = field(default_factory=list)
    first_pass: list[float] = field(default_factory=list)  # the trainer's log-probability, before any step on it
    entropy: float | None = None  # the sum over those tokens
    reward: float | None = None
    advantage: float | None = None
    logged: dict[str, float] = field(default_factory=dict)  # further metrics, such as each function's reward
    notes: dict[str, Any] = field(default_factory=dict)  # further entries for rollouts.jsonl

    @property
    def length(self) -> int:
        return sum(self.is_drawn)

    def figures(self) -> dict[str, float]:
        """What `summary` averages."""
        own = {"reward": self.reward, "completion_length": self.length, "entropy": self.entropy}
        own["truncated_ratio"] = self.is_truncated
        own["zero_advantage_ratio"] = None if self.advantage is None else not self.advantage
        return {name: float(value) for name, value in (own | self.logged).items() if value is not None}

    def line(self, step: int) -> dict[str, Any]:
        """For rollouts.jsonl."""
        line: dict[str, Any] = {"step": step, "row": self.row, "sample": self.sample, "reward": self.reward}
        line |= {"advantage": self.advantage, "prompt": text_of(self.prompt), "completion": text_of(self.completion)}
        line |= {"prompt_ids": self.prompt_ids, "completion_ids": self.completion_ids}
        line |= {} if all(self.is_drawn) else {"completion_mask": list(map(int, self.is_drawn))}
        return line | {name: value for name, value in (self.logged | self.notes).items() if name not in line}


@dataclass(frozen=True, kw_only=True)
class RolloutExample(Example):
    rollout: Rollout
    weight: float  # in the loss's denominator
    factor: float  # on each token's loss


def example_of(rollout: Rollout, weight: float, factor: float = 1.0) -> RolloutExample:
    ids = np.array(rollout.prompt_ids + rollout.completion_ids)
    labels = np.where([False] * len(rollout.prompt_ids) + rollout.is_drawn, ids, IGNORED)
    return RolloutExample(ids, labels, rollout=rollout, weight=weight, factor=factor)


def text_of(content: str | list[Message]) -> str:
    def turn(message: Message) -> str:
        calls = [f"{x['function']['name']}({x['function']['arguments']})" for x in message.get("tool_calls") or ()]
        return " ".join(filter(None, [message["content"], *calls])) if calls else message["content"]

    if isinstance(content, str):
        return content
    return turn(content[0]) if len(content) == 1 else "\n".join(f"{each['role']}: {turn(each)}" for each in content)


def summary(figures: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The metrics of some rollouts, from each one's `figures`."""
    means = means_by_name(figures)
    if "entropy" in means:
        means["entropy"] /= means["completion_length"] or math.inf
    if len(rewards := [each["reward"] for each in figures if "reward" in each]) > 1:
        means["reward_std"] = statistics.stdev(rewards)
    return means
