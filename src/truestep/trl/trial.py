"""A built-in task's trial under a script's trainer: on that trainer's engine, and with TRL's logs."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.data.batching.window import MicroBatch, Window
from truestep.engines.base import Engine
from truestep.hf.steps import identity_of, tell, trainers_step
from truestep.loop.context import Context, state_of
from truestep.loop.steps.planned import StepOptions
from truestep.loop.steps.planner import Planner
from truestep.models.forward.check import Check
from truestep.models.forward.dropout import use_example_dropout, use_torch_dropout
from truestep.models.forward.neftune import noisy_embeddings
from truestep.models.forward.padded.loss import computing_dtype
from truestep.patching import patched
from truestep.tasks.inputs import Models, TaskData
from truestep.tasks.trial import ModelTrial
from truestep.trl import internals


class Means:
    """Means over all ranks' micro-batches. A name that starts with min_ or max_ keeps that extreme instead."""

    def __init__(self) -> None:
        self._parts: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)

    def add(self, name: str, values: Tensor, weights: Tensor | None = None) -> None:
        values = values.double()
        if extreme := {"min_": torch.min, "max_": torch.max}.get(name[:4]):
            values = extreme(values)
        weights = torch.ones_like(values) if weights is None else weights.double()
        self._parts[name].append(((values * weights).sum().item(), weights.sum().item()))

    def over(self, ranks: Any) -> dict[str, float]:
        """Returns the results, and starts afresh."""
        shares, results = ranks.allgather(dict(self._parts)), {}
        self._parts.clear()
        for name in dict.fromkeys(name for share in shares for name in share):
            totals, weights = zip(*(part for share in shares for part in share.get(name, ())), strict=True)
            if extreme := {"min_": min, "max_": max}.get(name[:4]):
                results[name] = extreme(totals)
            elif sum(weights):
                results[name] = sum(totals) / sum(weights)
        return results


class TrlTrial(ModelTrial):
    """Comes before a task's trial among the bases. Outside a step the model is as the script gave it, for callbacks."""

    measures_tokens = True  # the logs need the head's `token_figures`

    def __init__(self, trainer: Any, context: Context, models: Models, data: TaskData, stream: Any) -> None:
        """With a `stream` of training examples, `data.train` is only its start."""
        self.trainer, self._stream, self.means, self.inputs_seen = trainer, stream, Means(), 0
        self._plain = contextlib.ExitStack()
        super().__init__(context, models, data)
        self.packs = self.path.shape.packed
        state_of(context).description["shares_prefixes"] = self.shares_prefixes
        self.engine.cleanup.callback(self.path.close)
        self.engine.cleanup.push(self._plain)
        self._plain.enter_context(self.path.plain())

    def measure(self, batch: Any) -> None:
        """Adds a micro-batch's figures to `means`."""

    def logs(self, own: Mapping[str, float]) -> dict[str, float]:
        """TRL's metrics of a step or an evaluation. `own` are the task's."""
        return self.means.over(self.context.distributed.mesh.data)

    def tokens_in(self, window: Window) -> int:
        return window.tokens

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Puts the model on its forward path."""
        self._plain.close()
        try:
            yield
        finally:
            self._plain.enter_context(self.path.plain())

    def report(self, own: Mapping[str, float], *, trains: bool) -> None:
        internals.add_metrics(self.trainer, self.logs(own) | {"num_tokens": self.trainer.tokens_seen}, trains=trains)

    @override
    def train_step(self, window: Window) -> Mapping[str, float]:
        with trainers_step(self.trainer), patched(self.path, "measures", self.measures_tokens):
            metrics = super().train_step(window) or {}
        for each in window.micro_batches:
            if not each.batch["is_filler"]:
                self.measure(each.batch)
        self.inputs_seen = self.tokens_in(window)
        self.trainer.tokens_seen += self.inputs_seen
        self.report(metrics, trains=True)
        return metrics

    @override
    def evaluate(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        with patched(self.path, "measures", self.measures_tokens):
            results = super().evaluate(model, batch)
        if not batch.get("is_filler"):
            self.measure(batch)
        tell(self.trainer, "on_prediction_step")
        return results

    @override
    def wrap(self, model: Any) -> tuple[Engine, Check]:
        engine = self.trainer.session.engine
        use_example_dropout(model.train(self.data.train is not None))
        engine.cleanup.callback(use_torch_dropout, model)
        if alpha := self.context.recipe.neftune_noise_alpha:
            engine.cleanup.enter_context(noisy_embeddings(model, alpha))
        return engine, Check.on(engine, computing_dtype(engine))

    @override
    def choose_dropout(self) -> None:
        """TRL has set the model's dropout, by `disable_dropout`."""

    @override
    def describe_model(self, config: Any) -> None:
        """TRL has set up the config and the tokenizer."""

    @override
    def train_data(self) -> Any:
        return self._stream or self.data.train

    @override
    def longest_sequence(self) -> int:
        return self.data.max_length if self._stream else super().longest_sequence()

    @override
    def planner_from(self, plain: Planner) -> Planner:
        """The script's batch size stands for memory, so a micro-batch may have the tokens of so many longest rows."""
        longest = max(super().longest_sequence(), *(int(each.lengths.max()) for each in self.data.in_use))
        tokens = min(filter(None, [plain.limits.tokens, (plain.limits.examples or 1) * longest]))
        limits = dataclasses.replace(plain.limits, examples=None, tokens=tokens, min_parts=1)

        def annotate(micro_batches: list[MicroBatch]) -> None:
            plain.annotate(micro_batches)
            for each in micro_batches:  # a shared prefix has no example, and may have labels
                each.batch["is_filler"] = not (each.examples or each.run)

        return super().planner_from(dataclasses.replace(plain, limits=limits, annotate=annotate))

    @override
    def step_options(self) -> StepOptions:
        options: dict[str, Any] = {
            "finds_lengths": True,
            "shuffles": False,
            "announces_batch": False,
            "around": self.running,
        }
        return dataclasses.replace(super().step_options(), pads=not self.packs, **options)

    @override
    def identity(self) -> Mapping[str, Any]:
        return {"task": self.data.task.name} | identity_of(self.trainer.args) | self.models.identity

    @override
    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"num_tokens": self.trainer.tokens_seen}

    @override
    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.trainer.tokens_seen = state["num_tokens"]


def token_figures_of(batch: Any) -> tuple[Tensor, ...]:
    """For each labelled token: the entropy, whether it is the likeliest, and the mean logit."""
    return torch.cat(batch.get("figures") or [batch["targets"].new_zeros(0, 3)]).unbind(1)
