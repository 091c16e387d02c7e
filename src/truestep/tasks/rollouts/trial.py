"""A step on the model's own completions: `prepare` draws them, and the usual stages train on them."""

import abc
import dataclasses
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.data.batching.window import MicroBatch, Window
from truestep.data.example import IGNORED, Example
from truestep.data.text.prompts import SEPARATOR
from truestep.engines.agreement import failing_together
from truestep.loop.context import Context, state_of
from truestep.loop.record.own_files import ROLLOUTS
from truestep.loop.steps.planned import StepOptions
from truestep.loop.steps.planner import Planner
from truestep.models.forward.next_token import NextTokenPath, chosen_from
from truestep.models.kinds import LANGUAGE_MODEL
from truestep.tasks.frozen import FrozenModel
from truestep.tasks.inputs import Models, TaskData
from truestep.tasks.rollouts.drawing import Drawer
from truestep.tasks.rollouts.log import RolloutLog
from truestep.tasks.rollouts.rollout import Rollout, RolloutExample, summary
from truestep.tasks.sft.trial import AnsweringTrial


class RolloutTrial(AnsweringTrial):
    """A *round* is one batch of prompts with its rollouts, and may be trained on in several steps."""

    model_kind, path_class = LANGUAGE_MODEL, NextTokenPath
    has_dropout = False  # the sampler has none
    path: NextTokenPath
    frozen: FrozenModel | None = None

    def __init__(self, context: Context, models: Models, data: TaskData) -> None:
        self.settings, state = data.task.settings.resolved(), state_of(context)
        super().__init__(context, models, data)
        self.path.rule = dataclasses.replace(self.path.rule, temperature=self.settings.temperature)
        recorded = state.description.setdefault("data", {})
        recorded |= {name: getattr(self.settings, name) for name in self.settings.defaults}
        models.identity.update(self.settings.recipe())
        self.drawer = Drawer(self, self.settings)
        self._log = RolloutLog(context.output_dir / ROLLOUTS, self.settings.max_rollouts_megabytes)
        state.folder.will_write += [ROLLOUTS] * bool(self.settings.max_rollouts_megabytes)
        self.round: list[Rollout] = []
        self._seconds = 0.0  # that this step took to draw and score its rollouts

    def samples(self) -> int:
        """The rollouts of each prompt."""
        return 1

    def score(self, rollouts: list[Rollout]) -> None:
        """Gives this rank's rollouts their rewards. It must need no other rank."""

    def compare(self, rollouts: list[Rollout]) -> None:
        """Gives all ranks' rollouts their advantages."""

    @abc.abstractmethod
    def examples_of(self, rollouts: list[Rollout]) -> list[RolloutExample]: ...

    @abc.abstractmethod
    def annotate_with_frozen(self, micro_batches: list[MicroBatch]) -> None:
        """Adds what the loss needs of the frozen model to a window's batches."""

    def update(self, window: Window) -> dict[str, float]:
        """Takes the optimizer's step, and returns the loss's own metrics."""
        self.engine.update(window, self.loss)
        return {}

    def own_log_probabilities(self, logits: Tensor, example: Example, floors: Tensor | None) -> Tensor:
        """For `verify`: those of the example's drawn tokens, from a model's own logits."""
        labels = torch.tensor(example.labels[1:], device=logits.device)  # type: ignore[index]
        drawn = labels != IGNORED
        return chosen_from(logits[:-1][drawn] / self.settings.temperature, labels[drawn], floors)

    @property
    def starts_round(self) -> bool:
        """Whether the step in progress draws new rollouts."""
        return self.context.step % self.data.task.steps_per_batch() == 0

    @override
    def prepare(self, examples: list[Any]) -> list[Any]:
        if self.context.is_evaluating:  # every evaluation has the same noise, so that only the model differs
            return self.examples_of(self._roll_out(examples, step=0))
        started = time.perf_counter()
        if self.starts_round:
            self.round = self._roll_out(examples, self.context.step + 1)
        self._seconds = time.perf_counter() - started
        return self.examples_of(self.round)

    def _roll_out(self, prompts: list[Example], step: int) -> list[Rollout]:
        ranks, samples = self.context.distributed, self.samples()  # no row is split in drawing
        own = self.drawer.draw(ranks.share(prompts), samples, step)
        with failing_together(ranks):
            self.score(own)
        shares = ranks.allgather([dataclasses.replace(rollout, columns={}) for rollout in own])
        places = (divmod(position, ranks.size) for position in range(len(prompts)))
        rollouts = [shares[rank][group * samples + sample] for group, rank in places for sample in range(samples)]
        self.compare(rollouts)
        return rollouts

    @override
    def train_step(self, window: Window) -> Mapping[str, float]:
        metrics = summary([rollout.figures() for rollout in self.round]) | self.update(window)
        lines = (rollout.line(window.step) for rollout in self.round if self.starts_round)
        state_of(self.context).folder.on_chief(lambda: self._log.add(window.step, lines))
        return metrics | {"rollout_seconds": self._seconds}

    @override
    def weight(self, example: Any) -> float:  # type: ignore[override]
        return example.weight

    @override
    def collate(self, examples: list[Any]) -> Any:
        return super().collate(examples) | {"rollouts": [getattr(each, "rollout", None) for each in examples]}

    def evaluation_loss(self, model: nn.Module, batch: Any) -> Tensor | float:
        return self.loss(model, batch)  # type: ignore[return-value]

    @override
    def evaluate(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        return {"loss": self.evaluation_loss(model, batch), "figures": [each.figures() for each in batch["rollouts"]]}

    @override
    def metrics(self, results: Mapping[str, Any]) -> Mapping[str, float]:
        return summary(results["figures"])

    @override
    def metric_names(self) -> list[str]:
        return [*self.loss_names(), "completion_length", "entropy", "truncated_ratio"]

    @override
    def state_dict(self) -> dict[str, Any]:
        """In the middle of a round, its rollouts: the weights that drew them are gone."""
        return {} if self.starts_round else {"round": list(map(dataclasses.asdict, self.round))}

    @override
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.round = [Rollout(**fields) for fields in state.get("round", ())]

    @override
    def describe_model(self, config: Any) -> None:
        """The prompts are joined to their completions as the model's earlier training left it."""
        if self.data.train is not None and self.settings.use_chat_template is False:
            self.tokenizer.init_kwargs.setdefault(SEPARATOR, "")  # by which others know not to use the template

    @override
    def longest_sequence(self) -> int:
        return min(super().longest_sequence() + self.settings.max_completion_length, self.data.max_length)

    @override
    def objection_to_sharing(self) -> str | None:
        return self.frozen.objection_to_sharing() if self.frozen else None

    @override
    def step_options(self) -> StepOptions:
        options = super().step_options()

        def planner(plain: Planner) -> Planner:
            return options.planner(dataclasses.replace(plain, annotate=self.annotate_with_frozen))

        return dataclasses.replace(options, planner=planner, repeats=self.data.task.steps_per_batch())
