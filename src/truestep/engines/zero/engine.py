"""The DeepSpeed engine: ZeRO stages 0 to 3, with offload."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.engines.base import Engine
from truestep.engines.gradients import clip_
from truestep.engines.lockstep import reached_parameters
from truestep.engines.optim.optimizer_setup import OptimizerSource
from truestep.engines.runtime import Runtime
from truestep.engines.state import Shard, full_shape
from truestep.engines.zero import internals
from truestep.engines.zero.config import deepspeed_config, sums_on_host
from truestep.engines.zero.gradient_order import reducing_in_fixed_order
from truestep.errors import UsageError
from truestep.patching import patched


class ZeroEngine(Engine):
    def __init__(self, name: str, model: nn.Module, optimizer: OptimizerSource | None, runtime: Runtime) -> None:
        layout = runtime.layout
        self.stage = layout.zero_stage or 0
        overlaps = isinstance(layout.deepspeed, dict) and layout.deepspeed.get("zero_optimization", {}).get(
            "overlap_comm", False
        )
        self.needs_lockstep = self.stage >= 2 or (self.stage == 1 and overlaps)
        self.shards_optimizer, self.keeps_graphs = self.stage >= 1, self.stage < 3
        self.shards_weights = self.stage == 3
        self.shards_stay_valid = "nvme" not in (layout.offload_optimizer_device, layout.offload_param_device)
        super().__init__(name, model, optimizer, runtime)

    @override
    def _distribute(self) -> None:
        runtime = self.runtime
        if not self.shards_stay_valid and not deepspeed.ops.op_builder.AsyncIOBuilder().is_compatible():
            raise UsageError("NVMe offload needs libaio's headers and a C++ compiler: apt install libaio-dev g++.")
        has_no_group = any(getattr(p, "ds_zero_param_process_group", True) is None for p in self.model.parameters())
        if has_no_group and runtime.layout.shards < runtime.ranks.size:
            raise UsageError("shard_size comes too late for a model in ZeRO-3's shards. Load it before the arguments.")
        if self.stage == 3:
            self._gather_by_block()
            move_buffers(self.model, runtime.ranks.device)
        unrounded = self._cast_weights()
        block_size = max((sum(full_shape(p).numel() for p in block.parameters()) for block in self.blocks), default=0)
        config = deepspeed_config(
            runtime.layout, max_grad_norm=runtime.max_grad_norm, hidden_size=self._width(), block_size=block_size
        )
        if runtime.ranks.device.type == "cpu":
            _drop_cuda_options(config["zero_optimization"], runtime.notify)
        is_lean = self.optimizer is not None and not runtime.layout.master_weights
        with internals.masters_in_bf16() if is_lean else contextlib.nullcontext():
            self.deepspeed, *_ = deepspeed.initialize(model=self.runner, optimizer=self.stepped, config=config)
        if is_lean and self.stage < 3 and runtime.layout.offload_optimizer_device == "none":
            internals.step_weights_in_place(self.deepspeed)
        self.parameters = dict(self.model.named_parameters())
        if runtime.compiler.backend:
            runtime.compiler.needs.append(internals.traceable)
        if self.optimizer is not None and sums_on_host(runtime.layout):
            self._patches.enter_context(internals.summing_gradients_on_host(self.deepspeed))
        if self.optimizer is not None and runtime.dtype == torch.float16:
            self.loss_scaler = internals.ZeroLossScaler(self.deepspeed)
        if self.optimizer is not None and self.stage == 3 and self.blocks:
            internals.reduce_by_parameter(self.deepspeed)
        if self.optimizer is not None and self.needs_lockstep and runtime.ranks.size > 1 and runtime.compiler.backend:
            self._patches.enter_context(reducing_in_fixed_order(self.deepspeed, self.blocks))
        self._restore_master_weights(unrounded)

    def _width(self) -> int:
        stated = getattr(getattr(self.model, "config", None), "hidden_size", None)
        return stated or max(
            (min(full_shape(p), default=1) for p in self.model.parameters() if p.numel()), default=1024
        )

    def _gather_by_block(self) -> None:
        """One gather for each block, outside its forward, which leaves nothing inside to break a graph."""
        for block in self.blocks:
            deepspeed.utils.set_z3_leaf_module(block, True)
        inside = {id(module) for block in self.blocks for module in block.modules()}
        outside = [m for m in self.model.modules() if id(m) not in inside and list(m.parameters(recurse=False))]
        self.gathered_modules = self.blocks + outside

    def _cast_weights(self) -> dict[str, tuple[int, Tensor]]:
        """DeepSpeed makes its master weights from the 16-bit ones. Returns the fp32 values, each with its start."""
        dtype, unrounded = self.runtime.dtype, {}
        if dtype == torch.float32 or not self.shards_stay_valid:
            return {}
        parameter: Any
        is_sharded = any(hasattr(each, "ds_tensor") for each in self.model.parameters())
        for name, parameter in self.model.named_parameters():
            if hasattr(parameter, "ds_tensor"):
                unrounded[name] = (internals.partition_span(name, parameter).start, parameter.ds_tensor.data)
                internals.take_shard_in(parameter, dtype)
            elif parameter.requires_grad:
                self.runtime.ranks.take_chiefs([parameter])  # DeepSpeed broadcasts only the 16-bit weights
                unrounded[name] = (0, parameter.detach().reshape(-1))
            if is_sharded and not hasattr(parameter, "ds_tensor") and parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)  # DeepSpeed casts nothing of a model that has shards
        return unrounded if self.runtime.layout.master_weights else {}

    def _restore_master_weights(self, unrounded: dict[str, tuple[int, Tensor]]) -> None:
        if not unrounded or self.optimizer is None:
            return
        for shard in self.shards(writing=True):
            for span in shard.spans if shard.state is not None else []:
                start, values = unrounded[span.name]
                own = values[span.start - start :][: span.length]
                shard.weights.detach()[span.offset : span.offset + span.length].copy_(own)

    @override
    def take_changed_weights(self) -> None:
        def copies(*, writing: bool) -> Iterator[tuple[Tensor, Tensor]]:
            for shard in self.shards(writing=writing):
                for span in shard.spans if shard.state is not None and shard.holds_weights else []:
                    parameter: Any = self.parameters[span.name]
                    held = parameter.ds_tensor if self.stage == 3 else parameter.detach().flatten()[span.start :]
                    master = shard.weights.detach().flatten()[span.offset :][: span.length]
                    yield master, held[: span.length].to(master.device)

        if self.optimizer is None or self.stage == 0 or not self.shards_stay_valid:
            return
        has_changed = not all(torch.equal(master.to(held.dtype), held) for master, held in copies(writing=False))
        for master, held in copies(writing=True) if self.runtime.ranks.max([has_changed])[0] else ():
            master.copy_(torch.where(master.to(held.dtype) == held, master, held))

    @override
    def release(self) -> None:
        super().release()
        self.deepspeed.destroy()  # or its hooks would go on taking the gradients

    @override
    def _micro_step(self, objective: Callable[[nn.Module], Tensor], *, last: bool) -> None:
        self.deepspeed.set_gradient_accumulation_boundary(last)
        if self.stage == 1 and last and not self.needs_lockstep:
            objective = functools.partial(self._reaching_all, objective)
        self.deepspeed.backward(self.deepspeed(objective), scale_wrt_gas=False)

    def _reaching_all(self, objective: Callable[[nn.Module], Tensor], model: nn.Module) -> Tensor:
        """Stage 1 lines up the gradients that exist. If ranks took different branches, it would add unrelated ones."""
        loss = objective(model)
        reached = {id(parameter) for parameter in reached_parameters(loss)}
        return sum((p.flatten()[:0].sum() for p in self.trained if id(p) not in reached), start=loss)

    @override
    def _apply_gradients(self) -> float:
        if self.stage > 0:
            self.deepspeed.step()
            return internals.last_gradient_norm(self.deepspeed)
        # On stage 0 DeepSpeed neither reports the norm nor skips a step.
        if math.isfinite(norm := clip_(self.trained, self.runtime.max_grad_norm)):
            self.deepspeed.step()
        self.model.zero_grad()
        return norm

    @contextlib.contextmanager
    @override
    def whole_weights(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.shards_weights:
                stack.enter_context(internals.gathered_without_hooks(self.deepspeed))
                stack.enter_context(self.lockstep.paused() if self.lockstep else contextlib.nullcontext())
            with patched(self, "run", self.runner.forward):  # past DeepSpeed's hooks on the root
                yield

    @override
    def shards(self, *, writing: bool = False) -> Iterator[Shard]:
        return internals.shards(self.deepspeed, self.parameters, writing=writing)


def move_buffers(model: nn.Module, device: torch.device) -> None:
    """DeepSpeed does not move a model that was built into shards, and `zero.Init` has placed only its parameters."""
    moved = {buffer: buffer.to(device) for buffer in model.buffers()}  # a shared one stays shared
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, moved[buffer])


def _drop_cuda_options(zero: dict[str, Any], notify: Callable[[str], None]) -> None:
    for part in ("offload_optimizer", "offload_param"):
        if part in zero and zero[part]["device"] == "cpu":
            if zero[part].get("pin_memory"):
                notify("pin_memory is ignored: it speeds up copies to a GPU, and this run is on the CPU.")
            zero[part]["pin_memory"] = False
