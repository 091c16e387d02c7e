"""For a task that trains on its own rollouts: every run of `verify` trains on those of the requested run.

One flipped token would otherwise change all that follows it. Each run still draws its own, so they can be compared.
"""

import pickle
from pathlib import Path
from typing import Any

import torch

from truestep.engines.hardware import to_device
from truestep.tasks.rollouts.rollout import Rollout
from truestep.tasks.trial import own_logits


class Replay:
    def __init__(self, trial: Any, root: Path, *, records: bool) -> None:
        """`root` is private to this command, so its pickles are ours."""
        self._trial, self._root, self._records, self._draw = trial, root, records, trial.drawer.draw
        self._differs: list[bool] = []
        trial.drawer.draw = self._replayed
        # An evaluation scores the rollouts' own tokens, which shows the weights where a reward would not.
        trial.evaluate = lambda model, batch: {"loss": -trial.path.log_probabilities(batch).sum()}
        trial.metrics = lambda results: {}

    @property
    def share_differing(self) -> float:
        return sum(self._differs) / len(self._differs)

    def make_plain(self) -> None:
        """For the reference: transformers draws the rollouts, and `own_loss` runs any frozen model."""
        trial = self._trial
        trial.drawer.policy.uses_slots = False
        trial.annotate_with_frozen = lambda micro_batches: None

    def score_tokens(self) -> None:
        """From here on, `own_loss` is what an evaluation sums."""
        trial = self._trial

        def own_loss(model: Any, example: Any) -> torch.Tensor:
            floors = to_device(type(trial).collate(trial, [example]).get("floors"), model.device)
            return -trial.own_log_probabilities(own_logits(model, example), example, floors).sum()

        trial.own_loss = own_loss

    def _replayed(self, prompts: Any, samples: int, step: int) -> list[Rollout]:
        own = self._draw(prompts, samples, step)
        if self._records:
            for rollout in own:
                (self._root / f"rollout-{rollout.key}").write_bytes(pickle.dumps(rollout))
            return own
        recorded = [pickle.loads((self._root / f"rollout-{rollout.key}").read_bytes()) for rollout in own]
        self._differs += [one.completion_ids != other.completion_ids for one, other in zip(own, recorded, strict=True)]
        return recorded
