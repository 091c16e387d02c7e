"""What the built-in tasks share: a Hugging Face model on an engine, and the fastest path that is right for it."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor
from typing_extensions import override

from truestep.checkpoint.reader import Checkpoint
from truestep.config.job import Job
from truestep.data.batching.plan import Limits
from truestep.data.batching.tree import seems_to_share
from truestep.data.example import Example
from truestep.data.store.mixture import Examples
from truestep.errors import UsageError
from truestep.inference.text import remember_template_use
from truestep.kernels.dropout import Draws, token_keys
from truestep.kernels.open_prefixes import OPEN
from truestep.loop.context import Context, state_of
from truestep.loop.state import LoopState
from truestep.loop.steps.evaluation import evaluating
from truestep.loop.steps.planned import PlannedSteps, step_source
from truestep.loop.steps.shares import ShareLoader
from truestep.loop.trial import Trial
from truestep.models.dropout import plain_masks
from truestep.models.kinds import ModelKind
from truestep.models.paths import ForwardPath
from truestep.models.prefixes import run_prefix
from truestep.models.probe import check_masks, choose_path, skips_layers
from truestep.models.starting_point import StartingPoint
from truestep.tasks.job_data import DEFAULTS
from truestep.tasks.model import load_for
from truestep.tasks.prefixes import TreeLoader, objection_to_sharing
from truestep.tasks.prepare import PreparedData

DAY = "the date in the chat template"
_CONTENT = "the training data's content"
_MASKS = "dropout_masks"
_UNSHARED_TOKENS = 4  # for each of a micro-batch's, where attention takes whole sequences


class ModelTrial(Trial, abc.ABC):
    """A task's trial names its model and its forward path, and writes `loss`, `own_loss` and `metrics`."""

    model_kind: ClassVar[ModelKind]
    path_class: ClassVar[type[ForwardPath]]
    smooths_labels: ClassVar[bool] = False  # by `smoothing`
    balances_experts: ClassVar[bool] = False
    has_details: ClassVar[bool] = False
    sums_tokens: ClassVar[bool] = False  # its loss is its path's `head_loss`
    shares_prefixes = False

    def __init__(
        self, context: Context, job: Job, start: StartingPoint, data: PreparedData, resumed: Mapping[str, Any] | None
    ) -> None:
        self.tokenizer, self.data, self._evaluated, state = start.tokenizer, data, data.eval, state_of(context)
        self.smoothing, config = job.recipe.label_smoothing_factor, start.config
        if self.smoothing and not self.smooths_labels:
            raise UsageError("--label_smoothing_factor needs classes or tokens, and the labels are neither. Drop it.")
        state.recipe_fields_used.add("label_smoothing_factor")
        self.last_results: Mapping[str, Any] = {}  # what `metrics` was given, for a trial with details to keep
        if data.train is not None:
            remember_template_use(self.tokenizer, data.prompts_as_turns)
        self.describe_model(config)
        model, self._identity = load_for(job, start, self.model_kind, data, state, resumed)
        self.path = self.path_class(model, self.longest_sequence())
        factories = (context.recipe_optimizer, context.recipe_scheduler) if job.run.do_train else ()
        self.engine = context.wrap(model, *factories, tokenizer=self.tokenizer)
        self.choose_dropout(job)
        self._choose_path(state, trains=job.run.do_train)
        # A model that takes an example's rows in turn runs more often on a rank whose example has more of them.
        if self.engine.lockstep and not (skips_layers(config) or self.path.most_examples):
            self.engine.lockstep.trust_modules()
        if getattr(config.get_text_config(), "output_router_logits", False) and not self.balances_experts:
            self.leave_out_balancing_loss(state, f"--task {data.task.name} has no balancing loss for experts")

    def leave_out_balancing_loss(self, state: LoopState, cause: str) -> None:
        """For a model whose config asks for that loss."""
        state.recipe_fields_used.add("router_aux_loss_coef")
        is_waived = state.recipe.router_aux_loss_coef == 0 or self.data.task.has_former_defaults
        if self.data.train is not None and not is_waived:
            raise UsageError(f"{cause}. To train without it, give --router_aux_loss_coef 0.")

    def describe_model(self, config: Any) -> None:
        """Before the model loads: sets its config and tokenizer up for the data. Both are saved with it."""

    def choose_dropout(self, job: Job) -> None:
        """May put modules into evaluation mode for good."""

    def longest_sequence(self) -> int:
        """That the model is given."""
        return max(int(examples.lengths.max()) for examples in self.data.in_use)

    @abc.abstractmethod
    def own_loss(self, model: Any, example: Example) -> Tensor:
        """For `verify`: one example's summed loss through the model's own forward, sharing nothing with `loss`."""

    @override
    def weight(self, example: Example) -> int:
        return self.data.task.weight(example)

    @override
    def train_data(self) -> Any:
        return self.data.train

    @override
    def eval_data(self) -> Any:
        return self._evaluated

    @contextlib.contextmanager
    def evaluating_on(self, examples: Examples) -> Iterator[None]:
        self._evaluated = examples
        yield
        self._evaluated = self.data.eval

    def details(self) -> dict[str, Any]:
        """JSON for the report, from `last_results`."""
        return {}

    @override
    def collate(self, examples: list[Any]) -> Any:
        return self.path.collate(examples)

    def metric_names(self) -> list[str]:
        """Known before any evaluation, from a made-up one."""
        return [*self.loss_names(), *self.metrics({"loss": 0.0})]

    def loss_names(self) -> list[str]:
        return ["loss", *(f"{name}_loss" for name in getattr(self.data.eval, "parts", ()))]

    @override
    def identity(self) -> Mapping[str, Any]:
        """Stored with each run, so a key is never renamed, and a new one is None wherever older runs lack it."""
        assert self.data.train is not None
        own: dict[str, Any] = {"task": self.data.task.name, _CONTENT: self.data.train.fingerprint}
        own |= {} if self.data.task.has_former_defaults else {DEFAULTS: 2}
        return own | self._identity | ({DAY: self.data.day} if self.data.day else {})

    def objection_to_sharing(self) -> str | None:
        """What in its loss keeps a prefix from being computed once."""
        return None

    def choose_sharing(self, state: LoopState) -> bool:
        path, layout, data = self.path, state.layout, self.data
        is_causal = path.model.can_generate() or hasattr(path.model, "score")
        is_asked = layout.share_prefixes and layout.packing and data.task.shares_prefixes and is_causal
        if not (is_asked and any(map(seems_to_share, data.in_use))):
            return False
        objection = self.objection_to_sharing()
        if not objection and "token_type_ids" in path.collate([data.in_use[0][0]])["inputs"]:
            objection = "its tokens have types"
        with evaluating([self.engine.model]), state.compiler.paused():
            objection = objection or objection_to_sharing(path, self._run, state.ranks.device, state.runtime.dtype)
        if objection := state.ranks.broadcast(objection):
            state.notice(f"Not sharing prefixes in {type(path.model).__name__}, as {objection}.")
            return False
        state.runtime.run_prefix = functools.partial(run_prefix, path)
        return True

    def _run(self, function: Callable[[], Any]) -> Any:
        return self.engine.run(lambda _: function())

    def _choose_path(self, state: LoopState, *, trains: bool) -> None:
        layout, device, dtype = state.layout, state.ranks.device, state.runtime.dtype
        with evaluating([self.engine.model]):
            notices = choose_path(self.path, self._run, state.compiler, device, dtype, packing=layout.packing)
        self.path.most_examples = state.ranks.broadcast(self.path.most_examples)
        notices += check_masks(self.path, self._run, state.compiler, device) if trains else []
        if layout.attn_implementation and self.path.shape.packed:
            notices.append(
                f"--attn_implementation {layout.attn_implementation} only checks truestep's packed attention here. "
                "To train with it, give --packing false."
            )
        for notice in notices:
            state.notice(notice)
        state.description["packed"] = self.path.shape.packed


