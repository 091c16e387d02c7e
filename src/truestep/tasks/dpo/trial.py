"""DPO's training, and the steps that see to its reference first."""

import contextlib
import copy
import functools
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.checkpoint.codec import decode
from truestep.checkpoint.reader import Checkpoint
from truestep.config.as_json import as_json
from truestep.config.job import Job
from truestep.data.batching.window import Role
from truestep.data.example import Example
from truestep.data.store.cache import config_digest, file_digest
from truestep.engines.hardware import to_device
from truestep.loop.context import Context, state_of
from truestep.loop.steps.evaluation import evaluating
from truestep.loop.steps.planned import step_source
from truestep.loop.steps.shares import ShareLoader
from truestep.models.kinds import LANGUAGE_MODEL
from truestep.models.origin import commit_of, weights_fingerprint
from truestep.models.probe import choose_path
from truestep.models.starting_point import StartingPoint
from truestep.tasks.dpo.losses import PairLoss
from truestep.tasks.dpo.path import AnswerPath
from truestep.tasks.dpo.reference import Reference, Scores
from truestep.tasks.dpo.reference_model import REFERENCE, content_of, load_reference, reference_of_run, stated_reference
from truestep.tasks.pairs.sequences import answer_length, sequences_of
from truestep.tasks.pairs.trial import PairTrial, evened
from truestep.tasks.sft.trial import AnsweringTrial
from truestep.tasks.trial import ModelSteps, own_logits
from truestep.version import VERSION

# These name files whose content counts instead, shape a new adapter that adds nothing, or do not reach the pass.
_WITHOUT_EFFECT = re.compile(
    r"model_name_or_path|tokenizer_name|lora_(r|alpha|dropout)|compile.*|ddp_timeout|dataloader.*"
)


class DpoTrial(PairTrial, AnsweringTrial):
    model_kind, path_class = LANGUAGE_MODEL, AnswerPath
    figure_names = ("reward_accuracy", "reward_margin", "chosen_reward", "rejected_reward")
    path: AnswerPath

    def __init__(self, context: Context, job: Job, start: StartingPoint, *arguments: Any) -> None:
        super().__init__(context, job, start, *arguments)
        self._start, self._state, settings = start, state_of(context), self.data.task.settings.resolved()
        self._state.description["data"] |= settings
        self._identity |= settings
        self.pair_loss = PairLoss(**settings)
        self.reference = Reference(self._state, self._score, self._key) if self.pair_loss.needs_reference else None
        self._job, self._other, self._adapter_is_off = job, None, False
        if stated := self.data.task.settings.ref_model:
            self._other = stated_reference(job, start, stated)
            self._identity[REFERENCE] = content_of(self._other)
        elif self.reference and not job.run.do_train:
            self._other = reference_of_run(job, start)
            self._adapter_is_off = self._other is None
            context.notice(f"The reference is that of the run: {(self._other or start).name}.")
        elif self.reference and start.adapter:
            context.notice(f"The reference for {start.adapter.folder} is the model with the adapter as it is now.")

    @override
    def collate(self, examples: list[Any]) -> Any:
        return super().collate(examples) | {"reference": self.reference and self.reference.of(examples)}

    @override
    def compare(self, batch: Any) -> tuple[Tensor, Tensor]:
        reference = evened(batch["reference"], batch) if self.reference else None
        return self.pair_loss(evened(self.path.answers(batch), batch), reference, batch["answer_lengths"])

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
        """For `verify`, which asks for a loss before its first step, and must not trust the kept values."""
        if self._other:
            return load_reference(self._job, self._other, self.path.model, self._state)
        return copy.deepcopy(self.engine.model).requires_grad_(False)

    @functools.cached_property
    def _other_path(self) -> AnswerPath:
        assert self._other is not None
        state, model = self._state, load_reference(self._job, self._other, self.path.model, self._state)
        path = AnswerPath(model, self.longest_sequence())
        with torch.no_grad():
            choose_path(path, lambda run: run(), state.compiler, state.ranks.device, state.runtime.dtype, packing=True)
        return path

    def unload_reference(self) -> None:
        vars(self).pop("_other_path", None)

    def _score(self, loader: ShareLoader, pairs: list[Example]) -> Scores:
        model: Any = self.engine.model
        device = self._state.ranks.device
        adapter = model.disable_adapter() if self._adapter_is_off else contextlib.nullcontext()
        with self._state.compiler.paused(), evaluating([model]), adapter:  # one pass seldom repays a graph of its own
            if self._other:
                for part, micro_batch in ShareLoader.forward_passes(loader, pairs, self._other_path.collate):
                    yield part, self._other_path.answers(to_device(micro_batch.batch, device))
                return
            for part, micro_batch in loader.forward_passes(pairs, self.path.collate):
                batch = to_device(micro_batch.batch, device)
                if micro_batch.role == Role.OPENS:
                    self.engine.open_prefix(batch)
                else:
                    yield part, self.engine.run(lambda _: self.path.answers(batch))  # noqa: B023

    def _key(self) -> Any:
        """Every setting of the model and the layout counts, unless it is listed as unable to move the scores."""
        start, state = self._other or self._start, self._state
        given = start.loaded and start.loaded.fingerprint
        files = [weights_fingerprint(start.name, start.revision), config_digest(start.config), given]
        code = commit_of(start.name, start.revision) or sorted(
            map(file_digest, map(str, Path(start.name).glob("*.py")))
        )
        adapter = start.adapter and not self._adapter_is_off and start.adapter.content
        # New tokens get rows, and weights that the files lack are drawn from the seed.
        changes = [
            start.own_tokens,
            len(self.tokenizer),
            bool(self._other),
            state.recipe.seed,
            hasattr(self.engine.model, "peft_config"),
        ]
        flags = state.description["model"] | as_json(state.layout)
        settings = {name: value for name, value in flags.items() if not _WITHOUT_EFFECT.fullmatch(name)}
        in_effect = [state.ranks.device.type, self.shares_prefixes, self._identity.get("load_in_4bit")]
        versions = [VERSION, *map(metadata.version, ("torch", "transformers", "peft"))]
        return [files, code, adapter, changes, settings, in_effect, versions]


class DpoSteps(ModelSteps):
    _trial: DpoTrial

    @override
    def prepare(self, stored: Checkpoint | None) -> None:
        """Also on a resume, this is the last time that the model has its original weights."""
        if (reference := self._trial.reference) is None:
            return
        if stored:
            reference.add(decode(stored.state["source"])["trial"]["reference"])
        self._cover(self._eval_data, "evaluation")
        reference.cover(self.train_loader, self._state.total_steps, "training")
        self._cover(self._trial.data.test, "test")
        self._trial.unload_reference()

    @override
    def evaluate(self, *, one_batch: bool) -> dict[str, Any] | None:
        if self._trial.data.train is None:
            self._cover(self._eval_data, "evaluation")
            self._trial.unload_reference()
        return super().evaluate(one_batch=one_batch)

    def _cover(self, data: Any, use: str) -> None:
        if self._trial.reference and data is not None:
            self._trial.reference.cover(self._evaluation_loader(data, one_batch=False), None, use)


step_source.register(DpoTrial, DpoSteps)


def _own_answers(model: Any, pair: Example) -> Tensor:
    """[1, 2]"""

    def answer(sequence: Example) -> Tensor:
        logits = own_logits(model, sequence)[:-1]
        labels = logits.new_tensor(sequence.labels[1:]).long()  # type: ignore[index]
        return -nn.functional.cross_entropy(logits, labels, reduction="none").double().sum()

    return torch.stack(list(map(answer, sequences_of(pair))))[None]
