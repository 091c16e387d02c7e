"""A script's Trainer as the loop's source of steps."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn
from transformers.trainer_utils import has_length
from typing_extensions import override

from truestep.checkpoint.reader import Checkpoint
from truestep.data.batching.window import UNNAMED, Window
from truestep.engines.device_traits import traits_of
from truestep.engines.internals import BatchNorm
from truestep.errors import UsageError
from truestep.hf import batches, internals
from truestep.hf.evaluation import CutShort
from truestep.hf.loss import check_loss, collator_of, compute_loss, is_own_loss, loss_of_whole_step, rehearsal, sampled
from truestep.hf.order import Order, Rows
from truestep.hf.planner import INPUTS, CollatingPlanner, Weighted
from truestep.loop.context import Context, state_of
from truestep.loop.steps.examples import is_stream
from truestep.loop.steps.planned import PlannedSteps, StepOptions
from truestep.loop.steps.planner import Planner
from truestep.loop.trial import Trial
from truestep.models.forward.dropout import use_example_dropout, use_torch_dropout
from truestep.models.forward.neftune import noisy_embeddings
from truestep.models.forward.padded.loss import PackedLoss, fastest_loss
from truestep.patching import patched

TRAINER_STATE = "trainer_state.json"


class ScriptTrial(Trial):
    """The script's data, collator and loss, and what the start-up check has found of them."""

    def __init__(self, trainer: Any, loader: Any, order: Order | None) -> None:
        self._trainer, self._engine, args = trainer, trainer.session.engine, trainer.args
        data, self.sample = sampled(loader.dataset, args.seed)
        self.data = data if is_stream(data) else Rows(data, order)
        self.collator, self._items = collator_of(trainer, loader, args.seed), None
        self.findings = check_loss(trainer, self._engine, self.collator, self.sample, trains=True)
        trainer.session.findings = {frozenset(self.findings.filler.inputs): self.findings}
        self.whole_loss = PackedLoss(lambda model, inputs: loss_of_whole_step(trainer, model, inputs))
        if self.findings.weighting and batches.tokens_by_row(self.findings.padded.inputs):
            with rehearsal(trainer) as go_to:
                go_to(0.5)
                self.whole_loss = fastest_loss(self._engine, self.whole_loss.loss, self.findings.padded.inputs)
        # Where attention has no fused dropout, truestep's is the faster one in any case.
        if self.whole_loss.packs or not traits_of(args.device.type).fuses_attention_dropout:
            use_example_dropout(trainer.model)
            self._engine.cleanup.callback(use_torch_dropout, trainer.model)
        if args.neftune_noise_alpha:
            self._engine.cleanup.enter_context(noisy_embeddings(trainer.model, args.neftune_noise_alpha))
        self.whole_loss.check_masks(self._engine)
        self.inputs_seen = 0

    @override
    def train_data(self) -> Any:
        return self.data

    @override
    def loss(self, model: nn.Module, batch: Weighted) -> Tensor:
        if self.findings.weighting:  # the script's loss is a mean, which its weight turns back into a sum
            return cast(Tensor, self.whole_loss(model, batch.inputs, batch.seeds)) * batch.weight
        return compute_loss(self._trainer, model, batch.inputs, self._items)

    @override
    def train_step(self, window: Window) -> None:
        with trainers_step(self._trainer):
            self._update(window)

    def _update(self, window: Window) -> None:
        found, self.inputs_seen = self.findings, int(window.weights[INPUTS])
        ranks = self._engine.runtime.ranks.mesh.data
        if found.weighting is None:
            own = [each.batch.inputs for each in window.micro_batches if each.examples]
            with self._trainer.accelerator.alone():
                items = internals.count_items(self._trainer, own or [found.filler.inputs])
            self._items = items if items is None else items.new_tensor(ranks.sum([items.item() * bool(own)])[0])
        # As in transformers, a loss that is a sum is not divided. One that divides by `num_items_in_batch` itself is
        # averaged over the ranks. Any other is divided by the window's weight.
        if found.weighting.adds_up if found.weighting else found.counts_items:
            window = dataclasses.replace(window, weights={UNNAMED: 1 if found.weighting else ranks.size})
        self._engine.update(window, self.loss)

    def step_options(self) -> StepOptions:
        found, model = self.findings, self._trainer.model
        is_seen = not found.collates_apart or batches.length_of(self.sample[0]) is not None
        has_lengths = is_seen and batches.tokens_by_row(found.filler.inputs) is not None
        has_batch_norm = any(isinstance(module, BatchNorm) for module in model.modules())

        def planner(plain: Planner) -> Planner:
            return CollatingPlanner(
                # An unrecognised loss may call collectives, so every rank needs the same number of micro-batches.
                **vars(dataclasses.replace(plain, lockstep=plain.lockstep or found.weighting is None)),
                collate=self.collator,
                findings=found,
                main_input=getattr(model, "main_input_name", "input_ids"),
                as_asked=found.weighting is None or has_batch_norm,
            )

        return StepOptions(
            planner,
            pads=not self.whole_loss.packs,
            finds_lengths=has_lengths,
            # A script's own loss is cut no finer than asked, in case the check has missed a term.
            fills_stated_batches=is_own_loss(self._trainer),
            loads_ahead=True,
            shuffles=False,  # `Rows.epoch_rows` shuffles, in transformers' order
            checks_sums=False,
            announces_batch=False,
        )

    @override
    def identity(self) -> Mapping[str, Any]:
        return identity_of(self._trainer.args)


