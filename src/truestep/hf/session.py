"""A Trainer's place among the ranks, and its model on an engine for the length of a call."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from typing_extensions import override

from truestep.api import new_state, process_settings
from truestep.checkpoint.engine_state import is_adapter
from truestep.config.recipe import OPTIMIZER_FIELDS
from truestep.data.batching.seeds import keeping_generators
from truestep.engines.base import Engine
from truestep.engines.ranks import join_ranks
from truestep.engines.state import whole_state
from truestep.errors import TrialError, UsageError
from truestep.hf import arguments, internals
from truestep.hf.folder import TrainerFolder
from truestep.hf.loss_check import LossFacts
from truestep.launch.environment import read_placement
from truestep.launch.failures import reporting_failures
from truestep.loop.context import Context, state_of
from truestep.loop.record.display import Display
from truestep.patching import patched

_NARROW = (torch.bfloat16, torch.float16)
_RELEASE = "truestep_release"  # an attribute of each parameter that ZeRO holds between calls, to take it from there


class _Unpickled(functools.partial[None]):
    """A script may pickle its parameters, whose attributes then go along."""

    @override
    def __reduce__(self) -> Any:
        return functools.partial, (int,)


class Session:
    """On the torch engine the model is plain again after each call. A sharded one keeps its engine."""

    def __init__(self, args: Any, own_settings: dict[str, Any]) -> None:
        placement = read_placement()
        self._size, self._gpus = placement.world_size if placement else 1, internals.gpus_of_one_process(args)
        self.layout = arguments.resolve(args, self._size, **own_settings).layout
        self.is_sharded = self.layout.engine != "torch"
        self._shards_weights = self.layout.engine == "fsdp" or self.layout.zero_stage == 3
        with join_ranks(args.ddp_timeout, on_cpu=args.use_cpu) as self.ranks:
            self.display = Display(sys.stdout if self.ranks.is_chief else None)
        if args.device.type != self.ranks.device.type:
            self.display.notice(f"Training on the {self.ranks.device.type}: truestep does not use {args.device.type}.")
        if (args.world_size, args.device.type) != (self._size, self.ranks.device.type):
            # transformers sees ranks on a CPU only if it is told to use the CPU.
            args.use_cpu = self.ranks.device.type == "cpu"
            args.dataloader_pin_memory = False
            internals.find_device_again(args)
        self._gpus = 1 if self._size > 1 else self._gpus
        self.context: Context | None = None
        self.parameter_groups: list[list[str]] = []  # the names in each group of the optimizer, as it was made
        self.findings: dict[frozenset[str], LossFacts] = {}  # what the loss's check found, by a batch's keys
        self.calls = itertools.count()  # counts the calls of `evaluate` and `predict` outside training
        self.may_cut_short = False  # the evaluation in progress is the loop's own
        self._is_open = False
        self._between_calls = contextlib.ExitStack()
        self._made_optimizer: Any = None  # as opposed to one that the script gave
        self._narrow: dict[str, torch.dtype] = {}  # the parameters that the script gave in 16 bits

    @property
    def engine(self) -> Engine:
        assert self.context is not None
        return state_of(self.context).engines["model"]

    @contextlib.contextmanager
    def opened(self, trainer: Any, *, trains: bool) -> Iterator[Context]:
        if self._is_open and self.context is not None:  # an evaluation inside training
            with keeping_generators(self.ranks.device):
                yield self.context
            return
        with reporting_failures(), keeping_generators(self.ranks.device), contextlib.ExitStack() as stack:
            self._between_calls.close()
            self._follow_script(trainer)
            context = self._reopen(trainer, trains, stack) if self.context else self._open(trainer, trains, stack)
            state = state_of(context)
            stack.callback(lambda: self._between_calls.enter_context(state.compiler.paused()))
            stack.callback(state.compiler.close)
            stack.enter_context(process_settings(state))
            stack.callback(self.engine.cleanup.close)
            stack.enter_context(patched(self, "_is_open", True))
            yield context

    def whole_state(self, trainer: Any, *, to_save: bool = False) -> dict[str, torch.Tensor] | None:
        """The model's state in the types that it was given in. Of a sharded model only the chief gets it."""
        if not self.is_sharded:
            return self._as_given(trainer.model.state_dict()) if self._is_open else trainer.model.state_dict()
        if not self._is_open:
            self._follow_script(trainer)
        if self.context is None and self.layout.zero_stage != 3:
            whole = functools.cache(lambda x: (x.full_tensor().cpu() if isinstance(x, DTensor) else x).detach())
            return {name: whole(each) for name, each in trainer.model.state_dict(keep_vars=True).items()}  # ties stay
        if self.context is None:  # it may have been built in shards
            with self.opened(trainer, trains=False):
                pass
        internals.forget_renamings(model := self.engine.model)
        wanted = self.engine.parameters
        if to_save and is_adapter(model):  # peft saves no more than these
            kept = ("embed", "lm_head", *getattr(model, "peft_config", ()))
            wanted = {name: each for name, each in wanted.items() if each.requires_grad or any(k in name for k in kept)}
        state = whole_state(model, self.engine.shards(), self.ranks, wanted, keeps=self.ranks.is_chief)
        return self._as_given(state) if self.ranks.is_chief else None

    def _as_given(self, state: dict[str, Any]) -> dict[str, Any]:
        """Rounds master weights to the 16 bits that they were loaded in. Tied weights stay one tensor."""
        rounded: dict[tuple[int, torch.Size], torch.Tensor] = {}
        for name, dtype in self._narrow.items():
            if name in state and state[name].dtype != dtype:
                key = state[name].data_ptr(), state[name].shape
                rounded[key] = rounded[key] if key in rounded else state[name].to("cpu", dtype)
        return {
            name: rounded.get((each.data_ptr(), each.shape), each) if name in self._narrow else each
            for name, each in state.items()
        }

    def check_what_trains(self) -> None:
        """Runs before each step, as a callback may have frozen or unfrozen parameters."""
        engine = self.engine
        trained, wanted = set(engine.trained), {each for each in engine.parameters.values() if each.requires_grad}
        assert engine.optimizer is not None
        is_regrouped = len(engine.optimizer.param_groups) != self._group_count
        if is_regrouped or (self.is_sharded and wanted != trained):
            raise UsageError(
                "What trains has changed in the middle of the run. That works only without ZeRO and FSDP, for "
                "parameters that the optimizer has held from the start. On ZeRO, use a Trainer for each stage."
            )
        if wanted - trained:
            self.display.notice("Warning: parameters were unfrozen that the optimizer does not hold, so they stay.")

    def _resolve(self, trainer: Any) -> arguments.Resolved:
        dtypes = {parameter.dtype for parameter in trainer.model.parameters()}
        dtypes |= {*self._narrow.values()} if self.context else set()  # the engine may have widened them
        is_narrow = (
            self.ranks.device.type == "cuda" and torch.bfloat16 in dtypes and torch.cuda.is_bf16_supported(False)
        )
        precision = "bf16" if is_narrow else "no"  # transformers would compute in the weights' type
        resolved = self.resolved = arguments.resolve(
            trainer.args, self._size, gpus=self._gpus, precision=precision, **trainer.own_settings
        )
        for notice in resolved.notices:
            self.display.notice(notice)
        return resolved

    def _folder(self, args: Any) -> TrainerFolder:
        return TrainerFolder(Path(args.output_dir).absolute(), self.ranks, self.display.notice, overwrite=False)

    def _open(self, trainer: Any, trains: bool, stack: contextlib.ExitStack) -> Context:
        model, resolved = trainer.model, self._resolve(trainer)
        # An engine that shards is made once, so an evaluation before training has to make the optimizer too.
        may_train = trainer.train_dataset is not None and any(each.requires_grad for each in model.parameters())
        trains = trains or (self.is_sharded and may_train)
        is_kept = self._shards_weights or (self.is_sharded and trains)
        for parameter in model.parameters() if trains or is_kept else ():
            getattr(parameter, _RELEASE, lambda: None)()  # from an earlier Trainer
        if trainer.is_model_parallel or any(isinstance(each, DTensor) for each in model.parameters()):
            raise UsageError(
                "The model is already spread over devices. Load it without device_map or a distributed config, "
                "and give TrainingArguments `fsdp` or `deepspeed`. After FSDP, save the model and load it again."
            )
        state = new_state(resolved.recipe, resolved.layout, self.ranks, self._folder(trainer.args), self.display)
        context = Context(state)
        named = dict(model.named_parameters(remove_duplicate=False))
        self._narrow = {name: each.dtype for name, each in named.items() if each.dtype in _NARROW}
        trained = {each.dtype for each in named.values() if each.requires_grad}
        state.final_dtype = trained.pop() if len(trained) == 1 else torch.float32
        if not self._shards_weights:
            narrow = [(named[name], dtype) for name, dtype in self._narrow.items()]
            (state.cleanup if is_kept else stack).callback(_narrow_again, narrow)
        if not is_kept:
            stack.callback(self._close)
        flags = [(each, each.requires_grad) for each in model.parameters()]
        if trains:
            self._wrap_for_training(trainer, context)
        else:
            context.wrap(model)
        self.context, self._opened_with = context, _lasting_settings(resolved)
        for parameter, was_trained in () if is_kept and trains else flags:
            parameter.requires_grad_(was_trained and (not trains or parameter.requires_grad))
        # The engine froze the parameters that the optimizer does not hold.
        self._left_out = [each for each, was_trained in flags if was_trained and not each.requires_grad]
        stack.callback(_unfreeze, self._left_out)
        if resolved.layout.engine == "fsdp":
            _gather_on_any_call(self.engine)
        elif is_kept:
            release = _Unpickled(self._release, trainer)
            for parameter in model.parameters():
                setattr(parameter, _RELEASE, release)
                state.cleanup.callback(delattr, parameter, _RELEASE)
        return context

    def _follow_script(self, trainer: Any) -> None:
        """Between two calls a script may load other weights, or replace its model, as when it merges an adapter."""
        if self.context is not None and self.engine.model is not trainer.model:
            self._release(trainer)
        elif self.context is not None:
            self.engine.take_changed_weights()

    def _release(self, trainer: Any) -> None:
        """An optimizer that has been sharded is of no use to another engine."""
        if self._is_open:
            raise UsageError("Another Trainer is at work on this model. In a callback, call that one's `evaluate`.")
        self.engine.release()
        self._close()
        if trainer.optimizer is self._made_optimizer:
            trainer.optimizer = None
            internals.forget_own_scheduler(trainer)

    def _reopen(self, trainer: Any, trains: bool, stack: contextlib.ExitStack) -> Context:
        assert self.context is not None
        state = state_of(self.context)
        for parameter in (each for each in self._left_out if each.requires_grad):
            parameter.requires_grad_(False)
            stack.callback(parameter.requires_grad_, True)
        if trains and self.engine.optimizer is None:
            raise UsageError("The model was sharded for evaluation alone. Give the Trainer its train_dataset first.")
        if trains:
            now = _lasting_settings(resolved := self._resolve(trainer))
            changed = [name for name in now if now[name] != self._opened_with[name]]
            if changed := changed + ["trainer.optimizer"] * (trainer.optimizer is not self.engine.optimizer):
                raise UsageError(
                    f"{', '.join(changed)} cannot change once a call has put the model on ZeRO or FSDP. "
                    "Set the arguments before the first call of evaluate or train."
                )
            state.recipe, state.folder = resolved.recipe, self._folder(trainer.args)
            state.total_steps = None
        return self.context

    def _wrap_for_training(self, trainer: Any, context: Context) -> None:
        model, optimizer = trainer.model, self._optimizer(trainer, context)
        if not self.is_sharded and not is_adapter(model):  # a callback may unfreeze what the optimizer holds
            _unfreeze([p for group in optimizer.param_groups for p in group["params"] if p.dtype == torch.float32])
        tokenizer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        try:
            context.wrap(model, optimizer, tokenizer=tokenizer)
        except TrialError as error:
            raise UsageError(str(error).replace("`wrap`", "The Trainer").replace("wrap that", "train that")) from None
        self._group_count = len(optimizer.param_groups)

    def _optimizer(self, trainer: Any, context: Context) -> torch.optim.Optimizer:
        given = trainer.optimizer
        if given is None and self.resolved.has_recipe_optimizer:
            trainer.optimizer = context.recipe_optimizer(trainer.model)
        else:
            made = trainer.create_optimizer()
            trainer.optimizer = trainer.optimizer or made
        self._made_optimizer = self._made_optimizer if given else trainer.optimizer
        names = {parameter: name for name, parameter in trainer.model.named_parameters()}
        self.parameter_groups = [
            [names.get(p, "") for p in group["params"]] for group in trainer.optimizer.param_groups
        ]
        return trainer.optimizer

    def _close(self) -> None:
        if self.context is not None:
            state_of(self.context).cleanup.close()
        self.context = None


def _lasting_settings(resolved: arguments.Resolved) -> dict[str, Any]:
    """Those that an engine and its optimizer take when they are made."""
    names = "seed", "max_grad_norm", *OPTIMIZER_FIELDS
    return vars(resolved.layout) | {name: getattr(resolved.recipe, name) for name in names}


def _unfreeze(parameters: list[nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.requires_grad_(True)


def _narrow_again(dtypes: list[tuple[nn.Parameter, torch.dtype]]) -> None:
    """The script gets its model back in the types that it had. A checkpoint keeps the master weights."""
    for parameter, dtype in dtypes:
        parameter.data = parameter.data.to(dtype)


def _gather_on_any_call(engine: Any) -> None:
    """FSDP gathers what is outside the blocks in the engine's own forward, and a script calls its model directly."""
    in_blocks = {module for block in engine.gathered_modules for module in block.modules()}
    for module in set(engine.model.modules()) - in_blocks:
        if any(True for _ in module.parameters(recurse=False)):
            module.register_forward_pre_hook(lambda *_: engine.runner.unshard())
