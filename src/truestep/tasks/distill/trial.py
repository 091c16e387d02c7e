"""Distillation's training. The teacher's hidden states are kept for a step, and its logits for a chunk of tokens."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.data.batching.window import MicroBatch
from truestep.data.example import IGNORED
from truestep.loop.context import Context
from truestep.models.loading import vocabulary_size
from truestep.tasks.frozen import FrozenModel
from truestep.tasks.inputs import TEACHER, Models, TaskData
from truestep.tasks.rollouts.rollout import Rollout, RolloutExample, example_of
from truestep.tasks.rollouts.trial import RolloutTrial
from truestep.tasks.trial import own_logits


class DistillTrial(RolloutTrial):
    frozen: FrozenModel

    def __init__(self, context: Context, models: Models, data: TaskData) -> None:
        super().__init__(context, models, data)
        self.path.rule = dataclasses.replace(self.path.rule, teacher_share=self.settings.beta)
        self.frozen = FrozenModel(self, models.frozen[TEACHER])
        self._vocabulary = vocabulary_size(self.path.model.config)  # the teacher's head may have more spare rows

    @override
    def examples_of(self, rollouts: list[Rollout]) -> list[RolloutExample]:
        return [example_of(rollout, rollout.length) for rollout in rollouts]

    @override
    def annotate_with_frozen(self, micro_batches: list[MicroBatch]) -> None:
        if (teacher := self.frozen.path).shortcut != "own":
            self.frozen.annotate(micro_batches, lambda batch: teacher.hidden_states(batch)[batch["labelled"]])

    @override
    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        teacher = self._teachers_log_probabilities(batch)
        if self.path.shortcut == "own":
            return self._whole_divergence(self.path.logits(batch), teacher(slice(None)))
        return self.path.divergence(batch, teacher)

    def _teachers_log_probabilities(self, batch: Any) -> Callable[[slice], Tensor]:
        path = self.frozen.path
        with torch.no_grad():
            whole = path.logits(batch) if path.shortcut == "own" else None

        @torch.no_grad()
        def of_rows(rows: slice) -> Tensor:
            if whole is not None:
                return self._normalised(whole[rows])
            head = path.model.get_output_embeddings()  # CUDA's autocast leaves a LayerNorm's output in fp32
            return self._normalised(path.rule.apply_(head(batch["frozen"][rows].to(head.weight.dtype)).float()))

        return of_rows

    def _normalised(self, logits: Tensor) -> Tensor:
        logits, temperature = logits[:, : self._vocabulary], self.settings.temperature
        return (logits if temperature == 1 else logits / temperature).log_softmax(-1)

    def _whole_divergence(self, logits: Tensor, teacher: Tensor) -> Tensor:
        def divergence(of: Tensor, to: Tensor) -> Tensor:
            return nn.functional.kl_div(to, of, reduction="sum", log_target=True)

        own, share = self._normalised(logits), self.settings.beta
        if share in (0, 1):
            return divergence(own, teacher) if share else divergence(teacher, own)
        mixture = torch.logaddexp(own + own.new_tensor(1 - share).log(), teacher + own.new_tensor(share).log())
        return share * divergence(teacher, mixture) + (1 - share) * divergence(own, mixture)

    @override
    def own_loss(self, model: Any, example: Any) -> Tensor:
        is_drawn = torch.tensor(example.labels[1:] != IGNORED, device=model.device)
        teacher = self._normalised(self.frozen.own_logits(example)[:-1][is_drawn])
        return self._whole_divergence(own_logits(model, example)[:-1][is_drawn], teacher)
