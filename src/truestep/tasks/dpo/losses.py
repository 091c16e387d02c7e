"""The losses on a pair, with TRL's names and meanings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from truestep.data.batching.window import UNNAMED

SFT = "sft"  # the one loss that is a mean over the chosen answers' tokens, and so a term with a weight of its own


@dataclass(frozen=True)
class PairLoss:
    loss_type: str | Sequence[str]
    beta: float
    loss_weights: Sequence[float] = ()
    simpo_gamma: float = 0.0
    label_smoothing: float = 0.0
    discopop_tau: float = 0.0

    @property
    def names(self) -> Sequence[str]:
        return [self.loss_type] if isinstance(self.loss_type, str) else self.loss_type

    def __call__(self, own: Tensor, reference: Tensor | None, lengths: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The summed terms and each pair's rewards, from the answers' log-probabilities and lengths, all [pairs, 2]."""
        gains = own if reference is None else own - reference
        means = gains / lengths.clamp(min=1)
        rewards, terms = self.beta * (means if reference is None else gains), {UNNAMED: own.new_zeros(())}
        for name, weight in zip(self.names, self.loss_weights or [1] * len(self.names), strict=True):
            term, losses = (SFT, -own[:, 0]) if name == SFT else (UNNAMED, self._of_pairs(name, rewards, means))
            terms[term] = terms.get(term, 0) + weight * losses.sum()
        return {name: term.float() for name, term in terms.items()}, rewards

    def _of_pairs(self, name: str, rewards: Tensor, means: Tensor) -> Tensor:
        (chosen, rejected), margin, flipped = rewards.unbind(1), _margin(rewards), self.label_smoothing
        right, wrong = logsigmoid(margin), logsigmoid(-margin)  # the log-probabilities of the two rankings
        match name:
            case "sigmoid":
                return -right
            case "simpo":
                return -logsigmoid(margin - self.simpo_gamma)
            case "sigmoid_norm":
                return -logsigmoid(self.beta * _margin(means))
            case "ipo":
                return (_margin(means) - 1 / (2 * self.beta)).square()
            case "hinge":
                return torch.relu(1 - margin)
            case "orpo":
                log_odds = means - torch.log(-torch.expm1(means.clamp(max=-1e-12)))  # finite for a sure answer too
                return -means[:, 0] - self.beta * logsigmoid(_margin(log_odds))
            case "robust":
                return (flipped * wrong - (1 - flipped) * right) / (1 - 2 * flipped)
            case "exo_pair":
                return right.exp() * (right - math.log1p(-flipped)) + wrong.exp() * (wrong - math.log(flipped))
            case "udpo":
                odds = margin.new_tensor(flipped / (1 - flipped))
                return torch.logaddexp(right, wrong + odds.log()) * (odds.sqrt() + 1) / (odds.sqrt() - 1)
            case "nca_pair":
                return -logsigmoid(chosen) - logsigmoid(-rewards).mean(1)
            case "bco_pair":
                return -logsigmoid(chosen) - logsigmoid(-rejected)
            case "sppo_hard":
                return ((chosen - 0.5).square() + (rejected + 0.5).square()) / self.beta**2
            case "apo_zero":
                return (-chosen).sigmoid() + rejected.sigmoid()
            case "apo_down":
                return chosen.sigmoid() + wrong.exp()
            case "discopop":
                return torch.lerp(-right, (-margin).exp(), (margin / self.discopop_tau).sigmoid())
        raise NotImplementedError(name)


def _margin(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]
