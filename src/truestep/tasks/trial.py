"""What the built-in tasks share: a Hugging Face model on an engine, and the fastest path that is right for it."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from truestep.config.job import Job
from truestep.data.example import Example
from truestep.engines.choose import sharded_construction
from truestep.errors import UsageError
from truestep.kernels.dropout import use_cpu_dropout
from truestep.loop.context import Context, state_of
from truestep.loop.state import LoopState
from truestep.loop.steps.evaluation import evaluating
from truestep.loop.steps.planned import PlannedSteps, step_source
from truestep.loop.trial import Trial
from truestep.models import internals, loading
from truestep.models.kinds import LANGUAGE_MODEL, ModelKind
from truestep.models.lora import add_adapters
from truestep.models.origin import weights_fingerprint
from truestep.models.paths import ForwardPath
from truestep.models.probe import choose_path
from truestep.tasks.prepare import PreparedData

_TEXT_PART = "training only the text model"
DAY = "the date in the chat template"
_CONTENT = "the training data's content"


class ModelTrial(Trial, abc.ABC):
    """A task's trial names its model and its forward path, and writes `loss`, `own_loss` and `metrics`."""

    model_kind: ClassVar[ModelKind]
    path_class: ClassVar[type[ForwardPath]]

    def __init__(
        self,
        context: Context,
        job: Job,
        config: Any,
        tokenizer: Any,
        data: PreparedData,
        resumed: Mapping[str, Any] | None = None,
    ) -> None:
        """`resumed` is the identity of the run that goes on, if one does."""
        self.settings, self.tokenizer, self.data, state = job.model, tokenizer, data, state_of(context)
        self._text_part = self.model_kind == LANGUAGE_MODEL and loading.is_multimodal(config)
        if self._text_part and resumed is not None and _TEXT_PART not in resumed:
            self._text_part, config = False, _as_first_trained(config, state.notice)
        self.describe_model(config)
        model = self._load(state, config, trains=job.run.do_train)
        longest = max(int(store.lengths.max()) for store in (data.train, data.eval) if store is not None)
        self.path = self.path_class(model, longest)
        factories = (context.recipe_optimizer, context.recipe_scheduler) if job.run.do_train else ()
        self.engine = context.wrap(model, *factories, tokenizer=tokenizer)
        skips_layers = any(getattr(config, f"{part}layerdrop", 0) for part in ("", "encoder_", "decoder_"))
        if self.engine.lockstep and not skips_layers:
            self.engine.lockstep.trust_modules()
        self._choose_path(state)

    def describe_model(self, config: Any) -> None:
        """Before the model loads: sets its config and tokenizer up for the data. Both are saved with it."""

    @abc.abstractmethod
    def own_loss(self, model: Any, example: Example) -> Tensor:
        """For `verify`: one example's summed loss through the model's own forward, sharing nothing with `loss`."""

    def weight(self, example: Example) -> int:
        return self.data.task.weight(example)

    def train_data(self) -> Any:
        return self.data.train

    def eval_data(self) -> Any:
        return self.data.eval

    def collate(self, examples: list[Any]) -> Any:
        return self.path.collate(examples)

    def metric_names(self) -> list[str]:
        """Known before any evaluation, from a made-up one."""
        return ["loss", *self.metrics({"loss": 0.0})]

    def identity(self) -> Mapping[str, Any]:
        """Stored with each run, so a key is never renamed, and a new one is None wherever older runs lack it."""
        assert self.data.train is not None
        lora = {name: value for name, value in vars(self.settings).items() if name.startswith("lora_")}
        return {
            "task": self.data.task.name,
            "model_name_or_path's content": self._fingerprint,
            _CONTENT: self.data.train.fingerprint,
            **lora,
            **({DAY: self.data.day} if self.data.day else {}),
            **({_TEXT_PART: True} if self._text_part else {}),
        }

    def _load(self, state: LoopState, config: Any, *, trains: bool) -> Any:
        settings, layout, name = self.settings, state.layout, self.settings.model_name_or_path
        assert name is not None
        frozen_base = settings.lora_r and layout.engine == "torch"  # the others cast weights themselves
        new_tokens = self._add_tokens(config, state.notice)
        model, new = loading.load_model(
            name,
            config,
            self.model_kind,
            seed=state.recipe.seed,
            dtype=state.runtime.dtype if frozen_base else torch.float32,
            trust_remote_code=settings.trust_remote_code,
            revision=settings.model_revision,
            attention=layout.attn_implementation,
            deepspeed_config=sharded_construction(layout),
        )
        self._fingerprint = weights_fingerprint(name, settings.model_revision)
        if self._text_part:
            _freeze_all_but_text(model, state.notice)
        if new:
            shown = ", ".join(new[:4]) + (f" and {len(new) - 4} more" if len(new) > 4 else "")
            state.notice(f"New weights, which {name} does not hold: {shown}.")
        if getattr(config, "output_router_logits", False):
            state.notice("Warning: the experts' balancing loss is left out, since it depends on the micro-batch.")
        if settings.lora_r and trains:
            model = add_adapters(model, settings, new, new_tokens, state.recipe.seed, self.model_kind, state.notice)
        elif settings.lora_alpha or settings.lora_dropout or settings.lora_target_modules or settings.lora_r:
            raise UsageError("The --lora_* settings need training, and --lora_r above 0. Give that, or drop them.")
        if state.ranks.device.type == "cpu":
            use_cpu_dropout(model)
        return model

    def _add_tokens(self, config: Any, notify: Callable[[str], None]) -> range:
        """Only where they are used: many a tokenizer has spare ones that its model was never given."""
        known, tokens = loading.vocabulary_size(config), len(self.tokenizer)
        stores = [store for store in (self.data.train, self.data.eval) if store is not None]
        pad_id = getattr(config.get_text_config(), "pad_token_id", None) or 0
        if not 0 < known < tokens or max(pad_id, *(max(e.input_ids.max() for e in store) for store in stores)) < known:
            return range(0)
        notify(f"The tokenizer has {tokens:,} tokens and the model {known:,}, so it gets new rows, which are trained.")
        config.get_text_config().vocab_size = tokens
        return range(known, tokens)

    def _choose_path(self, state: LoopState) -> None:
        def run(function: Callable[[], Any]) -> Any:
            return self.engine.run(lambda _: function())

        layout, device, dtype = state.layout, state.ranks.device, state.runtime.dtype
        with evaluating([self.engine.model]):
            notices = choose_path(self.path, run, state.compiler, device, dtype, packing=layout.packing)
        if layout.attn_implementation and self.path.shape.packed:
            notices.append(
                f"--attn_implementation {layout.attn_implementation} only checks truestep's packed attention here. "
                "To train with it, give --packing false."
            )
        for notice in notices:
            state.notice(notice)
        state.description["packed"] = self.path.shape.packed


