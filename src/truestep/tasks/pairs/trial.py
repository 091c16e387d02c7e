"""Training on pairs: each answer gets a reward, and the loss is a mean over pairs."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.data.batching.window import Window
from truestep.tasks.pairs.sequences import is_tie
from truestep.tasks.trial import ModelTrial


class PairTrial(ModelTrial):
    # The names of four metrics: the share of pairs ranked right, the mean margin, and the two answers' rewards.
    figure_names: ClassVar[tuple[str, str, str, str]]
    has_dropout = False  # it would be noise between two answers, and between a model and its reference

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._step_figures: dict[int, Tensor] = {}  # by the id of a micro-batch's batch

    @abc.abstractmethod
    def compare(self, batch: Any) -> tuple[Tensor, Tensor]:
        """Each pair's loss, and its rewards as [pairs, 2]."""

    @override
    def collate(self, examples: list[Any]) -> Any:
        return super().collate(examples) | {"ties": torch.tensor(list(map(is_tie, examples)))}

    @override
    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        loss, self._step_figures[id(batch)] = self._sums(batch)
        return loss

    @override
    def train_step(self, window: Window) -> Mapping[str, float]:
        self._step_figures.clear()
        self.engine.update(window, self.loss)
        own = [self._step_figures.get(id(each.batch)) for each in window.micro_batches if each.examples]
        sums = sum((figures.cpu() for figures in own if figures is not None), torch.zeros(4, dtype=torch.float64))
        totals = self.context.distributed.mesh.data.sum(sums.tolist())
        return {name: total / window.examples for name, total in zip(self.figure_names, totals, strict=True)}

    @override
    def evaluate(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        loss, figures = self._sums(batch)
        return {"loss": loss, **dict(zip(self.figure_names, figures, strict=True))}

    @override
    def metric_names(self) -> list[str]:
        return [*self.loss_names(), *self.figure_names]

    def _sums(self, batch: Any) -> tuple[Tensor, Tensor]:
        losses, rewards = self.compare(batch)
        chosen, rejected = rewards.detach().double().unbind(1)
        return losses.sum().float(), torch.stack([chosen > rejected, chosen - rejected, chosen, rejected]).sum(1)


def equal_on_ties(values: Tensor, batch: Any) -> Tensor:
    """Gives a pair of equal answers exactly equal values. Adam would make whole steps of their rounding."""
    return torch.where(batch["ties"][:, None], values[:, :1], values)
