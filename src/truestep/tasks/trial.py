"""What the built-in tasks share: a Hugging Face model on an engine, and the fastest path that is right for it."""

import abc
from collections.abc import Callable, Mapping
from pathlib import Path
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
from truestep.loop.steps.source import StepSource
from truestep.loop.trial import Trial
from truestep.models import loading
from truestep.models.kinds import ModelKind
from truestep.models.lora import BASE_CONFIG, add_adapters
from truestep.models.paths import ForwardPath
from truestep.models.probe import choose_path
from truestep.tasks.prepare import PreparedData


class ModelTrial(Trial, abc.ABC):
    """A task's trial names its model and its forward path, and writes `loss`, `own_loss` and `metrics`."""

    model_kind: ClassVar[ModelKind]
    path_class: ClassVar[type[ForwardPath]]

    def __init__(self, context: Context, job: Job, config: Any, tokenizer: Any, data: PreparedData) -> None:
        self.settings, self.tokenizer, self.data, state = job.model, tokenizer, data, state_of(context)
        self.describe_model(config)
        model = self._load(state, config, trains=job.run.do_train)
        longest = max(int(store.lengths.max()) for store in (data.train, data.eval) if store is not None)
        self.path = self.path_class(model, longest)
        factories = (context.recipe_optimizer, context.recipe_scheduler) if job.run.do_train else ()
        self.engine = context.wrap(model, *factories)
        skips_layers = any(getattr(config, f"{part}layerdrop", 0) for part in ("", "encoder_", "decoder_"))
        if self.engine.lockstep and not skips_layers:
            self.engine.lockstep.trust_modules()
        self._choose_path(state)
        state.write_assets[self.engine.name] = self._write_assets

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
            "the training data's content": self.data.train.fingerprint,
            **lora,
        }

    def _load(self, state: LoopState, config: Any, *, trains: bool) -> Any:
        settings, layout, name = self.settings, state.layout, self.settings.model_name_or_path
        assert name is not None
        frozen_base = settings.lora_r and layout.engine == "torch"  # the others cast weights themselves
        model, new = loading.load_model(
            name,
            config,
            self.model_kind,
            seed=state.recipe.seed,
            dtype=state.runtime.dtype if frozen_base else torch.float32,
            trust_remote_code=settings.trust_remote_code,
            attention=layout.attn_implementation,
            deepspeed_config=sharded_construction(layout),
        )
        self._fingerprint = loading.weights_fingerprint(name)
        if new:
            shown = ", ".join(new[:4]) + (f" and {len(new) - 4} more" if len(new) > 4 else "")
            state.notice(f"New weights, which {name} does not hold: {shown}.")
        if getattr(config, "output_router_logits", False):
            state.notice("Warning: the experts' balancing loss is left out, since it depends on the micro-batch.")
        if settings.lora_r and trains:
            model = add_adapters(model, settings, new, state.recipe.seed, self.model_kind)
        elif settings.lora_alpha or settings.lora_dropout or settings.lora_target_modules or settings.lora_r:
            raise UsageError("The --lora_* settings need training, and --lora_r above 0. Give that, or drop them.")
        if state.ranks.device.type == "cpu":
            use_cpu_dropout(model)
        return model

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

    def _write_assets(self, folder: Path) -> None:
        model: Any = self.path.model
        model.config.architectures = [type(model).__name__]
        if self.settings.lora_r:
            self.engine.model.peft_config["default"].save_pretrained(folder)  # type: ignore[index,union-attr]
            model.config.to_json_file(folder / BASE_CONFIG)
        else:
            model.config.save_pretrained(folder)
            if model.can_generate():
                model.generation_config.to_json_file(folder / "generation_config.json")
        self.tokenizer.save_pretrained(folder)


@step_source.register
def _(trial: ModelTrial, context: Context) -> StepSource:
    pads, loads_ahead = not trial.path.shape.packed, context.device.type == "cuda"
    return PlannedSteps(trial, state_of(context), pads=pads, loads_ahead=loads_ahead)


def own_logits(model: Any, example: Example) -> Tensor:
    """One example through the model's own forward."""
    inputs = {"input_ids": example.input_ids, "token_type_ids": example.token_type_ids}
    given = {name: torch.tensor(ids, device=model.device)[None] for name, ids in inputs.items() if ids is not None}
    return model(**given).logits[0].float()
