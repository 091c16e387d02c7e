"""What the five trainers share. TRL prepares the model and the rows, and a built-in task trains on them."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
import trl
from torch import nn
from torch.utils.data import ConcatDataset
from transformers.trainer_utils import EvalLoopOutput
from trl.trainer.utils import use_adapter
from typing_extensions import override

from truestep import hf
from truestep.checkpoint.engine_state import base_of
from truestep.config.job import DataSettings
from truestep.data.example import Example
from truestep.data.images.format import TOKEN_TYPES
from truestep.errors import UsageError, naming_arguments
from truestep.hf.evaluation import CutShort
from truestep.hf.internals import building_whole_models
from truestep.hf.order import Order
from truestep.loop.context import Context, state_of
from truestep.loop.steps.examples import is_stream
from truestep.loop.steps.planned import PlannedSteps
from truestep.models.loading import sees_images
from truestep.models.positions import position_limit
from truestep.patching import patched
from truestep.tasks.base import Task
from truestep.tasks.inputs import REFERENCE, Models, TaskData
from truestep.trl import arguments, internals
from truestep.trl.examples import ExampleRows, ExampleStream
from truestep.trl.images import ImageCollation
from truestep.trl.trial import TrlTrial

_OWN_SETTINGS = ("master_weights", "mlp_tile_tokens", "sequence_parallel_size", "shard_size")  # further arguments
_LOSS_METHODS = frozenset(["compute_loss", "prediction_step", "_prepare_inputs"])


class TaskTrainer(internals.TrlInternals, hf.Trainer):
    """Comes before TRL's trainer among the bases, and `hf.Trainer` after it: TRL's `__init__` then makes ours."""

    task_class: ClassVar[type[Task]]
    runs_own_losses: ClassVar[bool] = False  # what the task cannot express runs as any Trainer script's loss does
    called = hf.Trainer.called | internals.CALLED

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.own_settings = {name: kwargs.pop(name) for name in _OWN_SETTINGS if name in kwargs}
        library: Any = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("trl."))
        given = self.given = inspect.signature(library.__init__).bind(self, *args, **kwargs).arguments
        stated, notices = given.get("args"), list[str]()
        arguments.screen(stated, notices.append)
        if getattr(stated, "activation_offloading", False):
            self.own_settings["activation_offloading"] = recomputes = given["args"].gradient_checkpointing
            notices += ["activation_offloading is ignored without gradient_checkpointing."] * (not recomputes)
        self.refuse_arguments()
        with contextlib.ExitStack() as stack:
            for name in (name for name in arguments.SWITCHED_OFF if hasattr(stated, name)):
                stack.enter_context(patched(stated, name, False))
            self.loads_policy = loads = isinstance(given["model"], str)
            self._loaders = stack.enter_context(internals.deferring_reference(library, loads_policy=loads))
            super().__init__(*args, **kwargs)
        self.tokens_seen = 0
        self._trial_in_use: TrlTrial | None = None
        for notice in notices:
            self.session.display.notice(notice)
        self._trls_collator = None if given.get("data_collator") else self.data_collator
        self.has_own_loss, self.images = False, None
        self._choose_loss()
        if internals.has_images(self) and not self.has_own_loss:
            self.images = ImageCollation(self.data_collator, base_of(self.model).config.image_token_id)
        if not self.has_own_loss:
            self.task = self._task()
        # With this setting TRL's reference is the model as it was given, which may differ from its files.
        if self._loaders and not loads and getattr(stated, "precompute_ref_log_probs", False):
            self._keep_as_reference()
        del self.given  # it holds the rows as they were before TRL prepared them

    # What each trainer supplies.

    def example(self, row: Any, number: int) -> Example:
        """One of the rows that TRL has prepared, as the task's example."""
        raise NotImplementedError

    def trial_class(self, *, streams: bool) -> type[TrlTrial]:
        raise NotImplementedError

    def task_flags(self) -> dict[str, Any]:
        """The task's settings, which have the names of TRL's."""
        names = vars(self.task_class.settings_class())
        return {name: value for name, value in arguments.changed_fields(self.args).items() if name in names}

    def refuse_arguments(self) -> None:
        """Looks at `given` before TRL acts on it."""

    def beyond_the_task(self) -> str | None:
        """What the script asks for that the task has no place for."""
        causes = {f"a {name} of your own": True for name in _LOSS_METHODS & self._overridden()}
        causes["a data_collator"] = self.data_collator is not self._trls_collator
        causes["a compute_loss_func"] = callable(self.compute_loss_func)  # TRL may put a text there
        causes['"loss" in include_for_metrics'] = bool(self.compute_metrics and "loss" in self.args.include_for_metrics)
        causes["an adapter that needs peft's own forward"] = any(
            each.is_prompt_learning or getattr(each, "alora_invocation_tokens", None)
            for each in getattr(self.model, "peft_config", {}).values()
        )
        model = base_of(self.model)
        places_features = hasattr(model.base_model, "get_image_features") and hasattr(model.config, "image_token_id")
        takes_images = self.task_class.takes_images and places_features and sees_images(model.config)
        causes["images"] = internals.has_images(self) and not takes_images
        return next((cause for cause, applies in causes.items() if applies), None)

    def frozen_models(self) -> dict[str, Callable[[Any], Any] | None]:
        """For `Models`: the reference is the one that the script gave, or the one that TRL would have."""
        if (stated := getattr(self, "ref_model", None)) is not None:
            return {REFERENCE: lambda _: stated}
        return {REFERENCE: self._load_original if self._loaders else None}

    def readable(self, rows: Any) -> Any:
        """Token ids are read far faster as arrays than as lists."""
        return rows if self.images else rows.with_format("numpy")

    # Training and evaluation.

    @override
    def _trial_to_train(self, context: Context, loader: Any) -> Any:
        if self.session.is_sharded and any(
            isinstance(x, trl.LogCompletionsCallback) for x in self.callback_handler.callbacks
        ):
            raise UsageError(
                "LogCompletionsCallback generates on each rank alone, which a sharded model cannot. Drop it."
            )
        collator = getattr(loader.collate_fn, "data_collator", loader.collate_fn)  # transformers may have wrapped it
        self._choose_loss(None if collator is self.data_collator else "a loader with its own collate_fn")
        if self.has_own_loss:
            return super()._trial_to_train(context, loader)
        stream = ExampleStream(loader.dataset, self.example) if is_stream(loader.dataset) else None
        train = stream.start() if stream else self._examples(loader.dataset, self._order_of(loader))
        names = self.eval_dataset if isinstance(self.eval_dataset, dict) else [None] * (self.eval_dataset is not None)
        evaluated: Any = [self._examples(self.get_eval_dataloader(name).dataset) for name in names] or None
        if parts := evaluated:
            evaluated = ConcatDataset(parts)
            evaluated.lengths = np.concatenate([part.lengths for part in parts])
        self.tokens_seen, trial = 0, self._make_trial(context, train, evaluated, stream)
        ways = ["packed" if trial.packs else "padded", *["with shared prefixes"] * trial.shares_prefixes]
        context.notice(f"truestep: the loss is that of --task {self.task.name}; {', '.join(ways)}.")
        return trial

    @override
    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        given = (dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        self._choose_loss()
        if self.has_own_loss:
            return super().evaluation_loop(*given)
        with self.session.opened(self, trains=False) as context:
            examples, self.callback_handler.eval_dataloader = self._examples(dataloader.dataset), dataloader
            trial = self._trial_in_use or self._make_trial(context, None, examples, None)
            options = dataclasses.replace(trial.step_options(), loads_ahead=False)
            with trial.evaluating_on(examples):  # type: ignore[arg-type]
                found = PlannedSteps(trial, state_of(context), options).evaluate(one_batch=False)
            if found is None:
                raise CutShort
            trial.report({name.removeprefix("eval_"): value for name, value in found.items()}, trains=False)
            self.model.eval()  # by which TRL's `log` tells an evaluation
            output = EvalLoopOutput(None, None, {}, len(examples))
            if not (self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only):
                output = super().evaluation_loop(*given)  # whole logits, for `compute_metrics` or `predict`
        return output._replace(metrics={f"{metric_key_prefix}_loss": found["eval_loss"]} | (output.metrics or {}))

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None) -> Any:
        if self.has_own_loss:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        if "input_ids" not in inputs:
            raise UsageError("These rows have no logits to predict. Call `evaluate`, or `generate` on the model.")
        inputs = self._prepare_inputs(inputs)
        names = ["input_ids", "attention_mask", "position_ids"]
        names += [*self.processing_class.image_processor.model_input_names, *TOKEN_TYPES] if self.images else []
        given = {name: inputs[name] for name in names if name in inputs}
        with torch.no_grad():
            logits = model(**given, use_cache=False).logits
        return None, logits, inputs.get("labels", inputs["input_ids"] if logits.dim() == 3 else None)

    def _choose_loss(self, cause: str | None = None) -> None:
        """Is called again before each use, as a script may set a collator or a loss on the finished trainer."""
        if self.has_own_loss or not (cause := self.beyond_the_task() or cause):
            return
        if not self.runs_own_losses:
            raise UsageError(f"{type(self).__name__} cannot have {cause} here. Drop that, or keep TRL's trainer.")
        self.has_own_loss, self.images = True, None
        self.session.display.notice(f"With {cause}, `compute_loss` is run as it is, and no prefix is shared.")

    def _keep_as_reference(self) -> None:
        if getattr(self.model, "is_quantized", False) or any(hasattr(x, "ds_tensor") for x in self.model.parameters()):
            self.session.display.notice("The reference is loaded from the model's files. For another, give ref_model.")
            return
        on_host = {id(each): nn.Parameter(each.detach().to("cpu", copy=True)) for each in self.model.parameters()}
        for module in (kept := copy.deepcopy(self.model, on_host)).modules():
            vars(module).pop("forward", None)  # TRL's replacement would go on calling the policy
        self._loaders[0] = functools.partial(copy.deepcopy, kept)

    def _task(self) -> Task:
        flags = self.task_flags()
        with naming_arguments(dict.fromkeys(vars(self.task_class.settings_class()), False)):
            task = self.task_class(DataSettings(), flags)
        if getattr(self, "aux_loss_enabled", False) and not self.trial_class(streams=False).balances_experts:
            raise UsageError("This loss has no term that balances the experts here. Set router_aux_loss_coef=0.")
        return task

    def _examples(self, rows: Any, order: Order | None = None) -> ExampleRows:
        return ExampleRows(list(rows) if is_stream(rows) else self.readable(rows), self.example, order)

    def _make_trial(self, context: Context, train: Any, evaluated: Any, stream: Any) -> TrlTrial:
        model, tokenizer = self.model, internals.tokenizer_of(self)
        balance = self.router_aux_loss_coef if getattr(self, "aux_loss_enabled", False) else 0.0
        context.recipe = dataclasses.replace(context.recipe, router_aux_loss_coef=balance)
        is_cut = (
            stream or self.images or not (getattr(self.args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset")
        )
        longest = (is_cut and getattr(self.args, "max_length", None)) or position_limit(model.config) or sys.maxsize
        images = self.images.format if self.images else None
        data = TaskData(task=self.task, max_length=longest, train=train, eval=evaluated, images=images)
        # TRL keeps a copy of an adapter that the script brings, as the reference.
        name = "ref" if "ref" in getattr(model, "peft_config", ()) else None
        models = Models(
            base_of(model).config,
            tokenizer,
            lambda _: model,
            self.frozen_models(),
            as_reference=lambda policy: use_adapter(policy, name),
        )
        trial = self.trial_class(streams=bool(stream))(self, context, models, data, stream)
        trial.engine.cleanup.enter_context(patched(self, "_trial_in_use", trial))
        return trial

    def _load_original(self, policy: Any) -> Any:
        with building_whole_models():
            return self.accelerator.prepare_model(self._loaders[0](), evaluation_mode=True)
