"""What the built-in tasks share: a Hugging Face model on an engine, and the fastest path that is right for it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from truestep.config.job import ModelSettings
from truestep.engines.choose import sharded_construction
from truestep.errors import UsageError
from truestep.kernels.dropout import use_cpu_dropout
from truestep.loop.context import Context
from truestep.loop.steps.evaluation import evaluating
from truestep.loop.trial import Trial
from truestep.models import loading, paths
from truestep.models.lora import BASE_CONFIG, add_adapters
from truestep.models.probe import choose_path
from truestep.tasks.prepare import PreparedData


class ModelTrial(Trial):
    is_classifier: bool

    def __init__(
        self,
        context: Context,
        settings: ModelSettings,
        config: Any,
        tokenizer: Any,
        data: PreparedData,
        *,
        trains: bool,
    ) -> None:
        self.settings, self.tokenizer, self.data = settings, tokenizer, data
        model = self._load(context, config, trains=trains)
        longest = max(int(store.lengths.max()) for store in (data.train, data.eval) if store is not None)
        self.path = paths.ForwardPath(model, getattr(config.get_text_config(), "pad_token_id", None) or 0, longest)
        self.engine = context.wrap(model, *((context.recipe_optimizer, context.recipe_scheduler) if trains else ()))
        if self.engine.lockstep and not any(
            getattr(config, f"{part}layerdrop", 0) for part in ("", "encoder_", "decoder_")
        ):
            self.engine.lockstep.trust_modules()
        self._choose_path(context)
        self._pads, self._loads_ahead = not self.path.shape.packed, context.device.type == "cuda"
        context._write_assets[self.engine.name] = self._write_assets

    def train_data(self) -> Any:
        return self.data.train

    def eval_data(self) -> Any:
        return self.data.eval

    def collate(self, examples: list[Any]) -> Any:
        return self.path.collate(examples)

    def metric_names(self) -> list[str]:
        """Known before any evaluation, from a made-up one."""
        labels = torch.tensor([0, 1])
        return ["loss", *self.metrics({"loss": 0.0, "targets": labels, "predictions": labels})]

    def identity(self) -> Mapping[str, Any]:
        assert self.data.train is not None
        lora = {name: value for name, value in vars(self.settings).items() if name.startswith("lora_")}
        return {
            "task": self.data.task,
            "labels": self.data.label_names,
            "model_name_or_path's content": self._fingerprint,
            "the training data's content": self.data.train.fingerprint,
            **lora,
        }

    def _load(self, context: Context, config: Any, *, trains: bool) -> Any:
        settings, layout, name = self.settings, context.layout, self.settings.model_name_or_path
        assert name is not None
        frozen_base = settings.lora_r and layout.engine == "torch"  # the others cast weights themselves
        model, new = loading.load_model(
            name,
            config,
            classifier=self.is_classifier,
            seed=context.recipe.seed,
            dtype=context._runtime.dtype if frozen_base else torch.float32,
            trust_remote_code=settings.trust_remote_code,
            attention=layout.attn_implementation,
            deepspeed_config=sharded_construction(layout),
        )
        self._fingerprint = loading.weights_fingerprint(name)
        if new:
            shown = ", ".join(new[:4]) + (f" and {len(new) - 4} more" if len(new) > 4 else "")
            context.notice(f"New weights, which {name} does not hold: {shown}.")
        if getattr(config, "output_router_logits", False):
            context.notice("Warning: the experts' balancing loss is left out, since it depends on the micro-batch.")
        if settings.lora_r and trains:
            model = add_adapters(model, settings, new, context.recipe.seed, classifier=self.is_classifier)
        elif settings.lora_alpha or settings.lora_dropout or settings.lora_target_modules or settings.lora_r:
            raise UsageError("The --lora_* settings need training, and --lora_r above 0. Give that, or drop them.")
        if context.device.type == "cpu":
            use_cpu_dropout(model)
        return model

    def _choose_path(self, context: Context) -> None:
        def run(function: Callable[[], Any]) -> Any:
            return self.engine.run(lambda _: function())

        runtime, layout = context._runtime, context.layout
        with runtime.compiler.paused(), evaluating([self.engine.model]):
            notices = choose_path(
                self.path, run, context.device, runtime.dtype, classifier=self.is_classifier, packing=layout.packing
            )
        notices += self.path.fit_attention(runtime.compiler, context.device, runtime.dtype)
        if layout.attn_implementation and self.path.shape.packed:
            notices.append(
                f"--attn_implementation {layout.attn_implementation} only checks truestep's packed attention here. "
                "To train with it, give --packing false."
            )
        for notice in notices:
            context.notice(notice)
        context._description["packed"] = self.path.shape.packed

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
