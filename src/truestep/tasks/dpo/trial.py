"""DPO's training. The reference scores every pair once, before the first step."""

import contextlib
import copy
import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.checkpoint.codec import decode
from truestep.checkpoint.reader import Checkpoint
from truestep.data.batching.window import Role
from truestep.data.example import Example
from truestep.loop.context import Context, state_of
from truestep.loop.steps.planned import PlannedSteps, StepOptions
from truestep.loop.steps.planner import Planner
from truestep.models.forward.check import Check
from truestep.models.forward.probe import choose_path
from truestep.models.kinds import LANGUAGE_MODEL
from truestep.tasks.dpo.losses import PairLoss
from truestep.tasks.dpo.path import AnswerPath
from truestep.tasks.dpo.reference import Reference, Scores
from truestep.tasks.inputs import REFERENCE, Models, TaskData
from truestep.tasks.pairs.sequences import answer_length, sequences_of
from truestep.tasks.pairs.trial import PairTrial, equal_on_ties
from truestep.tasks.sft.trial import AnsweringTrial
from truestep.tasks.trial import own_logits


class DpoTrial(PairTrial, AnsweringTrial):
    model_kind, path_class = LANGUAGE_MODEL, AnswerPath
    figure_names = ("reward_accuracy", "reward_margin", "chosen_reward", "rejected_reward")
    path: AnswerPath

    def __init__(self, context: Context, models: Models, data: TaskData) -> None:
        super().__init__(context, models, data)
        state, settings = state_of(context), data.task.settings.resolved()
        state.description.setdefault("data", {}).update(settings)
        models.identity.update(settings)
        self.pair_loss = PairLoss(**settings)
        key = models.cache_key and (lambda: [models.cache_key(), self.shares_prefixes])  # type: ignore[misc]
        self.reference = Reference(state, self._score, key) if data.task.needs_reference() else None
        self._load_reference = models.frozen.get(REFERENCE)  # without it, the policy is its own reference

    @override
    def step_options(self) -> StepOptions:
        hooks: dict[str, Any] = {
            "before_weights_load": self._precompute_for_run,
            "before_evaluation": self._precompute_for_evaluation,
        }
        return dataclasses.replace(super().step_options(), **hooks if self.reference else {})

    @override
    def collate(self, examples: list[Any]) -> Any:
        return super().collate(examples) | {"reference": self.reference and self.reference.of(examples)}

    @override
    def compare(self, batch: Any) -> tuple[Tensor, Tensor]:
        reference = equal_on_ties(batch["reference"], batch) if self.reference else None
        return self.pair_loss(equal_on_ties(self.path.answers(batch), batch), reference, batch["answer_lengths"])

    @override
    def own_loss(self, model: Any, example: Example) -> Tensor:
        reference = _own_answers(self._untrained, example) if self.reference else None
        own = _own_answers(model, example)
        lengths = own.new_tensor([list(map(answer_length, sequences_of(example)))])
        return self.pair_loss(own, reference, lengths)[0].sum().float()

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"reference": self.reference.table} if self.reference else {}

    @functools.cached_property
    def _untrained(self) -> nn.Module:
        """The reference model for `verify`, which must not trust the kept values. It asks before any step."""
        if self._load_reference:
            return self._load_reference(self.path.model)
        return copy.deepcopy(self.engine.model).requires_grad_(False)

    def _precompute_for_run(self, steps: PlannedSteps, stored: Checkpoint | None) -> None:
        """Scores all of the run's pairs now, before training or a checkpoint changes the policy's weights."""
        assert self.reference is not None
        if stored:
            self.reference.add(decode(stored.state["source"])["trial"]["reference"])
        if (evaluated := self.eval_data()) is not None:
            self.reference.precompute(*steps.evaluation_stages(evaluated), None, "evaluation")
        self.reference.precompute(steps.examples, steps.planner, self.context.total_steps, "training")
        if self.data.test is not None:
            self.reference.precompute(*steps.evaluation_stages(self.data.test), None, "test")
        vars(self).pop("_reference_path", None)

    def _precompute_for_evaluation(self, steps: PlannedSteps, data: Any) -> None:
        if self.reference and self.data.train is None:
            self.reference.precompute(*steps.evaluation_stages(data), None, "evaluation")
            vars(self).pop("_reference_path", None)

    @functools.cached_property
    def _reference_path(self) -> AnswerPath:
        """The forward path of a separate reference model. It is dropped as soon as the pairs are scored."""
        assert self._load_reference is not None
        path, own = AnswerPath(self._load_reference(self.path.model), self.longest_sequence()), self.check
        choose_path(path, Check(path.model, own.compiler, own.device, own.dtype, own.notify), packing=True)
        return path

    def _score(self, planner: Planner, pairs: list[Example]) -> Scores:
        model: Any = self.engine.model
        is_base = REFERENCE in self.models.frozen and not self._load_reference
        with self.check.quietly(), model.disable_adapter() if is_base else contextlib.nullcontext():
            if self._load_reference:
                plain = Planner(self, planner.limits, planner.ranks, lockstep=False, trains=False)
                for part, own in plain.forward_passes(pairs, self._reference_path.collate):
                    yield part, self._reference_path.answers(own.batch)
                return
            for part, own in planner.forward_passes(pairs, self.path.collate):
                if own.role == Role.OPENS:
                    self.engine.open_prefix(own)
                else:
                    yield part, self.check.run(functools.partial(self.path.answers, own.batch))


def _own_answers(model: Any, pair: Example) -> Tensor:
    """The log-probabilities of a pair's two answers through the model's own forward, as [1, 2]."""

    def answer(sequence: Example) -> Tensor:
        logits = own_logits(model, sequence)[:-1]
        labels = logits.new_tensor(sequence.labels[1:]).long()  # type: ignore[index]
        return -nn.functional.cross_entropy(logits, labels, reduction="none").double().sum()

    return torch.stack(list(map(answer, sequences_of(pair))))[None]
