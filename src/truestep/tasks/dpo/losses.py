"""The losses on a pair, with TRL's names and meanings."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


@dataclass(frozen=True)
class PairLoss:
    loss_type: str
    beta: float
    simpo_gamma: float = 0.0

    def __call__(self, own: Tensor, reference: Tensor | None, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair's loss and rewards, from its answers' log-probabilities and lengths, which are [pairs, 2]."""
        gains = own if reference is None else own - reference
        means = gains / lengths.clamp(min=1)
        rewards = self.beta * (means if reference is None else gains)
        match self.loss_type:
            case "ipo":
                return (_margin(means) - 1 / (2 * self.beta)).square(), rewards
            case "hinge":
                return torch.relu(1 - _margin(rewards)), rewards
            case "orpo":
                log_odds = means - torch.log(-torch.expm1(means.clamp(max=-1e-12)))  # finite for a sure answer too
                return -means[:, 0] - self.beta * logsigmoid(_margin(log_odds)), rewards
            case "sigmoid" | "simpo":
                return -logsigmoid(_margin(rewards) - self.simpo_gamma), rewards
        raise NotImplementedError(self.loss_type)


def _margin(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]
