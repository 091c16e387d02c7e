"""Every use of DeepSpeed's private names. The checkpoint tests fail on every stage if one of them changes."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.base_optimizer import ZeROOptimizer
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from deepspeed.runtime.zero.partition_parameters import DeepSpeedTensorOverride
from deepspeed.runtime.zero.stage_1_and_2 import get_norm_dtype
from torch import Tensor, nn
from typing_extensions import override

from truestep.engines.state import Shard, Span, shard_of, whole
from truestep.patching import patched


def skip_shared_memory_op() -> None:
    """On a CPU, DeepSpeed would spend a minute building this op, and a kill meanwhile hangs every later start."""
    vars(deepspeed.ops).setdefault("__compatible_ops__", _OpsOnDemand())["deepspeed_shm_comm"] = False


class _OpsOnDemand(dict[str, bool]):
    """Probing all ops runs a compiler for each, so it waits until one is asked for."""

    def __missing__(self, name: str) -> bool:
        self.update(deepspeed.ops._probe_compatible_ops() | self)
        return super().get(name, False)

    @override
    def get(self, name: str, default: Any = None) -> Any:
        return self[name]


@contextlib.contextmanager
def gathered_without_hooks(engine: Any) -> Iterator[None]:
    """Gathers all of ZeRO-3's parameters, and takes away the hooks that would free each after its module has run."""
    offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
    handles = [*offload.forward_hooks, *offload.backward_hooks]
    registries = [(hooks := handle.hooks_dict_ref(), dict(hooks)) for handle in handles]
    offload.partition_all_parameters()  # which waits for those that are being fetched ahead
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        for handle in handles:
            del handle.hooks_dict_ref()[handle.id]
        try:
            yield
        finally:
            for hooks, before in registries:  # in their own order
                hooks.clear()
                hooks.update(before)


def forget_shard_groups() -> None:
    """`zero.Init` makes the groups of `shard_size` ranks, and fails if an earlier model's are still on record."""
    deepspeed.utils.groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None


