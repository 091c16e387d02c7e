"""KTO's training. Its KL term is estimated over the whole step, and so is the same on every layout."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.data.batching.window import UNNAMED, Window
from truestep.data.example import IGNORED, Example
from truestep.loop.context import Context, state_of
from truestep.loop.steps.planned import EVALUATION_WINDOW, StepOptions
from truestep.models.kinds import LANGUAGE_MODEL
from truestep.tasks.dpo.path import AnswerPath, own_answers
from truestep.tasks.frozen import FrozenModel
from truestep.tasks.inputs import REFERENCE, Models, TaskData
from truestep.tasks.kto import prompt_digest
from truestep.tasks.pairs.sequences import joined, sequences_of
from truestep.tasks.sft.trial import AnsweringTrial
from truestep.tasks.trial import own_logits

_CHOSEN, _REJECTED = "chosen_reward", "rejected_reward"  # the mean rewards of desirable and undesirable answers


class KtoTrial(AnsweringTrial):
    model_kind, path_class = LANGUAGE_MODEL, AnswerPath
    has_dropout = False  # it would be noise between a model and its reference
    path: AnswerPath

    def __init__(self, context: Context, models: Models, data: TaskData) -> None:
        super().__init__(context, models, data)
        self.settings = data.task.settings.resolved()
        state_of(context).description.setdefault("data", {}).update(self.settings)
        models.identity.update(self.settings)
        self.frozen, self._policy = FrozenModel(self, models.frozen[REFERENCE]), FrozenModel(self, None, as_it_is=True)

    @override
    def prepare(self, examples: list[Any]) -> list[Any]:
        """Gives each example the reference's log-probability of its answer, and the batch's KL term."""
        own, kl = list(map(self._cut, examples)), 0.0
        if self.settings["loss_type"] == "kto":  # the divergence is taken on answers to other prompts
            others = list(map(self._cut, map(_with_answer_of, examples, self.donors(examples))))
            reference = self._answers(self.frozen, list(map(joined, zip(own, others, strict=True))))
            kl = max((self._answers(self._policy, others)[:, 0] - reference[:, 1]).mean(), 0.0)
        else:
            reference = self._answers(self.frozen, own)
        extras = ({"reference": np.array([value, kl])} for value in reference[:, 0])
        return [dataclasses.replace(each, extras=next(extras)) for each in own]

    def donors(self, examples: list[Example]) -> list[Example]:
        """For each example, the nearest one before it with another prompt. A pair's two answers are neighbours."""
        prompts, donors = list(map(prompt_digest, examples)), []
        for row, own in enumerate(prompts):
            earlier = (other for other in range(row - 1, row - len(prompts), -1) if prompts[other] != own)
            donors.append(examples[next(earlier, row - 1)])
        return donors

    def _cut(self, example: Example) -> Example:
        ids, labels, most = example.input_ids, example.labels, self.data.max_length
        return dataclasses.replace(example, input_ids=ids[:most], labels=labels[:most])  # type: ignore[index]

    def _answers(self, model: FrozenModel, examples: list[Example]) -> np.ndarray:
        """The log-probabilities of all ranks' answers, as [examples, answers]."""
        passes = self.planner.forward_passes(examples, model.path.collate)
        model.annotate([each for _, each in passes], model.path.answers)
        values = np.zeros((len(examples), len(sequences_of(examples[0]))))
        for positions, each in passes:
            if each.examples:
                values[positions] = each.batch["frozen"].cpu().numpy()
        return np.reshape(self.planner.ranks.sum(values.flatten().tolist()), values.shape)

    @override
    def weight(self, example: Example) -> Any:
        return {UNNAMED: 1, _CHOSEN: example.target, _REJECTED: not example.target}

    @override
    def collate(self, examples: list[Any]) -> Any:
        batch = super().collate(examples) | {"is_desirable": torch.tensor([bool(each.target) for each in examples])}
        return batch | {"reference": torch.from_numpy(np.stack([each.extras["reference"] for each in examples]))}

    @override
    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        own, (reference, kl) = self.path.answers(batch)[:, 0], batch["reference"].unbind(1)
        batch["answers"], batch["rewards"] = own.detach(), self.settings["beta"] * (own.detach() - reference)
        return self._loss(own - reference - kl, batch["is_desirable"])

    def _loss(self, gains: Tensor, is_desirable: Tensor) -> Tensor:
        margins = self.settings["beta"] * gains
        good, bad = self.settings["desirable_weight"], self.settings["undesirable_weight"]
        return torch.where(is_desirable, good * (-margins).sigmoid(), bad * margins.sigmoid()).sum().float()

    @override
    def own_loss(self, model: Any, example: Example) -> Tensor:
        gain = own_answers(partial(own_logits, model), example) - own_answers(self.frozen.own_logits, example)
        return self._loss(gain - example.extras["reference"][1], gain.new_tensor(example.target).bool())

    @override
    def train_step(self, window: Window) -> Mapping[str, float]:
        self.engine.update(window, self.loss)
        own = (_figures(each.batch).cpu() for each in window.micro_batches if each.examples)
        *rewards, kl = self.planner.ranks.sum(sum(own, torch.zeros(3, dtype=torch.float64)).tolist())
        named = zip((_CHOSEN, _REJECTED), rewards, strict=True)
        means = {name: total / window.weights[name] for name, total in named if window.weights[name]}
        return means | {"kl": kl / window.examples}

    @override
    def evaluate(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        return {"loss": self.loss(model, batch)} | dict(zip((_CHOSEN, _REJECTED, "kl"), _figures(batch), strict=True))

    @override
    def metrics(self, results: Mapping[str, Any]) -> Mapping[str, float]:
        return {"reward_margin": results[_CHOSEN] - results[_REJECTED]}

    @override
    def metric_names(self) -> list[str]:
        return [*self.loss_names(), _CHOSEN, _REJECTED, "reward_margin", "kl"]

    @override
    def longest_sequence(self) -> int:
        return min(2 * super().longest_sequence(), self.data.max_length)  # one prompt with another's answer

    @override
    def expects_shared_prefixes(self) -> bool:
        return True

    @override
    def objection_to_sharing(self) -> str | None:
        return self.frozen.objection_to_sharing()

    @override
    def step_options(self) -> StepOptions:
        return dataclasses.replace(super().step_options(), evaluation_batch=EVALUATION_WINDOW)


def _with_answer_of(example: Example, other: Example) -> Example:
    prompt, start = (int(np.argmax(each.labels != IGNORED)) for each in (example, other))
    ids = np.concatenate([example.input_ids[:prompt], other.input_ids[start:]])
    return Example(ids, np.concatenate([np.full(prompt, IGNORED), other.labels[start:]]))  # type: ignore[index]


def _figures(batch: Any) -> Tensor:
    """The sums of the desirable answers' rewards, of the others', and of the KL term."""
    rewards, is_desirable = batch["rewards"], batch["is_desirable"]
    return torch.stack([rewards * is_desirable, rewards * ~is_desirable, batch["reference"][:, 1]]).sum(1)
