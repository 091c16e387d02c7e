"""What the built-in tasks share: a Hugging Face model on an engine, and the fastest path that is right for it."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from truestep.checkpoint.reader import Checkpoint
from truestep.config.job import Job
from truestep.data.example import Example
from truestep.data.store.mixture import Examples
from truestep.errors import UsageError
from truestep.kernels.dropout import Draws, token_keys
from truestep.loop.context import Context, state_of
from truestep.loop.state import LoopState
from truestep.loop.steps.evaluation import evaluating
from truestep.loop.steps.planned import PlannedSteps, step_source
from truestep.loop.trial import Trial
from truestep.models.dropout import plain_masks
from truestep.models.kinds import ModelKind
from truestep.models.paths import ForwardPath
from truestep.models.probe import check_masks, choose_path, skips_layers
from truestep.models.starting_point import StartingPoint
from truestep.tasks.model import load_for
from truestep.tasks.prepare import PreparedData

DAY = "the date in the chat template"
_CONTENT = "the training data's content"
_MASKS = "dropout_masks"


class ModelTrial(Trial, abc.ABC):
    """A task's trial names its model and its forward path, and writes `loss`, `own_loss` and `metrics`."""

    model_kind: ClassVar[ModelKind]
    path_class: ClassVar[type[ForwardPath]]
    smooths_labels: ClassVar[bool] = False  # by `smoothing`
    balances_experts: ClassVar[bool] = False
    has_details: ClassVar[bool] = False

    def __init__(
        self, context: Context, job: Job, start: StartingPoint, data: PreparedData, resumed: Mapping[str, Any] | None
    ) -> None:
        self.tokenizer, self.data, self._evaluated, state = start.tokenizer, data, data.eval, state_of(context)
        self.smoothing, config = job.recipe.label_smoothing_factor, start.config
        if self.smoothing and not self.smooths_labels:
            raise UsageError("--label_smoothing_factor needs classes or tokens, and the labels are neither. Drop it.")
        state.recipe_fields_used.add("label_smoothing_factor")
        self.last_results: Mapping[str, Any] = {}  # what `metrics` was given, for a trial with details to keep
        self.describe_model(config)
        model, self._identity = load_for(job, start, self.model_kind, data, state, resumed)
        self.path = self.path_class(model, self.longest_sequence())
        factories = (context.recipe_optimizer, context.recipe_scheduler) if job.run.do_train else ()
        self.engine = context.wrap(model, *factories, tokenizer=self.tokenizer)
        if self.engine.lockstep and not skips_layers(config):
            self.engine.lockstep.trust_modules()
        self.choose_dropout(job)
        self._choose_path(state, trains=job.run.do_train)
        if getattr(config.get_text_config(), "output_router_logits", False) and not self.balances_experts:
            context.notice("Warning: the experts' balancing loss is left out. Only a language model's tasks have it.")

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

    def weight(self, example: Example) -> int:
        return self.data.task.weight(example)

    def train_data(self) -> Any:
        return self.data.train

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

    def collate(self, examples: list[Any]) -> Any:
        return self.path.collate(examples)

    def metric_names(self) -> list[str]:
        """Known before any evaluation, from a made-up one."""
        return [*self.loss_names(), *self.metrics({"loss": 0.0})]

    def loss_names(self) -> list[str]:
        return ["loss", *(f"{name}_loss" for name in getattr(self.data.eval, "parts", ()))]

    def identity(self) -> Mapping[str, Any]:
        """Stored with each run, so a key is never renamed, and a new one is None wherever older runs lack it."""
        assert self.data.train is not None
        own = {"task": self.data.task.name, _CONTENT: self.data.train.fingerprint}
        return own | self._identity | ({DAY: self.data.day} if self.data.day else {})

    def _choose_path(self, state: LoopState, *, trains: bool) -> None:
        def run(function: Callable[[], Any]) -> Any:
            return self.engine.run(lambda _: function())

        layout, device, dtype = state.layout, state.ranks.device, state.runtime.dtype
        with evaluating([self.engine.model]):
            notices = choose_path(self.path, run, state.compiler, device, dtype, packing=layout.packing)
        notices += check_masks(self.path, run, state.compiler, device) if trains else []
        if layout.attn_implementation and self.path.shape.packed:
            notices.append(
                f"--attn_implementation {layout.attn_implementation} only checks truestep's packed attention here. "
                "To train with it, give --packing false."
            )
        for notice in notices:
            state.notice(notice)
        state.description["packed"] = self.path.shape.packed


class ModelSteps(PlannedSteps):
    def __init__(self, trial: ModelTrial, context: Context) -> None:
        super().__init__(
            trial, state_of(context), pads=not trial.path.shape.packed, loads_ahead=context.device.type == "cuda"
        )
        self._data, self._has_dropout = trial.data, trial.path.masks.is_random

    def save(self, user_folder: Path) -> dict[str, Any]:
        return super().save(user_folder) | {_MASKS: "by example"}

    def load(self, stored: Checkpoint, state: dict[str, Any]) -> None:
        if self._has_dropout and _MASKS not in state:
            self._state.notice("An earlier truestep drew this run's dropout masks. From here on they are other ones.")
        super().load(stored, state)

    def as_first_released(self, stored: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        data, former = self._data, {name: value for name, value in self.identity().items() if name != DAY}
        if data.day:  # which was not stored, so those tokens cannot be made again
            dated = f"the chat template's date stays {data.day}, and the data cannot be compared with the earlier one"
            return former | {_CONTENT: stored.get(_CONTENT)}, [dated, *data.corrections]
        return former | ({_CONTENT: data.former_fingerprint} if data.former_fingerprint else {}), data.corrections


step_source.register(ModelTrial, ModelSteps)


def set_padding(config: Any, tokenizer: Any) -> None:
    """A decoder with a pooled head finds a row's end by the padding token."""
    if tokenizer.pad_token is None and tokenizer.eos_token is not None:
        tokenizer.pad_token = tokenizer.eos_token
    if getattr(config.get_text_config(), "pad_token_id", None) is None:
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
