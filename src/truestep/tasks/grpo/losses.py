"""GRPO's loss on the drawn tokens of some rollouts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.tasks.rollouts.rollout import RolloutExample


class PolicyInputs(NamedTuple):
    """What the loss needs besides the models' log-probabilities. All but `lengths` are [drawn tokens]."""

    lengths: Tensor  # [rollouts]
    owners: Tensor  # each token's rollout
    advantages: Tensor
    factors: Tensor
    first_pass: Tensor | None  # None in a round's first step
    sampled: Tensor | None
    floors: Tensor | None
    log_masses: Tensor | None

    @classmethod
    def of(cls, examples: Sequence[RolloutExample], *, cuts_off: bool) -> "PolicyInputs":
        rollouts = [example.rollout for example in examples]
        lengths = torch.tensor([rollout.length for rollout in rollouts])
        owners = torch.repeat_interleave(lengths)

        def joined(name: str) -> Tensor | None:
            values = [value for rollout in rollouts for value in getattr(rollout, name)]
            return torch.tensor(values) if values else None

        advantages = torch.tensor([rollout.advantage for rollout in rollouts])[owners]
        factors = torch.tensor([example.factor for example in examples])[owners]
        floors, log_masses = (joined(name) if cuts_off else None for name in ("floors", "log_masses"))
        return cls(lengths, owners, advantages, factors, joined("first_pass"), joined("sampled"), floors, log_masses)

    def sums(self, values: Tensor) -> Tensor:
        """Gives each token the sum of its rollout's values."""
        return values.new_zeros(len(self.lengths)).index_add(0, self.owners, values)[self.owners]


def policy_loss(settings: Any, now: Tensor, reference: Tensor | None, given: PolicyInputs) -> tuple[Tensor, Tensor]:
    """The summed loss of the log-probabilities `now`, and five sums for metrics.

    Those count the tokens, the ones that are clipped low and high, the KL divergence and the sampler's gap.
    """
    before = now.detach() if given.first_pass is None else given.first_pass
    log_ratios = now - before
    if settings.importance_sampling_level == "sequence":
        ratios = (given.sums(log_ratios) / given.lengths[given.owners]).exp()
    else:
        ratios = log_ratios.exp()
    gains = ratios * given.advantages
    clipped_gains = ratios.clamp(1 - settings.epsilon, 1 + settings.epsilon_high) * given.advantages
    losses, divergences = -torch.minimum(gains, clipped_gains), torch.zeros_like(before)
    gaps = torch.zeros_like(before) if given.sampled is None else before - given.sampled
    if settings.rollout_func and given.sampled is not None:
        losses = losses * _correction(settings, gaps, given)
    if reference is not None:  # Schulman's estimate of the KL divergence, weighted for tokens of an earlier step
        # The reference is not cut off. It is scaled as the policy was, so the two compare as whole distributions.
        reference = reference if given.log_masses is None else reference - given.log_masses
        divergences = ((reference - now).expm1() - (reference - now)) * log_ratios.exp()
        losses = losses + settings.beta * divergences
    low, high = ((clipped_gains < gains) & side for side in (given.advantages < 0, given.advantages > 0))
    figures = torch.stack([torch.ones_like(before), low, high, divergences.detach(), gaps.abs()])
    return (losses * given.factors).sum(), (figures * (given.factors > 0)).sum(1)


def _correction(settings: Any, gaps: Tensor, given: PolicyInputs) -> Tensor:
    """The importance weights of tokens that another sampler drew."""
    level, _, action = settings.vllm_importance_sampling_mode.partition("_")
    weights, most = (
        (given.sums(gaps) if level == "sequence" else gaps).exp(),
        settings.vllm_importance_sampling_clip_max,
    )
    return weights.clamp(max=most) if action == "truncate" else weights.masked_fill(weights > most, 0)
