"""What the built-in tasks share: a Hugging Face model on an engine, and the fastest path that is right for it."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor
from typing_extensions import override

from truestep.data.batching.tree import seems_to_share
from truestep.data.example import Example
from truestep.data.images.format import ImageFormat
from truestep.data.store.mixture import Examples
from truestep.engines.base import Engine, Runner
from truestep.errors import UsageError
from truestep.inference.text import remember_template_use
from truestep.kernels.dropout import Draws, token_keys
from truestep.loop.context import Context, state_of
from truestep.loop.state import LoopState
from truestep.loop.steps.planned import PlannedSteps, StepOptions, step_source
from truestep.loop.steps.planner import Planner
from truestep.loop.trial import Trial
from truestep.models.forward.check import Check
from truestep.models.forward.dropout import plain_masks
from truestep.models.forward.neftune import noisy_embeddings
from truestep.models.forward.paths import ForwardPath
from truestep.models.forward.probe import check_masks, choose_path, skips_layers
from truestep.models.kinds import ModelKind
from truestep.tasks.images import own_inputs, see_images, sharing_images
from truestep.tasks.inputs import Models, TaskData
from truestep.tasks.long_rows import fit_to_long_rows
from truestep.tasks.prefixes import TreePlanner, objection_to_sharing

CONTENT = "the training data's content"  # a key in a run's identity
_UNSHARED_TOKENS = 4  # a tree's whole sequences may have this many times a micro-batch's tokens


class ModelTrial(Trial, abc.ABC):
    """A task's trial names its model and its forward path, and writes `loss`, `own_loss` and `metrics`."""

    model_kind: ClassVar[ModelKind]
    path_class: ClassVar[type[ForwardPath]]
    smooths_labels: ClassVar[bool] = False  # its loss applies `self.smoothing`
    balances_experts: ClassVar[bool] = False
    has_dropout: ClassVar[bool] = True  # if false, only --lora_dropout applies
    takes_noise: ClassVar[bool] = False  # --neftune_noise_alpha applies
    has_details: ClassVar[bool] = False
    sums_tokens: ClassVar[bool] = False  # its loss is its path's `head_loss`

    def __init__(self, context: Context, models: Models, data: TaskData) -> None:
        self.context, self.models, self.data, self._evaluated = context, models, data, data.eval
        self.tokenizer, config = models.tokenizer, models.config
        state, trains = state_of(context), data.train is not None
        self.smoothing = context.recipe.label_smoothing_factor
        if self.smoothing and not self.smooths_labels:
            raise UsageError("--label_smoothing_factor needs classes or tokens, and the labels are neither. Drop it.")
        state.recipe_fields_used.add("label_smoothing_factor")
        self.last_results: Mapping[str, Any] = {}  # what `metrics` was given, for a trial with details to keep
        if trains:
            remember_template_use(self.tokenizer, data.prompts_as_turns)
        self.describe_model(config)
        model = models.load_policy(self.model_kind)
        self.path = self.path_class(model, self.longest_sequence())
        self.engine, self.check = self.wrap(model)
        self.choose_dropout()
        self._planners: dict[bool, Planner] = {}  # by whether they plan training
        self._choose_path(state, trains=trains)
        # Ranks need not compare their calls of each module, unless a model may make more of them on one rank.
        if self.engine.lockstep and not (skips_layers(config) or self.path.most_examples):
            self.engine.lockstep.trust_modules()
        if getattr(config.get_text_config(), "output_router_logits", False) and not self.balances_experts:
            self.leave_out_balancing_loss(state, f"--task {data.task.name} has no balancing loss for experts")

    def wrap(self, model: Any) -> tuple[Engine, Check]:
        """Puts the policy on an engine. Returns that, and how a start-up check runs the model on it."""
        context = self.context
        factories = (context.recipe_optimizer, context.recipe_scheduler) if self.data.train is not None else ()
        engine = context.wrap(model, *factories, tokenizer=self.data.images or self.tokenizer)
        if self.takes_noise and context.recipe.neftune_noise_alpha:
            state_of(context).recipe_fields_used.add("neftune_noise_alpha")
            engine.cleanup.enter_context(noisy_embeddings(model, context.recipe.neftune_noise_alpha))
        return engine, Check.on(engine)

    def check_of(self, frozen: Any) -> Check:
        """How a model that is whole on each rank runs: without the engine, in the policy's precision."""
        runner = Runner(frozen, self.engine.runtime)
        return dataclasses.replace(self.check, model=frozen, run=lambda function: runner(lambda _: function()))

    def leave_out_balancing_loss(self, state: LoopState, cause: str) -> None:
        """Refuses to drop the balancing loss that the model's config asks for, unless the user has waived it."""
        state.recipe_fields_used.add("router_aux_loss_coef")
        is_waived = state.recipe.router_aux_loss_coef == 0 or self.data.task.has_former_defaults
        if self.data.train is not None and not is_waived:
            raise UsageError(f"{cause}. To train without it, give --router_aux_loss_coef 0.")

    def describe_model(self, config: Any) -> None:
        """Before the model loads: sets its config and tokenizer up for the data. Both are saved with it."""

    def choose_dropout(self) -> None:
        """Switches dropout off where the task has none, by putting modules into evaluation mode for the whole run."""
        for name, module in () if self.has_dropout else self.engine.model.named_modules():
            module.training = self.models.adapter_dropout and ".lora_dropout" in name

    def longest_sequence(self) -> int:
        """The most tokens that the model reads as one sequence. An example may hold several, as a pair does."""
        return min(max(int(examples.lengths.max()) for examples in self.data.in_use), self.data.max_length)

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
        """What lies behind the last evaluation's scores, as JSON for the report."""
        return {}

    @override
    def collate(self, examples: list[Any]) -> Any:
        return self.path.collate(examples)

    def metric_names(self) -> list[str]:
        """The names that an evaluation will report, found by scoring a made-up result."""
        return [*self.loss_names(), *self.metrics({"loss": 0.0})]

    def loss_names(self) -> list[str]:
        return ["loss", *(f"{name}_loss" for name in getattr(self.data.eval, "parts", ()))]

    @override
    def identity(self) -> Mapping[str, Any]:
        """What a resume must find unchanged. Never rename a key, and make a new one None for older runs."""
        assert self.data.train is not None
        return {"task": self.data.task.name, CONTENT: self.data.train.fingerprint} | self.models.identity

    def expects_shared_prefixes(self) -> bool:
        return any(map(seems_to_share, self.data.in_use))

    def objection_to_sharing(self) -> str | None:
        """The reason why this task's loss cannot compute a shared prefix once, if there is one."""
        return None

    @functools.cached_property
    def shares_prefixes(self) -> bool:
        """Whether prefixes are computed once. This runs a start-up check, so all ranks must ask together."""
        path, layout, data = self.path, self.context.layout, self.data
        is_causal = path.model.can_generate() or hasattr(path.model, "score")
        is_asked = layout.share_prefixes and layout.packing and data.task.shares_prefixes and is_causal
        if not (is_asked and self.expects_shared_prefixes()):
            return False
        objection = self.objection_to_sharing()
        if not objection and "token_type_ids" in path.collate([data.in_use[0][0]])["inputs"]:
            objection = "its tokens have types"
        if objection := objection or objection_to_sharing(path, self.check):
            self.context.notice(f"Not sharing prefixes in {type(path.model).__name__}, as {objection}.")
        return not objection

    def step_options(self) -> StepOptions:
        def planner(plain: Planner) -> Planner:
            self._planners[plain.trains] = self.planner_from(plain)
            return self._planners[plain.trains]

        own = {"pads": not self.path.shape.packed, "decodes_ahead": bool(self.path.vision and self.path.vision.threads)}
        return StepOptions(planner, **own, loads_ahead=True, checks_sums=False, has_path=True)  # type: ignore[arg-type]

    @property
    def planner(self) -> Planner:
        """For `prepare`: the planner of the step or evaluation in progress."""
        return self._planners[not self.context.is_evaluating]

    def planner_from(self, plain: Planner) -> Planner:
        limits = dataclasses.replace(plain.limits, examples=self.path.most_examples or plain.limits.examples)
        plain = sharing_images(plain, self.path)
        if not self.shares_prefixes:
            return dataclasses.replace(plain, limits=limits)
        has_cap = getattr(self.path.model.config.get_text_config(), "attn_logit_softcapping", None)
        if limits.tokens and (self.path.shape.in_rows or has_cap):
            limits = dataclasses.replace(limits, unshared_tokens=_UNSHARED_TOKENS * limits.tokens)
        return TreePlanner(
            **vars(dataclasses.replace(plain, limits=limits)), path=self.path, sums_tokens=self.sums_tokens
        )

    def _choose_path(self, state: LoopState, *, trains: bool) -> None:
        choose_path(self.path, self.check, packing=state.layout.packing)
        if self.data.images:
            see_images(self.path, self.check, self.data.images, self.engine)
        if trains:
            check_masks(self.path, self.check)
        fit_to_long_rows(self.path, self.check, state)
        if (attention := state.layout.attn_implementation) and self.path.shape.packed:
            state.notice(
                f"--attn_implementation {attention} only checks truestep's packed attention here. "
                "To train with it, give --packing false."
            )
        state.description["packed"] = self.path.shape.packed


