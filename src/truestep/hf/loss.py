"""Calls a script's `compute_loss` as transformers' Trainer would, and finds out what it is."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import accelerate
import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import IterableDataset
from transformers.trainer_utils import has_length
from typing_extensions import override

from truestep.checkpoint.engine_state import base_of
from truestep.data.batching.seeds import seed_generators
from truestep.engines.base import Engine
from truestep.errors import UsageError
from truestep.hf import internals
from truestep.hf.collation import Collator
from truestep.hf.loss_check import LossCheck, LossFacts
from truestep.loop.steps.examples import digest_of, is_stream
from truestep.patching import patched

_SAMPLE = 32


def collator_of(trainer: Any, loader: Any, seed: int) -> Collator:
    has_decoder = getattr(getattr(trainer.model, "config", None), "is_encoder_decoder", False)
    return Collator(loader.collate_fn, seed, has_decoder=has_decoder)


def sampled(data: Any, seed: int) -> tuple[Any, list[Any]]:
    """Returns the data and a sample from all over it, as it may be sorted by label. A stream gives its start."""
    seed_generators(seed, "sample")
    if is_stream(data):
        sample = list(itertools.islice(data, _SAMPLE))
        seed_generators(seed, "sample")
        again = list(itertools.islice(rest := iter(data), 1))
        if digest_of(again) != digest_of(sample[:1]):  # the stream did not restart, so the sample would be lost
            data = _Resumed(data, itertools.chain(sample, again, rest))
    else:
        sample = [data[int(row)] for row in np.linspace(0, len(data) - 1, min(len(data), _SAMPLE))]
    if not sample:
        raise UsageError("The data set has no example.")
    return data, sample


class _Resumed(IterableDataset[Any]):
    """A stream whose first pass is under way."""

    def __init__(self, data: Any, first_pass: Iterator[Any]) -> None:
        self._passes = itertools.chain([first_pass], map(iter, itertools.repeat(data)))
        if hasattr(data, "set_epoch"):
            self.set_epoch = data.set_epoch

    @override
    def __iter__(self) -> Iterator[Any]:
        return next(self._passes)


def loss_of_whole_step(trainer: Any, model: nn.Module, inputs: Any, scale: int = 1) -> Tensor:
    """Computes the loss as if this micro-batch were the whole step, on one process."""
    with trainer.accelerator.alone():
        items = internals.count_items(trainer, [inputs])
        return compute_loss(trainer, model, inputs, None if items is None else items * scale)


def compute_loss(trainer: Any, model: nn.Module, inputs: Any, items: Any) -> Tensor:
    with _autocast_in_forward_only(model, trainer.args.device.type):
        loss = trainer.compute_loss(model, internals.prepare_inputs(trainer, inputs), num_items_in_batch=items)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UsageError(f"The loss is {found}. Return one number, as a tensor.")
    return loss.reshape(())


def is_own_loss(trainer: Any) -> bool:
    """Whether the script wrote any part of the loss: `compute_loss`, a loss function or the model."""
    model = base_of(trainer.model)
    is_inherited = getattr(trainer.compute_loss, "__func__", None) is transformers.Trainer.compute_loss
    return not is_inherited or bool(trainer.compute_loss_func) or not type(model).__module__.startswith("transformers.")


def check_loss(trainer: Any, engine: Engine, collate: Collator, sample: list[Any], *, trains: bool) -> LossFacts:
    def loss(model: nn.Module, inputs: Any, scale: int) -> Tensor:
        return loss_of_whole_step(trainer, model, inputs, scale)

    is_own = is_own_loss(trainer)
    with rehearsal(trainer) as go_to:
        stages = [functools.partial(go_to, share) for share in ((0.75, 0) if is_own else (0,))]
        check = LossCheck(engine, loss, collate, trainer.label_names, is_own=is_own)
        return check.run(sample, stages if trains else [lambda: None])


@contextlib.contextmanager
def rehearsal(trainer: Any) -> Iterator[Callable[[float], None]]:
    """Hides a check from the callbacks and the history. Yields a function that fakes a given share of the run."""
    args, state = trainer.args, dataclasses.replace(trainer.state, log_history=[])

    def go_to(share: float) -> None:
        batch = args.train_batch_size * args.gradient_accumulation_steps * trainer.session.ranks.mesh.data.size
        per_epoch = (
            math.ceil(len(trainer.train_dataset) / batch) if has_length(trainer.train_dataset) else args.max_steps
        )
        steps = args.max_steps if args.max_steps > 0 else math.ceil(per_epoch * args.num_train_epochs)
        trainer.state.max_steps, trainer.state.num_train_epochs = steps, math.ceil(steps / per_epoch)
        trainer.state.global_step, trainer.state.epoch = int(share * steps), int(share * steps) / per_epoch

    with (
        patched(trainer.callback_handler, "callbacks", []),
        patched(trainer, "state", state),
        internals.uncounted(trainer),
    ):
        yield go_to


@contextlib.contextmanager
def _autocast_in_forward_only(model: nn.Module, device_type: str) -> Iterator[None]:
    """As under accelerate, a loss gets outputs in fp32 and is computed in it."""
    if not torch.is_autocast_enabled(device_type):
        yield
        return
    forward = torch.autocast(device_type, torch.get_autocast_dtype(device_type))(model.forward)
    widened = accelerate.utils.convert_outputs_to_fp32(forward)
    with torch.autocast(device_type, enabled=False), patched(model, "forward", widened):
        yield
