"""Training on pairs: each answer gets a reward, and the loss is a mean over pairs."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.data.batching.window import Window
from truestep.engines.losses import Losses, named_sums
from truestep.tasks.pairs.sequences import is_tie
from truestep.tasks.trial import ModelTrial

ROUNDING = 1e-5  # two rewards this close are a tie


class PairTrial(ModelTrial):
    # The names of four metrics: the share of pairs ranked right, the mean margin, and the two answers' rewards.
    figure_names: ClassVar[tuple[str, str, str, str]]
    has_dropout = False  # it would be noise between two answers, and between a model and its reference

    @abc.abstractmethod
    def compare(self, batch: Any) -> tuple[Losses, Tensor]:
        """The summed loss, or its named terms, and each pair's rewards as [pairs, 2]."""

    @override
    def collate(self, examples: list[Any]) -> Any:
        return super().collate(examples) | {"ties": torch.tensor(list(map(is_tie, examples)))}

    @override
    def loss(self, model: nn.Module, batch: Any) -> Losses:
        loss, rewards = self.compare(batch)
        batch["rewards"] = rewards.detach().double()
        return loss

    @override
    def train_step(self, window: Window) -> Mapping[str, float]:
        self.engine.update(window, self.loss)
        own = (_figures(each.batch).cpu() for each in window.micro_batches if each.examples)
        totals = self.context.distributed.mesh.data.sum(sum(own, torch.zeros(4, dtype=torch.float64)).tolist())
        return {name: total / window.examples for name, total in zip(self.figure_names, totals, strict=True)}

    @override
    def evaluate(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        terms = {name or "loss": term for name, term in named_sums(self.loss(model, batch)).items()}
        return terms | dict(zip(self.figure_names, _figures(batch), strict=True))

    @override
    def metric_names(self) -> list[str]:
        return [*self.loss_names(), *self.figure_names]


def _figures(batch: Any) -> Tensor:
    chosen, rejected = batch["rewards"].unbind(1)
    return torch.stack([chosen > rejected + ROUNDING, chosen - rejected, chosen, rejected]).sum(1)


def equal_on_ties(values: Tensor, batch: Any) -> Tensor:
    """Gives a pair of equal answers exactly equal values. Adam would make whole steps of their rounding."""
    return torch.where(batch["ties"][:, None], values[:, :1], values)
