"""TRL's DPOTrainer, RewardTrainer and KTOTrainer, on the built-in tasks of those names."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import trl
from torch import Tensor
from typing_extensions import override

from truestep import hf
from truestep.data.example import Example
from truestep.loop.steps.examples import is_stream
from truestep.loop.steps.planned import StepOptions
from truestep.tasks.dpo import Dpo
from truestep.tasks.dpo.trial import DpoTrial
from truestep.tasks.inputs import ORIGINAL
from truestep.tasks.kto import Kto
from truestep.tasks.kto.trial import KtoTrial
from truestep.tasks.pairs.sequences import joined
from truestep.tasks.reward import Reward
from truestep.tasks.reward.trial import RewardTrial
from truestep.trl.examples import exchange
from truestep.trl.trainer import TaskTrainer
from truestep.trl.trial import Means, TrlTrial, token_figures_of


def _measure_answers(means: Means, batch: Any, is_chosen: Tensor) -> Tensor:
    """The figures of chosen and rejected answers. Returns which of the labelled tokens are in chosen ones."""
    (entropies, _, logits), in_chosen = token_figures_of(batch), is_chosen[batch["answer_of"]]
    means.add("entropy", entropies)
    for side, answers, tokens in (("chosen", is_chosen, in_chosen), ("rejected", ~is_chosen, ~in_chosen)):
        means.add(f"logits/{side}", logits, tokens)
        means.add(f"rewards/{side}", batch["rewards"].flatten(), answers)
        means.add(f"logps/{side}", batch["answers"].flatten(), answers)
    return in_chosen


class TrlDpoTrial(TrlTrial, DpoTrial):
    def __init__(self, trainer: Any, *arguments: Any) -> None:
        super().__init__(trainer, *arguments)
        assert self.reference is not None
        self.reference.table = trainer.reference_table  # what earlier calls of `train` and `evaluate` have scored
        self.engine.cleanup.callback(lambda: setattr(trainer, "reference_table", self.reference.table))  # type: ignore[union-attr]

    @override
    def measure(self, batch: Any) -> None:
        if "rewards" in batch:  # a prefix has none
            rewards = batch["rewards"]
            in_chosen = _measure_answers(
                self.means, batch, torch.arange(rewards.numel(), device=rewards.device) % 2 == 0
            )
            self.means.add("mean_token_accuracy", token_figures_of(batch)[1], in_chosen)
            self.means.add("rewards/accuracies", rewards[:, 0] > rewards[:, 1])
            self.means.add("rewards/margins", rewards[:, 0] - rewards[:, 1])


class StreamedDpoTrial(TrlDpoTrial):
    """A stream's pairs are not known ahead, so the reference stays, and scores each step's."""

    @override
    def prepare(self, examples: list[Any]) -> list[Any]:
        self.reference.replace_by(self.planner, examples)  # type: ignore[union-attr]
        return examples

    @override
    def step_options(self) -> StepOptions:
        hooks: dict[str, Any] = dict.fromkeys(("before_weights_load", "before_evaluation"), lambda *_: None)
        return dataclasses.replace(super().step_options(), **hooks)


class DPOTrainer(TaskTrainer, trl.DPOTrainer, hf.Trainer):
    """Takes what `trl.DPOTrainer` takes."""

    task_class = Dpo
    reference_table: Mapping[str, np.ndarray] = {"digests": np.empty(0, np.int64), "values": np.empty((0, 2))}

    @override
    def example(self, row: Any, number: int) -> Example:
        if self.images:
            return joined(self.images.sequences(row, number))
        most = self.args.max_length
        kept = slice(most) if self.args.truncation_mode == "keep_start" or not most else slice(-most, None)
        return joined([exchange(row["prompt_ids"], row[name], kept) for name in ("chosen_ids", "rejected_ids")])

    @override
    def trial_class(self, *, streams: bool) -> type[TrlTrial]:
        return StreamedDpoTrial if self._draws_pairs else TrlDpoTrial

    @override
    def frozen_models(self) -> dict[str, Callable[[Any], Any] | None]:
        """A model that is still as its files have it scores the run's pairs itself, so no second one is loaded."""
        is_untouched = self.loads_policy and not self.state.global_step
        is_own_reference = self._loaders and is_untouched and not self._draws_pairs
        return {ORIGINAL: self._load_original} if is_own_reference else super().frozen_models()

    @property
    def _draws_pairs(self) -> bool:
        """Whether the pairs are not known ahead: those of a stream, and images that a transform may change."""
        rows = self.train_dataset
        return is_stream(rows) or bool(self.images and rows.format["type"] == "custom")


class TrlRewardTrial(TrlTrial, RewardTrial):
    @override
    def measure(self, batch: Any) -> None:
        if (rewards := batch.get("rewards")) is not None:
            for name in ("min_reward", "mean_reward", "max_reward"):
                self.means.add(name, rewards)
            self.means.add("accuracy", rewards[:, 0] > rewards[:, 1])
            self.means.add("margin", rewards[:, 0] - rewards[:, 1])


class RewardTrainer(TaskTrainer, trl.RewardTrainer, hf.Trainer):
    """Takes what `trl.RewardTrainer` takes."""

    task_class, runs_own_losses = Reward, True

    @override
    def example(self, row: Any, number: int) -> Example:
        pair = joined([Example(np.asarray(row[name])) for name in ("chosen_ids", "rejected_ids")])
        return dataclasses.replace(pair, target=float(row.get("margin", 0)))

    @override
    def trial_class(self, *, streams: bool) -> type[TrlTrial]:
        return TrlRewardTrial


class TrlKtoTrial(TrlTrial, KtoTrial):
    @override
    def donors(self, examples: list[Example]) -> list[Example]:
        return [examples[-1], *examples[:-1]]

    @override
    def measure(self, batch: Any) -> None:
        if "rewards" in batch:
            _measure_answers(self.means, batch, batch["is_desirable"])

    @override
    def logs(self, own: Mapping[str, float]) -> dict[str, float]:
        logs = super().logs(own) | {"kl": own["kl"]}
        if {"rewards/chosen", "rewards/rejected"} <= logs.keys():
            logs["rewards/margins"] = logs["rewards/chosen"] - logs["rewards/rejected"]
        return logs


class KTOTrainer(TaskTrainer, trl.KTOTrainer, hf.Trainer):
    """Takes what `trl.KTOTrainer` takes."""

    task_class = Kto

    @override
    def example(self, row: Any, number: int) -> Example:
        return dataclasses.replace(exchange(row["prompt_ids"], row["completion_ids"]), target=int(bool(row["label"])))

    @override
    def trial_class(self, *, streams: bool) -> type[TrlTrial]:
        return TrlKtoTrial
