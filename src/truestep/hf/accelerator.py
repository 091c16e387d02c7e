"""What `trainer.accelerator` and `trainer.deepspeed` are here: all but their parts that wrap a model and step."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import torch
from torch import nn
from torch.utils.data import DataLoader

from truestep.engines.choose import gathered
from truestep.errors import UsageError
from truestep.patching import patched


class RanksAsAccelerator:
    parallelism_config = fsdp_plugin = None
    _is_alone = False

    def __init__(self, whole_state: Callable[[], Any], deepspeed_plugin: Any) -> None:
        self._whole_state, self.deepspeed_plugin, self.state = whole_state, deepspeed_plugin, self

    def get_state_dict(self, model: Any, unwrap: bool = True) -> Any:
        """The trained model's whole state. Where it is sharded every rank must call this, and the chief gets it."""
        return self._whole_state()

    def prepare_model(self, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        """Puts a frozen model, such as a teacher, whole on each rank's device."""
        if not evaluation_mode:
            raise UsageError("`accelerator.prepare_model` needs evaluation_mode=True: truestep wraps what trains.")
        whole: dict[Any, Any] = {}
        for module in model.modules():
            for name, each in list(module.named_parameters(recurse=False)):
                if hasattr(each, "ds_id"):  # ZeRO-3's arguments had it loaded into shards
                    with gathered([each]):
                        whole[each] = whole[each] if each in whole else nn.Parameter(each.data.clone())
                    setattr(module, name, whole[each])
        return (model if getattr(model, "is_quantized", False) else model.to(self.device)).requires_grad_(False).eval()

    def alone(self) -> contextlib.AbstractContextManager[None]:
        """Inside this block a loss takes its micro-batch for the whole step. The loop weighs the loss afterwards."""
        return patched(self, "_is_alone", True)

    @property
    def num_processes(self) -> int:
        return 1 if self._is_alone else accelerate.PartialState().num_processes

    def gather(self, tensor: Any, **_: Any) -> Any:
        return tensor if self._is_alone else accelerate.utils.gather(tensor)

    gather_for_metrics = gather

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return tensor if self._is_alone else accelerate.utils.reduce(tensor, reduction, scale)

    def unwrap_model(self, model: Any, **_: Any) -> Any:
        return model.module if isinstance(model, DeepSpeedView) else model

    def prepare(self, loader: Any) -> Any:
        if not isinstance(loader, DataLoader):
            raise UsageError("`accelerator.prepare` is not supported: truestep wraps the model and the optimizer.")
        return loader

    def end_training(self) -> None:
        """The ranks' group lasts as long as the process."""

    def clear(self) -> None:
        """No model is kept here."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(state := accelerate.PartialState(), name):
            raise AttributeError(f"`accelerator.{name}` is not supported by truestep.hf.Trainer.")
        return getattr(state, name)


class DeepSpeedView:
    """The model, with the methods by which scripts take its weights from DeepSpeed's engine."""

    def __init__(self, model: nn.Module, whole_state: Callable[[], Any], stage: int, config: dict[str, Any]) -> None:
        self.module, self.config, self._whole_state, self._stage = model, config, whole_state, stage

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("module"), name)

    def zero_optimization_stage(self) -> int:
        return self._stage

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return True

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> Any:
        state = self._whole_state()
        frozen = {name for name, each in self.module.named_parameters() if not each.requires_grad}
        return state and {
            name: each for name, each in state.items() if not (exclude_frozen_parameters and name in frozen)
        }

    def save_16bit_model(self, save_dir: str, save_filename: str = "pytorch_model.bin", **options: bool) -> bool:
        if state := self._zero3_consolidated_16bit_state_dict(**options):
            Path(save_dir).mkdir(parents=True, exist_ok=True)
            torch.save(state, Path(save_dir, save_filename))
        return True
