"""The same step on every layout, and a resume anywhere. `__all__` is the API, and the rest is private."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from truestep.api import init
    from truestep.config.layout import Layout
    from truestep.config.recipe import Recipe
    from truestep.config.units import Batch, Epoch
    from truestep.determined.callbacks import PyTorchCallback
    from truestep.determined.config import overwrite_deepspeed_config
    from truestep.determined.context import DeepSpeedTrialContext
    from truestep.determined.loader import DataLoader
    from truestep.determined.metrics import Reducer
    from truestep.determined.mpu import ModelParallelUnit, make_data_parallel_mpu, make_deepspeed_mpu
    from truestep.determined.trial import DeepSpeedTrial
    from truestep.errors import TrialError, TruestepError
    from truestep.inference.engine import init_inference
    from truestep.loop.callbacks import Callback, EarlyStopping
    from truestep.loop.context import Context
    from truestep.loop.reducers import MetricReducer
    from truestep.loop.trainer import Trainer
    from truestep.loop.trial import Trial

__all__ = [
    "Batch",
    "Callback",
    "Context",
    "DataLoader",
    "DeepSpeedTrial",
    "DeepSpeedTrialContext",
    "EarlyStopping",
    "Epoch",
    "Layout",
    "MetricReducer",
    "ModelParallelUnit",
    "PyTorchCallback",
    "Recipe",
    "Reducer",
    "Trainer",
    "Trial",
    "TrialError",
    "TruestepError",
    "init",
    "init_inference",
    "make_data_parallel_mpu",
    "make_deepspeed_mpu",
    "overwrite_deepspeed_config",
]

# Imported on first use, so that the command line can answer without torch.
_HOMES = {
    "api": ["init"],
    "config.layout": ["Layout"],
    "config.recipe": ["Recipe"],
    "determined.callbacks": ["PyTorchCallback"],
    "determined.config": ["overwrite_deepspeed_config"],
    "determined.context": ["DeepSpeedTrialContext"],
    "determined.loader": ["DataLoader"],
    "determined.metrics": ["Reducer"],
    "determined.mpu": ["ModelParallelUnit", "make_data_parallel_mpu", "make_deepspeed_mpu"],
    "determined.trial": ["DeepSpeedTrial"],
    "errors": ["TrialError", "TruestepError"],
    "inference.engine": ["init_inference"],
    "loop.callbacks": ["Callback", "EarlyStopping"],
    "loop.context": ["Context"],
    "loop.reducers": ["MetricReducer"],
    "loop.trainer": ["Trainer"],
    "loop.trial": ["Trial"],
    "loop.units": ["Batch", "Epoch"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"truestep.{home}"), name)
    raise AttributeError(f"module 'truestep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
