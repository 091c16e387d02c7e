"""A reward model's training, on the Bradley-Terry loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from typing_extensions import override

from truestep.data.example import Example
from truestep.models.forward.pooled import PooledPath
from truestep.models.kinds import CLASSIFIER
from truestep.tasks.pairs.sequences import sequences_of
from truestep.tasks.pairs.trial import PairTrial, equal_on_ties
from truestep.tasks.reward import LABELS
from truestep.tasks.trial import own_logits, set_padding


class RewardPath(PooledPath):
    @override
    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        sequences = [sequence for example in examples for sequence in sequences_of(example)]
        return super().collate(sequences) | {"examples": len(examples)}

    @override
    def logits(self, batch: dict[str, Any]) -> Tensor:
        """The reward of each sequence, as [examples, sequences]."""
        return super().logits(batch).view(batch["examples"], -1)


class RewardTrial(PairTrial):
    model_kind, path_class = CLASSIFIER, RewardPath
    figure_names = ("accuracy", "margin", "chosen_reward", "rejected_reward")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._centring = self.data.task.settings.center_rewards_coefficient or 0
        self.models.identity.update({"center_rewards_coefficient": self._centring or None})

    @override
    def describe_model(self, config: Any) -> None:
        config.id2label, config.label2id = dict(LABELS), {name: index for index, name in LABELS.items()}
        config.problem_type = "regression"  # or transformers' pipeline would apply a sigmoid
        set_padding(config, self.tokenizer, as_formerly=self.data.task.has_former_defaults)

    @override
    def collate(self, examples: list[Any]) -> Any:
        return super().collate(examples) | {"margins": torch.tensor([each.target or 0.0 for each in examples])}

    @override
    def compare(self, batch: Any) -> tuple[Tensor, Tensor]:
        rewards = equal_on_ties(self.path.logits(batch), batch)
        return self._loss(rewards[:, 0], rewards[:, 1], batch["margins"]), rewards

    @override
    def own_loss(self, model: Any, example: Example) -> Tensor:
        chosen, rejected = (own_logits(model, sequence)[0] for sequence in sequences_of(example))
        return self._loss(chosen, rejected, example.target or 0)

    def _loss(self, chosen: Tensor, rejected: Tensor, margins: Tensor | float) -> Tensor:
        off_centre = self._centring * (chosen + rejected).square()
        return (off_centre - logsigmoid(chosen - rejected - margins)).sum()