def identity_of(args: Any) -> dict[str, Any]:
    """The arguments that a resume must find unchanged, besides the recipe's."""
    choices = {name: getattr(args, name) for name in ("optim", "lr_scheduler_type")}
    own = {name: getattr(choice, "value", choice).removesuffix("_fused") for name, choice in choices.items()}
    return own | {"optim_args": args.optim_args, "data_seed": args.data_seed}


class ScriptSteps(PlannedSteps):
    """The step is any trial's. The script's Trainer decides only an epoch's length, and evaluates."""

    leaves_results = False

    def __init__(self, trainer: Any, trial: Any, context: Context, ignore_keys: Any) -> None:
        """Besides a Trial's methods, `trial` has `step_options` and `inputs_seen`."""
        super().__init__(trial, state_of(context), trial.step_options())
        self._trainer, self.trial, self._ignore_keys = trainer, trial, ignore_keys
        self.evaluates, self.repeats = trainer.eval_dataset is not None, self._options.repeats

    @override
    def start(self, stored: Checkpoint | None) -> None:
        super().start(stored)
        data, size, drops = self._train_data, self.global_batch_size, self._trainer.args.dataloader_drop_last
        # TRL trains only on whole batches of groups, if it has the rows for one.
        if isinstance(data, Rows) and (drops or (self._options.group_size > 1 and len(data) >= size)):
            data.multiple = size
        elif drops:
            self._state.notice("dataloader_drop_last is ignored for a stream: its last step may have fewer examples.")
        if has_length(counted := data if isinstance(data, Rows) else self._trainer.train_dataset):
            self.steps_per_epoch = math.ceil(len(counted) / size) * self._options.repeats
        if self.steps_per_epoch == 0:
            raise UsageError(f"dataloader_drop_last leaves no example, as a step has {size}. Drop it.")

    @override
    def evaluate(self, *, one_batch: bool) -> dict[str, Any] | None:
        try:
            with patched(self._trainer.session, "may_cut_short", True):
                metrics = self._trainer.evaluate(ignore_keys=self._ignore_keys) or {}
        except CutShort:
            return None
        internals.report_to_search(self._trainer, metrics)
        return {name: float(value) for name, value in metrics.items() if isinstance(value, numbers.Real)}

    @override
    def save(self, user_folder: Path) -> dict[str, Any]:
        if self._state.ranks.is_chief:
            self._trainer.state.save_to_json(user_folder.with_name(TRAINER_STATE))
        return super().save(user_folder)


@contextlib.contextmanager
def trainers_step(trainer: Any) -> Iterator[None]:
    """Surrounds an update with what transformers' Trainer does and tells its callbacks."""
    with contextlib.ExitStack() as stack:
        events = _OptimizerEvents(trainer, stack, is_zero=trainer.session.layout.engine == "deepspeed")
        trainer.model.train()
        trainer.session.check_what_trains()
        yield
    events.tell(keep=0)


class _OptimizerEvents:
    """Tells the callbacks once in a step, though ZeRO steps its optimizer for each part of its shards."""

    def __init__(self, trainer: Any, stack: contextlib.ExitStack, *, is_zero: bool) -> None:
        self._trainer = trainer
        substeps = trainer.args.gradient_accumulation_steps - 1
        self._left = [*["on_substep_end"] * substeps, "on_pre_optimizer_step", "on_optimizer_step"]
        stack.enter_context(trainer.optimizer.register_step_pre_hook(lambda *_: self.tell(keep=1)))
        if not is_zero:
            stack.enter_context(trainer.optimizer.register_step_post_hook(lambda *_: self.tell(keep=0)))

    def tell(self, keep: int) -> None:
        """Calls the callbacks for the events that are still due, all but the last `keep`."""
        while len(self._left) > keep:
            tell(self._trainer, self._left.pop(0))


def tell(trainer: Any, event: str) -> None:
    trainer.control = getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)
