"""Reads a checkpoint of transformers' Trainer into any engine. Only tensors and plain values are loaded."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

from truestep.checkpoint.engine_state import LOCAL_OPTIONS, base_of, is_adapter, load_tensors
from truestep.engines import state
from truestep.engines.base import Engine
from truestep.engines.optim.optimizer_setup import drop_groups
from truestep.engines.state import WEIGHT, Piece, Shard
from truestep.errors import UsageError
from truestep.hf import internals
from truestep.hf.steps import TRAINER_STATE
from truestep.models.adapters import names_in_files

_SHARDED = ("global_step*", "pytorch_model_fsdp*", "optimizer_0", "optimizer.bin")


class TransformersCheckpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        if any(True for pattern in _SHARDED for _ in path.glob(pattern)):
            raise UsageError(
                f"transformers' Trainer wrote {path} under DeepSpeed or FSDP, and truestep takes over only what one "
                "process or DDP wrote. Load the model from it, and start a new run."
            )
        try:
            self.state = transformers.TrainerState.load_from_json(path / TRAINER_STATE)
        except (ValueError, TypeError) as error:
            raise UsageError(f"Cannot read {path / TRAINER_STATE}: {error}. Resume from another checkpoint.") from None
        self._weights: dict[str, Tensor] = {}
        self._moments: dict[str, dict[str, Any]] = {}

    def load(self, engine: Engine, groups: list[list[str]] | None) -> list[str]:
        """`groups` name the optimizer's parameters as it was made; None loads only weights. Returns what is lost."""
        self._weights = self._read_weights(engine)
        has_optimizer = groups is not None and all((self.path / f"{n}.pt").exists() for n in ("optimizer", "scheduler"))
        if groups is not None and has_optimizer:
            self._take_optimizer(engine, groups)
        load_tensors(engine, self, self._weights)
        self._weights, self._moments = {}, {}
        lost = ["the random generators' states, so dropout and a collator draw anew"]
        lost += ["fp16's loss scale"] * (self.path / "scaler.pt").exists()
        if groups is not None and not has_optimizer:
            for _ in range(self.state.global_step):
                engine.advance_schedule()
            lost.append("the optimizer's state, which it does not hold")
        return lost

    def optimizer_state(self, name: str) -> dict[str, dict[str, Any]]:
        """A parameter that never had a gradient has no state, and ZeRO's shards need one for all."""
        name = name if name in self._moments else next(iter(self._moments), name)
        return state.describe_state(Shard(self._weights[name], [], self._moments.get(name)))

    def read_into(self, piece: Piece) -> None:
        whole = self._weights[piece.name] if piece.kind == WEIGHT else self._moments.get(piece.name, {}).get(piece.kind)
        if whole is None:
            piece.tensor.zero_()
        else:
            piece.tensor.copy_(whole.reshape(-1)[piece.start : piece.start + len(piece.tensor)])

    def _take_optimizer(self, engine: Engine, groups: list[list[str]]) -> None:
        stored, optimizer = self._unpickle("optimizer.pt"), engine.optimizer
        assert optimizer is not None
        theirs = [group for group in stored["param_groups"] if group["params"]]
        groups = [names for names in groups if names]
        own_options = optimizer.defaults.keys() - LOCAL_OPTIONS
        is_same_kind = all(len(own_options & group.keys()) >= len(own_options) - 1 for group in theirs)
        if [len(group["params"]) for group in theirs] != list(map(len, groups)) or not is_same_kind:
            raise UsageError(f"The optimizer in {self.path} is of another kind, or has other groups. Build it as then.")
        for names, group, live in zip(groups, theirs, optimizer.param_groups, strict=True):
            pairs = zip(names, group["params"], strict=True)
            self._moments |= {name: stored["state"][index] for name, index in pairs if index in stored["state"]}
            live.update({key: value for key, value in group.items() if key not in LOCAL_OPTIONS})
        schedule = self._unpickle("scheduler.pt")
        drop_groups(schedule, [bool(group["params"]) for group in stored["param_groups"]])
        engine.scheduler.load_state_dict(schedule)

    def _read_weights(self, engine: Engine) -> dict[str, Tensor]:
        model: Any = engine.model
        found = self._files("adapter_model" if is_adapter(model) else "model")
        if is_adapter(model):
            active = model.active_adapters()[0] if base_of(model) is model else model.active_adapter
            names = names_in_files(model, active, model.state_dict(keep_vars=True), False)
            found = {names[key]: tensor for key, tensor in found.items() if key in names}
        found |= {name: found[alias] for alias, name in state.aliases(model).items() if alias in found}
        needed = {name: each for name, each in engine.parameters.items() if each.requires_grad or not is_adapter(model)}
        if found and needed.keys() - found.keys() and isinstance(model, transformers.PreTrainedModel):
            found = self._through_its_library(model)
        for name, parameter in needed.items():
            if name not in found or found[name].shape != state.full_shape(parameter):
                raise UsageError(f"{self.path} has no {name} of this model's shape. Build the model as that run did.")
        return found

    def _through_its_library(self, model: Any) -> dict[str, Tensor]:
        """Some models' tensors have other names or shapes in files than in memory."""
        with internals.building_whole_models():
            loaded, report = type(model).from_pretrained(
                self.path, config=model.config, weights_only=True, output_loading_info=True
            )
        return {name: tensor for name, tensor in loaded.state_dict().items() if name not in report["missing_keys"]}

    def _files(self, stem: str) -> dict[str, Tensor]:
        index = self.path / f"{stem}.safetensors.index.json"
        files = (
            set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {f"{stem}.safetensors"}
        )
        if all((self.path / file).is_file() for file in files):
            return {name: tensor for file in files for name, tensor in load_file(self.path / file).items()}
        older = f"{'pytorch_' * (stem == 'model')}{stem}.bin"
        return self._unpickle(older) if (self.path / older).exists() else {}

    def _unpickle(self, name: str) -> Any:
        try:
            return torch.load(self.path / name, "cpu", weights_only=True, mmap=True)
        except (pickle.UnpicklingError, RuntimeError):
            raise UsageError(f"{self.path / name} is damaged, or holds more than tensors and plain values.") from None
