"""transformers' Trainer, whose loops are replaced by truestep's. The rest is inherited, with its results and files."""

import inspect
from pathlib import Path
from typing import Any, ClassVar

import huggingface_hub
import transformers
from transformers.hyperparameter_search import default_hp_search_backend
from transformers.trainer_utils import EvalLoopOutput, HPSearchBackend, TrainOutput, align_special_tokens, speed_metrics

from truestep.errors import UsageError
from truestep.hf import evaluation, internals
from truestep.hf.accelerator import DeepSpeedView, RanksAsAccelerator
from truestep.hf.callbacks import configure_run
from truestep.hf.order import Order, order_of_own_loader, shuffled
from truestep.hf.session import Session
from truestep.hf.steps import ScriptSteps, ScriptTrial, tell
from truestep.loop.context import Context, state_of
from truestep.patching import patched

# The methods that a subclass may override, since they are called.
_CALLED = (
    "__init__ add_callback call_model_init compute_loss create_model_card create_optimizer create_scheduler end "
    "evaluate evaluation_loop get_decay_parameter_names get_learning_rates get_num_trainable_parameters "
    "get_optimizer_cls_and_kwargs get_optimizer_group init_hf_repo is_local_process_zero is_world_process_zero "
    "load_generation_config log log_metrics metrics_format pop_callback predict prediction_step push_to_hub "
    "get_train_dataloader hyperparameter_search "
    f"remove_callback save_metrics save_model save_state train {internals.CALLED}"
)
_INSTEAD = {
    "training_step": "Override compute_loss, or add a callback.",
    "create_optimizer_and_scheduler": "Override create_optimizer and create_scheduler.",
}


