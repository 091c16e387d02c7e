"""Calls a script's `compute_loss` as transformers' Trainer would, and finds out what it is."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import accelerate
import numpy as np
import torch
import transformers
from torch import Tensor, nn

from truestep.data.batching.seeds import seed_generators
from truestep.engines.base import Engine
from truestep.errors import UsageError
from truestep.hf import internals
from truestep.hf.collation import Collator
from truestep.hf.loss_check import Findings, LossCheck
from truestep.loop.steps.shares import is_stream
from truestep.models.padded.head import forward_replaced

_SAMPLE = 32


def collator_of(trainer: Any, loader: Any) -> Collator:
    has_decoder = getattr(getattr(trainer.model, "config", None), "is_encoder_decoder", False)
    return Collator(loader.collate_fn, trainer.args.seed, has_decoder=has_decoder)


def sample_of(data: Any, seed: int) -> list[Any]:
    """From all over a map-style data set, which may be sorted by label."""
    seed_generators(seed, "sample")
    if is_stream(data):
        sample = list(itertools.islice(data, _SAMPLE))
    else:
        sample = [data[int(row)] for row in np.linspace(0, len(data) - 1, min(len(data), _SAMPLE))]
    if not sample:
        raise UsageError("The data set has no example.")
    return sample


def loss_of_whole_step(trainer: Any, model: nn.Module, inputs: Any, scale: int = 1) -> Tensor:
    """As if this micro-batch were all of the step, on one process."""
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


def check_loss(trainer: Any, engine: Engine, collate: Collator, sample: list[Any]) -> Findings:
    model = trainer.model.get_base_model() if hasattr(trainer.model, "get_base_model") else trainer.model
    is_inherited = getattr(trainer.compute_loss, "__func__", None) is transformers.Trainer.compute_loss
    is_libraries = is_inherited and not trainer.compute_loss_func and type(model).__module__.startswith("transformers.")

    def loss(model: nn.Module, inputs: Any, scale: int) -> Tensor:
        return loss_of_whole_step(trainer, model, inputs, scale)

    with unheard(trainer):
        return LossCheck(engine, loss, collate, trainer.label_names, is_own=not is_libraries).run(sample)


@contextlib.contextmanager
def unheard(trainer: Any) -> Iterator[None]:
    """What a loss logs in a start-up check reaches neither the callbacks nor the history."""
    handler, history = trainer.callback_handler, trainer.state.log_history
    callbacks, handler.callbacks, lines = handler.callbacks, [], len(history)
    try:
        yield
    finally:
        handler.callbacks = callbacks
        del history[lines:]


@contextlib.contextmanager
def _autocast_in_forward_only(model: nn.Module, device_type: str) -> Iterator[None]:
    """As under accelerate, a loss gets outputs in fp32 and is computed in it."""
    if not torch.is_autocast_enabled(device_type):
        yield
        return
    forward = torch.autocast(device_type, torch.get_autocast_dtype(device_type))(model.forward)
    widened = accelerate.utils.convert_outputs_to_fp32(forward)
    with torch.autocast(device_type, enabled=False), forward_replaced(model, widened):
        yield