class ModelSteps(PlannedSteps):
    _trial: ModelTrial

    def __init__(self, trial: ModelTrial, context: Context) -> None:
        super().__init__(trial, state_of(context), pads=not trial.path.shape.packed, may_load_ahead=True)
        self._data, self._has_dropout = trial.data, trial.path.masks.is_random

    @override
    def train_step(self, step: int) -> dict[str, Any]:
        try:
            return super().train_step(step)
        finally:
            OPEN.clear()

    @override
    def evaluate(self, *, one_batch: bool) -> dict[str, Any] | None:
        try:
            return super().evaluate(one_batch=one_batch)
        finally:
            OPEN.clear()

    @override
    def undo_step(self) -> bool:
        OPEN.clear()
        return super().undo_step()

    @override
    def _loader(self, data: Any, batch_size: int, limits: Limits, *, shuffle: bool) -> ShareLoader:
        limits = dataclasses.replace(limits, examples=self._trial.path.most_examples or limits.examples)
        trial, plain = self._trial, super()._loader(data, batch_size, limits, shuffle=shuffle)
        if not trial.shares_prefixes:
            return plain
        has_cap = getattr(trial.path.model.config.get_text_config(), "attn_logit_softcapping", None)
        if plain.limits.tokens and (trial.path.shape.in_rows or has_cap):
            limits = dataclasses.replace(plain.limits, unshared_tokens=_UNSHARED_TOKENS * plain.limits.tokens)
            plain = dataclasses.replace(plain, limits=limits)
        return TreeLoader(**vars(plain), path=trial.path, sums_tokens=trial.sums_tokens, trains=True)

    @override
    def _evaluation_loader(self, data: Any, one_batch: bool) -> ShareLoader:
        loader = super()._evaluation_loader(data, one_batch)
        return dataclasses.replace(loader, trains=False) if isinstance(loader, TreeLoader) else loader

    @override
    def save(self, user_folder: Path) -> dict[str, Any]:
        return super().save(user_folder) | {_MASKS: "by example"}

    @override
    def load(self, stored: Checkpoint, state: dict[str, Any]) -> None:
        if self._has_dropout and _MASKS not in state:
            self._state.notice("An earlier truestep drew this run's dropout masks. From here on they are other ones.")
        super().load(stored, state)

    @override
    def as_first_released(self, stored: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        data, former = self._data, {name: value for name, value in self.identity().items() if name != DAY}
        if data.day:  # which was not stored, so those tokens cannot be made again
            dated = f"the chat template's date stays {data.day}, and the data cannot be compared with the earlier one"
            return former | {_CONTENT: stored.get(_CONTENT)}, [dated, *data.corrections]
        return former | ({_CONTENT: data.former_fingerprint} if data.former_fingerprint else {}), data.corrections


step_source.register(ModelTrial, ModelSteps)


def set_padding(config: Any, tokenizer: Any, *, as_formerly: bool = False) -> None:
    """A decoder with a pooled head finds a row's end by the config's padding token, so that must be the tokenizer's."""
    if tokenizer.pad_token is None and tokenizer.eos_token is not None:
        tokenizer.pad_token = tokenizer.eos_token
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING  # whose positions may count from that token
    follows = tokenizer.pad_token_id is not None and not (is_encoder or as_formerly)
    if follows or getattr(config.get_text_config(), "pad_token_id", None) is None:
        config.get_text_config().pad_token_id = tokenizer.pad_token_id


def own_output(model: Any, example: Example, **options: Any) -> Any:
    """One example through the model's own forward."""
    inputs = {"input_ids": example.input_ids, "token_type_ids": example.token_type_ids}
    given = {name: torch.tensor(ids, device=model.device)[None] for name, ids in inputs.items() if ids is not None}
    keys = torch.from_numpy(token_keys([example.seed], [len(example.input_ids)])).to(model.device)
    with plain_masks(Draws([keys, keys[:1]])):
        return model(**given, **options)


def own_logits(model: Any, example: Example) -> Tensor:
    return own_output(model, example).logits[0].float()
