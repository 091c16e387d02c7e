"""GRPO's training. Only the rollouts that have a gradient are computed, and all count in the denominator."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.data.batching.window import MicroBatch, Window
from truestep.engines.hardware import to_device
from truestep.errors import UsageError
from truestep.loop.context import Context, state_of
from truestep.loop.steps.planned import StepOptions
from truestep.tasks.frozen import FrozenModel
from truestep.tasks.grpo.losses import PolicyInputs, policy_loss
from truestep.tasks.grpo.rewards import Rewards, set_advantages
from truestep.tasks.inputs import REFERENCE, Models, TaskData
from truestep.tasks.rollouts.drawing import trainer_state
from truestep.tasks.rollouts.rollout import Rollout, RolloutExample, example_of
from truestep.tasks.rollouts.trial import RolloutTrial
from truestep.tasks.trial import own_logits


class GrpoTrial(RolloutTrial):
    def __init__(self, context: Context, models: Models, data: TaskData) -> None:
        if data.task.settings.num_generations_eval and data.eval is None and data.test is None:
            raise UsageError("--num_generations_eval needs evaluation data. Give that, or drop it.")
        self.rewards = Rewards(data.task.settings.resolved(), state_of(context))
        super().__init__(context, models, data)
        self.cuts_off = bool(self.settings.top_k or self.settings.top_p < 1)
        if self.settings.beta and data.train is not None:
            self.frozen = FrozenModel(self, models.frozen[REFERENCE])

    @override
    def samples(self) -> int:
        return self.settings.num_generations_eval if self.context.is_evaluating else self.settings.num_generations

    def _groups(self, rollouts: list[Rollout]) -> list[list[Rollout]]:
        return [rollouts[start : start + self.samples()] for start in range(0, len(rollouts), self.samples())]

    @override
    def score(self, rollouts: list[Rollout]) -> None:
        self.rewards.score(self._groups(rollouts), trainer_state(self))

    @override
    def compare(self, rollouts: list[Rollout]) -> None:
        set_advantages(self._groups(rollouts), self.settings.scale_rewards)
        if not self.context.is_evaluating and not any(rollout.advantage for rollout in rollouts):
            self.context.notice(
                "Warning: in some steps no completion's reward differs from the rest of its group's, so they teach "
                "nothing. If zero_advantage_ratio stays near 1, look at rollouts.jsonl and at the reward functions."
            )

    @override
    def examples_of(self, rollouts: list[Rollout]) -> list[RolloutExample]:
        if self.context.is_evaluating:
            return [example_of(rollout, rollout.reward is not None) for rollout in rollouts]
        settings, examples, total = self.settings, [], 0
        for rollout in rollouts:
            length = 0 if rollout.is_truncated and settings.mask_truncated_completions else rollout.length
            total += {"dapo": length, "grpo": 1, "dr_grpo": settings.max_completion_length}[settings.loss_type]
            if length and (rollout.advantage or settings.beta):
                examples.append(example_of(rollout, 0, 1 / length if settings.loss_type == "grpo" else 1.0))
        if not examples:  # the optimizer still steps, on a gradient of zeros
            first, last = rollouts[0].prompt_ids[-1:], rollouts[0].completion_ids[-1:]
            empty = Rollout(0, 0, 0, "", {}, first, completion_ids=last, is_drawn=[True], advantage=0.0)
            examples.append(example_of(empty, 0, 0.0))
        return [dataclasses.replace(examples[0], weight=total), *examples[1:]]

    @override
    def expects_shared_prefixes(self) -> bool:
        return True

    @override
    def step_options(self) -> StepOptions:
        """An evaluation runs no forward pass here, so on a sharded engine no rank may run a prefix's either."""
        options = super().step_options()
        return dataclasses.replace(options, planner=lambda plain: options.planner(plain) if plain.trains else plain)

    @override
    def collate(self, examples: list[Any]) -> Any:
        batch = super().collate(examples)
        if None in batch["rollouts"]:  # a start-up check's prompts
            return batch
        inputs = PolicyInputs.of(examples, cuts_off=self.cuts_off)
        return batch | {"policy": inputs, "floors": inputs.floors}

    @override
    def annotate_with_frozen(self, micro_batches: list[MicroBatch]) -> None:
        if self.frozen and not self.context.is_evaluating:
            path = self.frozen.path
            self.frozen.annotate(micro_batches, lambda batch: path.log_probabilities(batch | {"floors": None}))

    @override
    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        now = self.path.log_probabilities(batch)
        loss, figures = policy_loss(self.settings, now, batch.get("frozen"), batch["policy"])
        batch["results"] = now.detach(), figures
        return loss

    @override
    def update(self, window: Window) -> dict[str, float]:
        self.engine.update(window, self.loss)
        ranks = self.context.distributed.mesh.data
        batches = [each.batch for each in window.micro_batches if each.examples]
        if self.starts_round and self.settings.num_iterations > 1:
            self._keep_first_pass(batches)
        sums = sum((batch["results"][1].cpu().double() for batch in batches), torch.zeros(5, dtype=torch.float64))
        tokens, low, high, divergence, gap = ranks.sum(sums.tolist())
        drawn = sum(rollout.length for rollout in self.round) or 1
        metrics = {"clip_ratio": (low + high) / drawn, "clip_ratio_low": low / drawn}
        if tokens and self.frozen:
            metrics["kl"] = divergence / tokens
        if tokens and any(rollout.sampled for rollout in self.round):
            metrics["logprob_gap"] = gap / tokens
        return metrics

    def _keep_first_pass(self, batches: list[Any]) -> None:
        """The round's later steps compare with these log-probabilities, on whichever rank a rollout then lands."""
        own = {
            id(rollout): values.tolist()
            for batch in batches
            for rollout, values in zip(
                batch["rollouts"], batch["results"][0].split([each.length for each in batch["rollouts"]]), strict=True
            )
        }
        shares = self.context.distributed.mesh.data.allgather([own.get(id(rollout)) for rollout in self.round])
        for rollout, found in zip(self.round, zip(*shares, strict=True), strict=True):
            rollout.first_pass = next(filter(None, found), [])

    @override
    def evaluation_loss(self, model: nn.Module, batch: Any) -> float:
        """Minus the reward, so that the best checkpoint and early stopping go by that. The policy's loss is about 0."""
        return -sum(rollout.reward or 0.0 for rollout in batch["rollouts"])

    @override
    def metric_names(self) -> list[str]:
        return [*super().metric_names(), "reward", "reward_std", "zero_advantage_ratio", *self.rewards.functions]

    @override
    def own_loss(self, model: Any, example: Any) -> Tensor:
        given = to_device(PolicyInputs.of([example], cuts_off=self.cuts_off), model.device)
        reference = self.own_log_probabilities(self.frozen.own_logits(example), example, None) if self.frozen else None
        now = self.own_log_probabilities(own_logits(model, example), example, given.floors)
        if self.starts_round:
            example.rollout.first_pass = now.tolist()
        return policy_loss(self.settings, now, reference, given)[0]
