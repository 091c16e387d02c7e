"""DPO's training. The reference scores every pair once, before the first step."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from typing_extensions import override

from truestep.checkpoint.codec import decode
from truestep.checkpoint.reader import Checkpoint
from truestep.data.batching.window import UNNAMED
from truestep.data.example import Example
from truestep.engines.losses import Losses
from truestep.loop.context import Context, state_of
from truestep.loop.steps.planned import PlannedSteps, StepOptions
from truestep.loop.steps.planner import Planner
from truestep.models.forward.check import Check
from truestep.models.forward.probe import choose_path
from truestep.models.kinds import LANGUAGE_MODEL
from truestep.tasks.dpo.losses import SFT, PairLoss
from truestep.tasks.dpo.path import AnswerPath, own_answers
from truestep.tasks.dpo.reference import Reference, Scores
from truestep.tasks.images import fit_to_images, sharing_images
from truestep.tasks.inputs import ORIGINAL, REFERENCE, Models, TaskData
from truestep.tasks.long_rows import fit_to_long_rows
from truestep.tasks.pairs.sequences import answer_length, sequences_of
from truestep.tasks.pairs.trial import PairTrial, equal_on_ties
from truestep.tasks.prefixes import TreePlanner, objection_to_sharing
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
        self.engine.cleanup.callback(self._drop_reference_path)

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
    def weight(self, example: Example) -> Any:
        return {UNNAMED: 1, SFT: answer_length(sequences_of(example)[0])} if SFT in self.pair_loss.names else 1

    @override
    def compare(self, batch: Any) -> tuple[Losses, Tensor]:
        reference = equal_on_ties(batch["reference"], batch) if self.reference else None
        own = equal_on_ties(self.path.answers(batch), batch)
        batch["answers"] = own.detach()
        return self.pair_loss(own, reference, batch["answer_lengths"])

    @override
    def metrics(self, results: Mapping[str, Any]) -> Mapping[str, float]:
        return {"loss": results["loss"] + results.get(SFT, 0)}

    @override
    def own_loss(self, model: Any, example: Example) -> Any:
        untrained = self.reference and functools.partial(own_logits, self._untrained, images=self.data.images)
        reference = own_answers(untrained, example) if untrained else None
        own = own_answers(functools.partial(own_logits, model, images=self.data.images), example)
        lengths = own.new_tensor([list(map(answer_length, sequences_of(example)))])
        return self.pair_loss(own, reference, lengths)[0]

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
        self._drop_reference_path()
        self._load_reference = self.models.frozen.get(REFERENCE, self.models.frozen.get(ORIGINAL))

    def _precompute_for_evaluation(self, steps: PlannedSteps, data: Any) -> None:
        if self.reference and (self.data.train is None or self.models.frozen):  # a script may bring new pairs
            self.reference.precompute(*steps.evaluation_stages(data), None, "evaluation")
            self._drop_reference_path()

    @functools.cached_property
    def _reference_path(self) -> tuple[AnswerPath, Check, bool]:
        """A separate reference's forward path, how it runs, and whether it can share prefixes."""
        assert self._load_reference is not None
        path = AnswerPath(self._load_reference(self.path.model), self.longest_sequence())
        check = dataclasses.replace(self.check_of(path.model), ranks=self.context.distributed.mesh.sequence)
        choose_path(path, check, packing=True)
        if self.data.images:
            fit_to_images(path, check, self.data.images)
        fit_to_long_rows(path, check, state_of(self.context), is_policy=False)
        return path, check, self.shares_prefixes and not objection_to_sharing(path, check)

    def _drop_reference_path(self) -> None:
        """Frees the reference, or leaves it as its script gave it."""
        if found := vars(self).pop("_reference_path", None):
            found[0].close()

    def _score(self, planner: Planner, pairs: list[Example]) -> Scores:
        model: Any = self.engine.model
        is_base = REFERENCE in self.models.frozen and not self._load_reference
        with self.check.quietly(), self.models.as_reference(model) if is_base else contextlib.nullcontext():
            path, run = self.path, self.check.run
            if self._load_reference:  # which is whole on each rank, and runs without the engine
                path, check, shares = self._reference_path
                run = check.run
                plain = vars(sharing_images(Planner(self, planner.limits, planner.ranks, False, trains=False), path))
                planner = TreePlanner(**plain, path=path, sums_tokens=False) if shares else Planner(**plain)
            for part, own in planner.forward_passes(pairs, path.collate):
                if own.run:
                    run(own.run)
                else:
                    yield part, run(functools.partial(path.answers, own.batch))
                self.engine.runtime.note_progress()