def _freeze_all_but_text(model: Any, notify: Callable[[str], None]) -> None:
    """Text gives the rest no gradient, and weight decay would wear it away."""
    parts = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
    text = {parameter for part in parts if part is not None for parameter in part.parameters()}
    for parameter in set(model.parameters()) - text:
        parameter.requires_grad_(False)
    notify(f"Only the text model of {type(model).__name__} is trained. Its other parts are saved as they are.")


def _as_first_trained(config: Any, notify: Callable[[str], None]) -> Any:
    """For a run that began before such models were kept whole."""
    if not internals.loads_only_text(config):
        return config
    notify("Warning: this run began with the text model alone, so its result lacks the other parts.")
    return config.get_text_config()


class ModelSteps(PlannedSteps):
    def __init__(self, trial: ModelTrial, context: Context) -> None:
        super().__init__(
            trial, state_of(context), pads=not trial.path.shape.packed, loads_ahead=context.device.type == "cuda"
        )
        self._data = trial.data

    def as_first_released(self, stored: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        data, former = self._data, {name: value for name, value in self.identity().items() if name != DAY}
        if data.day:  # which was not stored, so those tokens cannot be made again
            dated = f"the chat template's date stays {data.day}, and the data cannot be compared with the earlier one"
            return former | {_CONTENT: stored.get(_CONTENT)}, [dated, *data.corrections]
        return former | ({_CONTENT: data.former_fingerprint} if data.former_fingerprint else {}), data.corrections


step_source.register(ModelTrial, ModelSteps)


def own_logits(model: Any, example: Example) -> Tensor:
    """One example through the model's own forward."""
    inputs = {"input_ids": example.input_ids, "token_type_ids": example.token_type_ids}
    given = {name: torch.tensor(ids, device=model.device)[None] for name, ids in inputs.items() if ids is not None}
    return model(**given).logits[0].float()
