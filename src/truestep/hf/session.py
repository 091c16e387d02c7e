"""A Trainer's place among the ranks, and its model on an engine for the length of a call."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from truestep.api import new_state, process_settings
from truestep.checkpoint.engine_state import is_adapter
from truestep.engines.base import Engine
from truestep.engines.ranks import join_ranks
from truestep.engines.state import whole_state
from truestep.errors import UsageError
from truestep.hf import arguments, internals
from truestep.hf.folder import TrainerFolder
from truestep.hf.loss_check import Findings
from truestep.launch.environment import read_placement
from truestep.launch.failures import reporting_failures
from truestep.loop.context import Context, state_of
from truestep.loop.record.display import Display


class Session:
    """On the torch engine the model is plain again after each call. A sharded one keeps its engine."""

    def __init__(self, args: Any) -> None:
        placement = read_placement()
        self._size, self._gpus = placement.world_size if placement else 1, max(args.n_gpu, 1)
        self.is_sharded = arguments.resolve(args, self._size).layout.engine != "torch"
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
        internals.use_one_gpu(args)
        self.context: Context | None = None
        self.parameter_groups: list[list[str]] = []  # the optimizer's, by name, as it was made
        self.findings: dict[frozenset[str], Findings] = {}  # of the loss, by the entries of its batches
        self._is_open = False

    @property
    def engine(self) -> Engine:
        assert self.context is not None
        return state_of(self.context).engines["model"]

    @contextlib.contextmanager
    def opened(self, trainer: Any, *, trains: bool) -> Iterator[Context]:
        if self._is_open and self.context is not None:  # an evaluation inside training
            yield self.context
            return
        with reporting_failures(), contextlib.ExitStack() as stack:
            if self.context is not None and self.engine.model is not trainer.model:
                self._close()
            context = self._reopen(trainer, trains) if self.context else self._open(trainer, trains, stack)
            state = state_of(context)
            stack.callback(state.compiler.close)
            stack.enter_context(process_settings(state))
            stack.callback(self.engine.cleanup.close)
            stack.callback(setattr, self, "_is_open", False)
            self._is_open = True
            yield context

    def gathered_state(self) -> dict[str, torch.Tensor] | None:
        """On the chief, with the master weights. None where the model's own state_dict has them."""
        if not self.is_sharded or self.context is None:
            return None
        model, wanted = self.engine.model, self.engine.parameters
        if is_adapter(model):  # peft saves no more than these
            kept = ("embed", "lm_head", *getattr(model, "peft_config", ()))
            wanted = {name: each for name, each in wanted.items() if each.requires_grad or any(k in name for k in kept)}
        return whole_state(model, self.engine.shards(), self.ranks, wanted, keeps=self.ranks.is_chief)

    def _resolve(self, trainer: Any) -> arguments.Resolved:
        dtypes = {parameter.dtype for parameter in trainer.model.parameters()}
        is_narrow = (
            self.ranks.device.type == "cuda" and torch.bfloat16 in dtypes and torch.cuda.is_bf16_supported(False)
        )
        precision = "bf16" if is_narrow else "no"  # transformers would compute in the weights' type
        resolved = self.resolved = arguments.resolve(trainer.args, self._size, gpus=self._gpus, precision=precision)
        for notice in resolved.notices:
            self.display.notice(notice)
        return resolved

    def _folder(self, args: Any) -> TrainerFolder:
        return TrainerFolder(Path(args.output_dir).absolute(), self.ranks, self.display.notice, overwrite=False)

    def _open(self, trainer: Any, trains: bool, stack: contextlib.ExitStack) -> Context:
        model, resolved = trainer.model, self._resolve(trainer)
        if trainer.is_model_parallel or any(isinstance(each, DTensor) for each in model.parameters()):
            raise UsageError(
                "The model is already spread over devices. Load it without device_map or a distributed config, "
                "and give TrainingArguments `fsdp` or `deepspeed`."
            )
        state = new_state(resolved.recipe, resolved.layout, self.ranks, self._folder(trainer.args), self.display)
        context = Context(state)
        if not self.is_sharded:
            stack.callback(_restore, [(p, p.requires_grad) for p in model.parameters()])
            stack.callback(self._close)
        # An engine that shards is made once, so an evaluation before training has to make the optimizer too.
        if trains or (self.is_sharded and trainer.train_dataset is not None):
            tokenizer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
            context.wrap(model, self._optimizer(trainer, context), tokenizer=tokenizer)
        else:
            context.wrap(model)
        self.context = context
        if resolved.layout.engine == "fsdp":
            _gather_on_any_call(self.engine)
        return context

    def _reopen(self, trainer: Any, trains: bool) -> Context:
        assert self.context is not None
        state = state_of(self.context)
        if trains and self.engine.optimizer is None:
            raise UsageError("The model was sharded for evaluation alone. Give the Trainer its train_dataset first.")
        if trains:
            state.recipe, state.folder = self._resolve(trainer).recipe, self._folder(trainer.args)
            state.total_steps = None
        return self.context

    def _optimizer(self, trainer: Any, context: Context) -> torch.optim.Optimizer:
        if trainer.optimizer is None and self.resolved.has_recipe_optimizer:
            trainer.optimizer = context.recipe_optimizer(trainer.model)
        else:
            made = trainer.create_optimizer()
            trainer.optimizer = trainer.optimizer or made
        names = {parameter: name for name, parameter in trainer.model.named_parameters()}
        self.parameter_groups = [
            [names.get(p, "") for p in group["params"]] for group in trainer.optimizer.param_groups
        ]
        return trainer.optimizer

    def _close(self) -> None:
        if self.context is not None:
            state_of(self.context).cleanup.close()
        self.context = None


def _restore(flags: list[tuple[nn.Parameter, bool]]) -> None:
    for parameter, is_trained in flags:
        parameter.requires_grad_(is_trained)


def _gather_on_any_call(engine: Any) -> None:
    """FSDP gathers what is outside the blocks in the engine's own forward, and a script calls its model directly."""
    in_blocks = {module for block in engine.gathered_modules for module in block.modules()}
    for module in set(engine.model.modules()) - in_blocks:
        if any(True for _ in module.parameters(recurse=False)):
            module.register_forward_pre_hook(lambda *_: engine.runner.unshard())
