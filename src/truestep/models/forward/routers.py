"""The balancing loss of a mixture of experts, as transformers computes it for one batch without padding."""

from collections.abc import Sequence

import torch
from torch import Tensor


def routing_counts(router_logits: Sequence[Tensor], mask: Tensor | None, chosen: int) -> Tensor:
    """[1, 2, experts]: over the layers' real tokens, how often each expert is chosen, and its summed probability."""
    total = router_logits[0].new_zeros((2, router_logits[0].shape[-1]), dtype=torch.float32)
    for logits in router_logits:  # [tokens, experts]
        probabilities = logits.flatten(0, -2).float().softmax(-1)
        picks = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(chosen).indices, 1)
        both = torch.stack([picks, probabilities])
        total = total + (both if mask is None else both * mask.reshape(-1, 1)).sum(1)
    return total[None]


def balancing_loss(counts: Tensor, chosen: int) -> Tensor:
    """The balancing loss of all the rows that `routing_counts` has given."""
    picks, probabilities = counts.sum(0)
    tokens = picks.sum() / chosen
    return (picks / tokens * (probabilities / tokens)).sum() * len(picks)
