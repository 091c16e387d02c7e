"""From a layout to its engine. An engine's library is imported only when it is used."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from truestep.config.layout import Layout
from truestep.engines.base import Engine
from truestep.engines.hardware import resolve_precision
from truestep.engines.plain import TorchEngine
from truestep.launch.internals import hiding_module

# DeepSpeed imports it for its autotuner alone, which takes three seconds on every rank.
_UNUSED_BY_DEEPSPEED = "mlflow"


def fit_to_device(layout: Layout, device: torch.device, notify: Callable[[str], None]) -> Layout:
    """Settles what depends on the hardware, and readies the engine's library."""
    layout = dataclasses.replace(layout, mixed_precision=resolve_precision(layout, device, notify))  # type: ignore[arg-type]
    if layout.zero_stage == 0 and layout.mixed_precision != "no":
        notify(f"Using ZeRO stage 1: stage 0 cannot take an exact step in {layout.mixed_precision}.")
        layout = dataclasses.replace(layout, zero_stage=1)
    if layout.engine == "deepspeed" or "deepspeed" in sys.modules:  # a script may call DeepSpeed itself
        with hiding_module(_UNUSED_BY_DEEPSPEED):
            from truestep.engines.zero.startup import start_deepspeed

        start_deepspeed()
    return layout


def prepare_for_others() -> None:
    """For a script that may start DeepSpeed itself, which on a CPU's ranks would build an unused operation."""
    if "WORLD_SIZE" in os.environ and not torch.cuda.is_available():
        with hiding_module(_UNUSED_BY_DEEPSPEED):
            from truestep.engines.zero.startup import prepare_deepspeed

        prepare_deepspeed()


def engine_class(layout: Layout, *, trains: bool) -> type[Engine]:
    if layout.engine == "fsdp":
        from truestep.engines.fsdp import FsdpEngine

        return FsdpEngine
    if layout.engine == "deepspeed" and (trains or layout.zero_stage == 3):
        from truestep.engines.zero.engine import ZeroEngine

        return ZeroEngine
    return TorchEngine


def sharded_construction(layout: Layout) -> dict[str, Any] | None:
    """The DeepSpeed config under which a model is built straight into shards, on a layout that does so."""
    if layout.zero_stage != 3:
        return None
    from truestep.engines.zero.startup import construction_config

    return construction_config(layout)


def gathered(parameters: Iterable[nn.Parameter]) -> contextlib.AbstractContextManager[Any]:
    """Makes parameters that were built into shards whole for a moment, to write to them."""
    sharded = [parameter for parameter in parameters if hasattr(parameter, "ds_id")]
    if not sharded:
        return contextlib.nullcontext()
    from truestep.engines.zero.startup import gathered

    return gathered(sharded)