class Trainer(internals.TrainerInternals):
    """Takes what `transformers.Trainer` takes. docs/hf.md says what differs."""

    called: ClassVar[frozenset[str]] = frozenset(_CALLED.split())
    has_own_loss = True  # false where a built-in task's loss takes the place of `compute_loss`
    hub_model_id: str | None
    deepspeed: Any
    model_wrapped: Any
    optimizer: Any
    lr_scheduler: Any

    def __init__(self, *args: Any, master_weights: bool = True, shard_size: int | None = None, **kwargs: Any) -> None:
        self._refuse_unused_overrides()
        own = {"master_weights": master_weights, "shard_size": shard_size}
        self.own_settings: dict[str, Any] = own | vars(self).get("own_settings", {})  # a trainer for TRL has set more
        super().__init__(*args, **kwargs)
        # transformers' JIT checkpoint callback would take over SIGTERM, on which the loop saves anyway.
        for callback in [each for each in self.callback_handler.callbacks if "JITCheckpoint" in type(each).__name__]:
            self.remove_callback(callback)
        self._show_deepspeed()

    def create_accelerator_and_postprocess(self) -> None:
        self.session = Session(self.args, self.own_settings)
        self.accelerator = RanksAsAccelerator(lambda: self.session.whole_state(self), self.args.deepspeed_plugin)
        self.is_deepspeed_enabled = self.is_fsdp_enabled = False  # keeps transformers off its own sharded paths

    def train(
        self,
        resume_from_checkpoint: str | Path | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: Any = None,
    ) -> TrainOutput:
        self._refuse_unused_overrides()
        internals.memory_tracker(self).start()
        if self.model_init is not None:
            transformers.set_seed(self.args.seed)
            self.model = self.model_wrapped = self.call_model_init(trial)
            self.optimizer = self.lr_scheduler = None
        folder = internals.set_up_trial(self, trial)
        self._show_deepspeed()
        is_text = isinstance(self.processing_class, transformers.PreTrainedTokenizerBase | transformers.ProcessorMixin)
        if is_text and hasattr(self.model, "config"):
            align_special_tokens(self.model, self.processing_class)
        loader = self.callback_handler.train_dataloader = self.get_train_dataloader()
        internals.forget_own_scheduler(self)
        with (
            patched(self.args, "output_dir", folder),
            self.session.opened(self, trains=True) as context,
            state_of(context).folder.held(),
        ):
            state = state_of(context)
            state.scheduler_factories["model"] = lambda optimizer: self._scheduler(context, optimizer)
            base = getattr(self.model, "name_or_path", None) or type(self.model).__name__
            state.description = {"trainer": type(self).__name__, "base_model": base}
            source = ScriptSteps(self, self._trial_to_train(context, loader), context, ignore_keys_for_eval)
            run, events = configure_run(self, context, source, resume_from_checkpoint)
            with patched(self, "is_in_train", True):
                examples = sum(metrics["examples"] for metrics in run.steps())
            loss = sum(events.losses) / len(events.losses) if events.losses else 0.0
            metrics = speed_metrics("train", events.started, examples, self.state.global_step - events.first_step)
            metrics |= {"total_flos": self.state.total_flos, "train_loss": loss}
            internals.memory_tracker(self).stop_and_update_metrics(metrics)
            self.log(metrics)
            tell(self, "on_train_end")
        internals.finish_push(self)
        self.session.display.repeat_warnings()
        return TrainOutput(self.state.global_step, loss, metrics)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        with self.session.opened(self, trains=False):
            return evaluation.evaluation_loop(
                self,
                dataloader,
                loss_only=self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only,
                ignore_keys=ignore_keys,
                prefix=metric_key_prefix,
                keeps_rows=description == "Prediction",
            )

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every rank must call this where the model is sharded."""
        state = self.session.whole_state(self, to_save=True)
        if self.args.should_save:
            internals.save_model(self, output_dir or self.args.output_dir, state)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        is_private = (self.args.hub_private_repo if private is None else private) is not False
        with patched(self.args, "hub_private_repo", is_private):
            super().init_hf_repo(token=token)
        name = self.hub_model_id if is_private and self.is_world_process_zero() else None
        if name and not huggingface_hub.model_info(name, token=token or self.args.hub_token).private:
            self.hub_model_id = None
            raise UsageError(f"{name} exists and is public. To publish there, set hub_private_repo=False.")

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        with internals.uploading_no_records(self):
            return super().push_to_hub(*args, **kwargs)

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        backend = inspect.signature(super().hyperparameter_search).bind(*args, **kwargs).arguments.get("backend")
        if HPSearchBackend(backend or default_hp_search_backend()) != HPSearchBackend.OPTUNA:
            raise UsageError('hyperparameter_search needs backend="optuna". For others, make a Trainer in each trial.')
        return super().hyperparameter_search(*args, **kwargs)

    def _show_deepspeed(self) -> None:
        """Scripts look at these to choose how to save, and take the weights from them."""
        if (stage := self.session.layout.zero_stage) is not None:
            config = getattr(getattr(self.args, "hf_deepspeed_config", None), "config", None)
            config = config or {"zero_optimization": {"stage": stage}}
            self.is_deepspeed_enabled = True
            self.deepspeed = self.model_wrapped = DeepSpeedView(
                self.model, lambda: self.session.whole_state(self), stage, config
            )

    def _trial_to_train(self, context: Context, loader: Any) -> Any:
        """Makes the trial, and tells the user what its start-up check has found."""
        trial = ScriptTrial(self, loader, self._order_of(loader))
        fast, weighting = trial.whole_loss, trial.findings.weighting
        state_of(context).description["packed"] = fast.packs
        if weighting is None:
            failure = trial.findings.failure
            cause = f"could not be checked ({failure})" if failure else "is no mean over examples, labels or weights"
            context.notice(
                f"Warning: the loss {cause}, so each micro-batch keeps its own, as in transformers. "
                "The result depends on per_device_train_batch_size."
            )
            return trial
        ways = ["packed" if fast.packs else "in the collator's batches", *["with the fused head"] * bool(fast.head)]
        context.notice(f"truestep: the loss is {weighting}, taken over the whole step; {', '.join(ways)}.")
        return trial

    def _order_of(self, loader: Any) -> Order | None:
        """What gives each epoch's rows, or None if they keep their order."""
        args = self.args
        seed = args.seed if args.data_seed is None else args.data_seed
        if self._overridden() & {"get_train_dataloader", "_get_train_sampler"}:
            return order_of_own_loader(loader, seed, args.per_device_train_batch_size, self.session.ranks)
        return None if args.train_sampling_strategy == "sequential" else shuffled(seed)

    def _scheduler(self, context: Context, optimizer: Any) -> Any:
        if self.lr_scheduler is None and self.session.resolved.has_recipe_schedule:
            self.lr_scheduler = context.recipe_scheduler(optimizer)
            internals.note_own_scheduler(self)
        elif (given := self.lr_scheduler) is None or type(self).create_scheduler is not Trainer.create_scheduler:
            made = self.create_scheduler(num_training_steps=context.total_steps)
            self.lr_scheduler = self.lr_scheduler or made or given
        self.session.engine.adopt_scheduler(self.lr_scheduler)
        return self.lr_scheduler

    def _overridden(self) -> set[str]:
        """The methods of the library's Trainer that the script has replaced."""
        kinds = type(self).__mro__
        library = [next(kind for kind in kinds if kind.__module__.startswith("truestep.")), Seq2SeqTrainer]
        own = [kind for kind in kinds if not any(issubclass(each, kind) for each in library)]
        names = {name for holder in (self, *own) for name, value in vars(holder).items() if inspect.isroutine(value)}
        return {name for name in names if any(inspect.isroutine(getattr(kind, name, None)) for kind in library)}

    def _refuse_unused_overrides(self) -> None:
        for name in sorted(self._overridden() - self.called):
            if not name.startswith("__"):
                raise UsageError(
                    f"{type(self).__name__} overrides {name}, which truestep does not use. "
                    + _INSTEAD.get(name, "Remove it, or keep the original Trainer for this script.")
                )


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """Takes what `transformers.Seq2SeqTrainer` takes."""

    def evaluate(self, *args: Any, **options: Any) -> dict[str, float]:
        return super().evaluate(*args, **self._in_lockstep() | options)

    def predict(self, *args: Any, **options: Any) -> Any:
        return super().predict(*args, **self._in_lockstep() | options)

    def _in_lockstep(self) -> dict[str, bool]:
        """Sharded weights are gathered for each token, so a rank that is done has to go on with the others."""
        return {"synced_gpus": self.session.is_sharded and self.session.ranks.size > 1}