step_source.register(ModelTrial, lambda trial, context: PlannedSteps(trial, state_of(context), trial.step_options()))


def set_padding(config: Any, tokenizer: Any, *, as_formerly: bool = False) -> None:
    """A decoder with a pooled head finds a row's end by the config's padding token, so that must be the tokenizer's."""
    if tokenizer.pad_token is None and tokenizer.eos_token is not None:
        tokenizer.pad_token = tokenizer.eos_token
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING  # whose positions may count from that token
    follows = tokenizer.pad_token_id is not None and not (is_encoder or as_formerly)
    if follows or getattr(config.get_text_config(), "pad_token_id", None) is None:
        config.get_text_config().pad_token_id = tokenizer.pad_token_id


def own_output(model: Any, example: Example, images: ImageFormat | None = None, **options: Any) -> Any:
    """Runs one example through the model's own forward, with the dropout masks that training gives it."""
    inputs = {"input_ids": example.input_ids, "token_type_ids": example.token_type_ids}
    given = {name: torch.tensor(ids, device=model.device)[None] for name, ids in inputs.items() if ids is not None}
    given |= own_inputs(example, images, model.device) if images else {}
    keys = torch.from_numpy(token_keys([example.seed], [len(example.input_ids)])).to(model.device)
    with plain_masks(Draws([keys, keys[:1]])):
        return model(**given, **options)


def own_logits(model: Any, example: Example, images: ImageFormat | None = None) -> Tensor:
    return own_output(model, example, images).logits[0].float()