def building_on_the_cpu(config: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """`zero.Init`. Left to make modules on the GPU, it would draw other weights than every other layout."""
    return deepspeed.zero.Init(config_dict_or_path=config, tensor_overrides=[DeepSpeedTensorOverride.dtype])


@contextlib.contextmanager
def keeping_class_decorators() -> Iterator[None]:
    """For use inside `zero.Init`, whose exit strips the decorators off the `__init__` of a class defined within it.

    transformers imports a model's classes on first use, and decorates them.
    """
    patch = vars(nn.Module)["__init_subclass__"].__func__
    inside: list[Any] = []

    def on_subclass(cls: Any, **kwargs: Any) -> None:
        if plain := vars(cls).get("__init__"):
            patch(cls, **kwargs)
            sharding = cls.__init__
            cls.__init__ = functools.wraps(plain)(lambda *a, **k: (sharding if inside else plain)(*a, **k))
            inside.append(cls)

    try:
        with patched(nn.Module, "__init_subclass__", classmethod(on_subclass)):
            yield
    finally:
        for cls in inside:
            cls._old_init = cls.__init__
        inside.clear()


@contextlib.contextmanager
def traceable() -> Iterator[None]:
    """DeepSpeed's NVTX ranges would break a graph, and so would ZeRO-3's own `linear` on torch 2.11."""
    linear = _linear if nn.functional.linear is zero3_linear_wrap else nn.functional.linear
    with patched(deepspeed.utils.nvtx, "enable_nvtx", False), patched(nn.functional, "linear", linear):
        yield


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # Outside a compiled graph, torch's own `linear` would keep the gathered weight until the backward pass.
    return (torch._C._nn.linear if torch.compiler.is_compiling() else zero3_linear_wrap)(input, weight, bias)


def summing_gradients_on_host(engine: Any) -> contextlib.AbstractContextManager[None]:
    """ZeRO-2 with offload: adds each reduced gradient to the host's fp32 one. DeepSpeed would add in 16 bits."""
    optimizer = engine.optimizer

    def add(parameter: Any, group_idx: int | None = None) -> None:
        key = optimizer.get_param_id(parameter)
        group, start, offset, length = optimizer.grad_position[key]
        stored = optimizer.single_partition_of_fp32_groups[group].grad.view(-1)[offset : offset + length]
        total = parameter.grad.view(-1)[start : start + length].float()
        if key in optimizer._offload_accumulated_param_ids:  # an earlier micro-batch of this step added to it
            optimizer._wait_for_offload_copies()
            total += stored.to(total.device, non_blocking=True)
        optimizer._offload_accumulated_param_ids.add(key)
        optimizer.norm_for_param_grads[key] = total.to(get_norm_dtype()).norm()
        optimizer.update_offload_overflow_tracker(total)
        stored.copy_(total, non_blocking=True)
        optimizer._record_gradient_stream(parameter.grad, deepspeed.get_accelerator().current_stream())
        optimizer._record_offload_copy()
        parameter.grad = None

    return patched(optimizer, "copy_grads_in_partition", add)


def masters_in_bf16() -> contextlib.AbstractContextManager[None]:
    """Makes `initialize` keep the master weights in bf16. DeepSpeed's own option would need its CPU Adam to offload."""
    configure = ZeROOptimizer._configure_master_weights

    def in_bf16(optimizer: Any, **_: Any) -> Any:
        return configure(optimizer, bf16_master_weights_and_gradients=True)

    return patched(ZeROOptimizer, "_configure_master_weights", in_bf16)


def step_weights_in_place(engine: Any) -> None:
    """Stages 1 and 2 would keep a second copy of a rank's share of the weights, even in the same type."""
    optimizer = engine.optimizer
    copies, partitions = optimizer.single_partition_of_fp32_groups, optimizer.parallel_partitioned_bit16_groups
    for copy, by_rank, group in zip(copies, partitions, optimizer.real_dp_process_group, strict=True):
        copy.data = by_rank[torch.distributed.get_rank(group)].data
    optimizer._link_all_hp_params()


def inner_optimizer(engine: Any) -> torch.optim.Optimizer:
    return getattr(engine.optimizer, "optimizer", engine.optimizer)


def undo_hidden_step(engine: Any) -> None:
    """In 16 bits on stage 0, DeepSpeed makes the optimizer's state by a step on zero gradients.

    That step decays the master weights, and counts in Adam's bias correction.
    """
    if hasattr(engine.optimizer, "fp16_groups") and not engine.global_steps:
        engine.optimizer.refresh_fp32_params()
        inner_optimizer(engine).state.clear()
        for group in inner_optimizer(engine).param_groups:
            if group.get("step"):  # Apex's optimizers count here
                group["step"] = 0


def reduce_by_parameter(engine: Any) -> None:
    """Leaves ZeRO-3's leaf modules gathered whole, but has each gradient reduced when it is ready, as elsewhere.

    DeepSpeed reduces a leaf's gradients when its input's arrives. That fails if a loss runs the model twice, and if
    the input needs no gradient, as under LoRA.
    """
    optimizer = engine.optimizer
    for hooks in (optimizer._grad_acc_hooks, optimizer._leaf_module_hooks):
        while hooks:
            hooks.pop().remove()
    for parameter in engine.module.parameters():
        vars(parameter).pop("ds_z3_leaf_module", None)
    optimizer.create_reduce_and_remove_grad_hooks()


def take_shard_in(parameter: Any, dtype: torch.dtype) -> None:
    """Casts a parameter that ZeRO-3 has already partitioned."""
    parameter.ds_tensor.data, parameter.ds_secondary_tensor = parameter.ds_tensor.data.to(dtype), None
    parameter.data = parameter.data.to(dtype)


def partition_span(name: str, parameter: Any, offset: int = 0) -> Span:
    """The part of a ZeRO-3 parameter that this rank holds, less its padding."""
    size = parameter.ds_tensor.ds_numel
    start = size * torch.distributed.get_rank(parameter.ds_process_group)
    return Span(name, start, offset, max(0, min(size, parameter.ds_numel - start)))


def shards(engine: Any, named: dict[str, nn.Parameter], *, writing: bool) -> Iterator[Shard]:
    """The shards of any DeepSpeed engine, for the parameters in `named`."""
    names = {id(parameter): name for name, parameter in named.items()}
    optimizer = engine.optimizer
    if engine.zero_optimization_stage() == 3:
        if writing:
            _forget_copies(engine)
        yield from _stage_3(optimizer, names, writing=writing)
    elif hasattr(optimizer, "update_lp_params"):
        yield from _stages_1_and_2(optimizer, names, writing=writing)
    elif hasattr(optimizer, "fp16_groups"):
        yield from _stage_0_in_16_bits(optimizer, names, writing=writing)
    elif optimizer is not None:
        for group in inner_optimizer(engine).param_groups:
            yield from (whole(names.pop(id(weights)), weights, inner_optimizer(engine)) for weights in group["params"])
    yield from _frozen({name: named[name] for name in names.values()}, writing=writing)  # no optimizer has these


def untrained_shards(engine: Any, named: dict[str, nn.Parameter], *, writing: bool) -> Iterator[Shard]:
    """`shards`, for an engine without an optimizer."""
    if writing and engine.zero_optimization_stage() == 3:
        _forget_copies(engine)
    return _frozen(named, writing=writing)


def _forget_copies(engine: Any) -> None:
    """ZeRO-3 would go on using what it has gathered, and the copy that a group of `shard_size` ranks keeps."""
    engine.empty_partition_cache()
    for parameter in engine.module.parameters():
        parameter.ds_secondary_tensor = None


def _frozen(named: dict[str, Any], *, writing: bool) -> Iterator[Shard]:
    for name, parameter in named.items():
        if hasattr(parameter, "ds_tensor"):
            yield from _frozen_partition(name, parameter, writing=writing)
        else:
            yield whole(name, parameter)


def _stage_0_in_16_bits(optimizer: Any, names: dict[int, str], *, writing: bool) -> Iterator[Shard]:
    for parameters, group in zip(optimizer.fp16_groups, optimizer.optimizer.param_groups, strict=True):
        is_flat = hasattr(optimizer, "fp32_groups_flat")
        for master, members in zip(group["params"], [parameters] if is_flat else zip(parameters), strict=True):
            spans, offset = [], 0
            for parameter in members:
                spans.append(Span(names.pop(id(parameter)), 0, offset, parameter.numel()))
                offset += parameter.numel()
            yield shard_of(master, spans, optimizer.optimizer, replicated=True)
            for parameter, span in zip(members, spans, strict=True) if writing else ():
                parameter.detach().copy_(master.detach().flatten()[span.offset :][: span.length].view_as(parameter))


def _stages_1_and_2(optimizer: Any, names: dict[int, str], *, writing: bool) -> Iterator[Shard]:
    groups = getattr(optimizer, "bit16_groups", None) or optimizer.bf16_groups
    for parameters, group in zip(groups, optimizer.optimizer.param_groups, strict=True):
        spans = []
        for parameter in parameters:
            name = names.pop(id(parameter))
            if (mapping := parameter._hp_mapping) is not None:
                own, flat = mapping.lp_fragment_address, mapping.hp_fragment_address
                spans.append(Span(name, own.start, flat.start, own.numel))
        yield shard_of(group["params"][0], spans, optimizer.optimizer)
    if writing:
        optimizer.update_lp_params()


def _stage_3(optimizer: Any, names: dict[int, str], *, writing: bool) -> Iterator[Shard]:
    for index, parameters in enumerate(getattr(optimizer, "fp16_groups", [])):
        spans, offset = [], 0
        for parameter in parameters:
            spans.append(partition_span(names.pop(id(parameter)), parameter, offset))
            offset += parameter.ds_tensor.ds_numel
        on_nvme = optimizer._swappable_optimizer_subgroup(index)
        if on_nvme:
            optimizer._optimizer_states_and_gradient_swap_in(index)
        yield shard_of(optimizer.fp32_partitioned_groups_flat[index], spans, optimizer._sub_group_optimizer(index))
        if writing:
            optimizer._reassign_or_swap_out_partitioned_parameters(index)
        if on_nvme and writing:
            optimizer._optimizer_states_and_gradient_swap_out(index)
        elif on_nvme:
            optimizer._release_swap_buffers(index)


def _frozen_partition(name: str, parameter: Any, *, writing: bool) -> Iterator[Shard]:
    on_nvme = parameter.ds_tensor.status.name == "NOT_AVAILABLE"
    if on_nvme:
        parameter.nvme_swapper.swap_in([parameter], async_op=False)
    yield Shard(parameter.ds_tensor, [partition_span(name, parameter)])
    if on_nvme and writing:
        parameter.nvme_swapper.swap_out_and_release([parameter], async_op=False)
    elif on_nvme:
        parameter.nvme_swapper.remove_partition_and_release_buffers([parameter])


def last_gradient_norm(engine: Any) -> float:
    """After a step on stages 1 to 3: the norm before clipping, or infinity if the step was skipped."""
    return math.inf if engine.optimizer.overflow else float(engine.get_global_grad_norm())


class ZeroLossScaler:
    """DeepSpeed's fp16 scaler, as every engine shows it."""

    def __init__(self, engine: Any) -> None:
        self._scaler = engine.optimizer.loss_scaler
        self._scaler.raise_error_at_min_scale = False  # the loop decides when skipped steps are an error

    @property
    def can_shrink(self) -> bool:
        return self._scaler.dynamic and self._scaler.cur_scale > self._scaler.min_scale

    def state(self) -> dict[str, Any]:
        scaler = self._scaler
        if not scaler.dynamic:
            return {"scale": scaler.cur_scale, "good_steps": 0}
        good_steps = scaler.cur_iter - scaler.last_overflow_iter - 1
        return {"scale": scaler.cur_scale, "good_steps": good_steps, "hysteresis": scaler.cur_hysteresis}

    def restore(self, state: dict[str, Any]) -> None:
        scaler = self._scaler
        if scaler.dynamic:
            scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = state["scale"], state["good_steps"], -1
            scaler.cur_hysteresis = state.get("hysteresis", scaler.cur_hysteresis)


# For engines that a script made itself.

_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
OUTPUT_HOOK = "_backward_prologue"  # the engine's method that runs when a gradient reaches its output


def _scaler(engine: Any) -> Any:
    optimizer = engine.optimizer if engine.fp16_enabled() else None
    return getattr(optimizer, "loss_scale_config", None) or getattr(optimizer, "loss_scaler", None)


def loss_scale_state(engine: Any) -> dict[str, Any]:
    scaler = _scaler(engine) if engine.dynamic_loss_scale() else None
    return {name: getattr(scaler, name) for name in _SCALER_STATE if hasattr(scaler, name)}


def restore_loss_scale(engine: Any, state: dict[str, Any]) -> None:
    for name in state.keys() & loss_scale_state(engine).keys():
        setattr(_scaler(engine), name, state[name])


def stated_config(engine: Any) -> dict[str, Any]:
    return engine._config._param_dict


def is_at_boundary(engine: Any) -> bool:
    """Whether no accumulation is under way, whichever of DeepSpeed's three ways marks its end."""
    if not engine.managed_gradient_accumulation():
        return engine._unmanaged_backward_count == 0
    if engine._is_gradient_accumulation_boundary is not None:
        return engine._step_applied or engine._is_gradient_accumulation_boundary
    return engine.micro_steps % engine.gradient_accumulation_steps() == 0


def holds_unapplied_gradients(engine: Any) -> bool:
    """Whether the parameters' `grad` holds part of a step. Stages 2 and 3 take each micro-batch's away at once."""
    if engine.zero_optimization_stage() > 1 or engine._running_engine_step or is_at_boundary(engine):
        return False
    return any(parameter.grad is not None for parameter in engine.module.parameters())


def expert_place(parameter: Any) -> tuple[int, int]:
    """This rank's place among those that hold other experts under the same names, and their number."""
    group = deepspeed.utils.groups._get_expert_parallel_group(parameter.group_name)
    return torch.distributed.get_rank(group), torch.distributed.get_world_size(group)


def before_implicit_start(check: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Runs `check` when `deepspeed.initialize` is about to start a process group by itself."""
    start = deepspeed.comm.init_distributed

    def checked(*args: Any, **kwargs: Any) -> None:
        if "dist_init_required" in kwargs and not kwargs["dist_init_required"]:  # as `initialize` calls it
            check()
        start(*args, **kwargs)

    return patched(deepspeed.comm, "init_distributed", checked)
