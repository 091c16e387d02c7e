"""The FSDP2 engine: parameters, gradients and optimizer state sharded by rows."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from typing_extensions import override

from truestep.engines.four_bit import ShardedLayer, four_bit_layers
from truestep.engines.internals import compile_as_unsharded, free_gather_buffers_at_once
from truestep.engines.lockstep import reached_parameters
from truestep.engines.plain import TorchEngine
from truestep.engines.state import OWN_ROWS, Shard, Span, local, shard_of
from truestep.errors import UsageError
from truestep.patching import patched


class FsdpEngine(TorchEngine):
    needs_lockstep = True
    shards_optimizer = shards_weights = True
    keeps_graphs = False

    @override
    def _distribute(self) -> None:
        ranks, dtype = self.runtime.ranks, self.runtime.dtype
        in_4bit = [ShardedLayer(*each, ranks.device) for each in four_bit_layers(self.model).items()]
        unsharded = dict(self.model.named_parameters())
        for name, parameter in unsharded.items():
            if parameter.dim() == 0:
                raise UsageError(f"FSDP cannot shard the scalar parameter {name!r}. Give it the shape [1].")
        # DDP and DeepSpeed do this themselves.
        has_own_rows = getattr(self.model, OWN_ROWS, False)
        ranks.take_chiefs([*(() if has_own_rows else unsharded.values()), *self.model.buffers()])
        mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, ranks.device.type)  # type: ignore[arg-type]
        if self._copies > 1:
            names = ("replicate", "shard")
            mesh = init_device_mesh(ranks.device.type, (self._copies, ranks.size // self._copies), mesh_dim_names=names)
        # A cast would destroy packed weights. Beside those, autocast casts the others, as it does on DDP.
        policy = MixedPrecisionPolicy(None if dtype == torch.float32 or in_4bit else dtype, torch.float32, None, False)
        self.gathered_modules = self._blocks_without_ties()
        for module in (*self.gathered_modules, self.runner):
            replaced = [each for each in module.parameters() if has_own_rows and not isinstance(each, DTensor)]
            fully_shard(module, mesh=mesh, mp_policy=policy)
            for parameter in replaced:  # freed now, or all would be held until the last block is sharded
                parameter.data = parameter.new_empty(0)
        for block in self.blocks:
            compile_as_unsharded(block)
        self._adopt_when_gathered(in_4bit)
        if ranks.device.type == "cpu":
            free_gather_buffers_at_once(self.runner)
        self._line_up_gradients()
        # fully_shard replaces the parameters, and the optimizer still holds the old ones.
        sharded = {id(unsharded[name]): parameter for name, parameter in self.model.named_parameters()}
        self.trained = [sharded[id(parameter)] for parameter in self.trained]
        if self.stepped is not None:
            for group in self.stepped.param_groups:
                group["params"] = [sharded[id(parameter)] for parameter in group["params"]]
                if group.get("fused") and not isinstance(self.stepped, torch.optim.Adam):
                    group["fused"] = False  # of the fused kernels, only Adam's take DTensors
            for old in list(self.stepped.state):
                state = self.stepped.state.pop(old)
                self.stepped.state[sharded[id(old)]] = {
                    key: distribute_tensor(value, mesh, sharded[id(old)].placements) if value.dim() else value  # type: ignore[attr-defined]
                    for key, value in state.items()
                }
        self._adopt_optimizer()

    @property
    def _copies(self) -> int:
        """The groups of ranks that each hold all weights."""
        size = self.runtime.ranks.size
        return size // (self.runtime.layout.shard_size or size)

    def _blocks_without_ties(self) -> list[nn.Module]:
        """A parameter can be in one FSDP group only, so a block that shares one stays in the root's."""

        def uses(module: nn.Module) -> collections.Counter[int]:
            return collections.Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))

        everywhere = uses(self.model)
        return [block for block in self.blocks if all(everywhere[key] == n for key, n in uses(block).items())]

    def _adopt_when_gathered(self, layers: list[ShardedLayer]) -> None:
        """The hooks are on the modules that FSDP gathers, and so outside any compiled graph."""
        remaining = {each.layer: each for each in layers}
        for module in (*self.gathered_modules, self.runner):
            for own in [remaining.pop(each) for each in module.modules() if each in remaining]:
                module.register_forward_pre_hook(lambda *_, own=own: own.adopt_gathered())

    def _line_up_gradients(self) -> None:
        """FSDP reduces the gradients that exist. If ranks took different branches, it would add unrelated ones."""
        self._gathered: set[nn.Parameter] = set()
        if hasattr(self.runner, "set_reduce_scatter_unused_params"):
            self.runner.set_reduce_scatter_unused_params(True)  # type: ignore[operator]
            return

        def note(module: nn.Module, args: Any) -> None:
            self._gathered.update(p for p in module.parameters() if p.requires_grad and not isinstance(p, DTensor))

        for module in (*self.gathered_modules, self.runner):  # an older torch needs the zeros handed to it
            module.register_forward_pre_hook(note)

    @override
    def _micro_step(self, objective: Callable[[nn.Module], Tensor], *, last: bool) -> None:
        self._gathered.clear()
        loss = self.runner(objective)
        for unused in self._gathered and self._gathered.difference(reached_parameters(loss)):
            unused.grad = torch.zeros_like(unused)
        self._backward(loss)

    @override
    def run(self, function: Callable[[nn.Module], Any]) -> Any:
        result = self.runner(function)
        if not torch.is_grad_enabled():  # the root stays gathered for a backward pass, and none is coming
            self.runner.reshard()  # type: ignore[operator]
        return result

    @contextlib.contextmanager
    @override
    def whole_weights(self) -> Iterator[None]:
        module: Any
        with contextlib.ExitStack() as stack:
            for module in (self.runner, *self.gathered_modules):
                module.unshard()
                stack.callback(module.reshard)
            for module in self.gathered_modules:
                module.set_reshard_after_forward(False, recurse=False)
                stack.callback(module.set_reshard_after_forward, True, recurse=False)
            stack.enter_context(self.lockstep.paused() if self.lockstep else contextlib.nullcontext())
            with patched(self, "run", self.runner):
                yield

    @override
    def _accumulate(self, *args: Any) -> dict[str, Tensor]:
        # Another engine's loss may have run this model, and FSDP's gathered copies do not follow a freeze.
        self.runner.reshard()  # type: ignore[operator]
        self.model.zero_grad()
        return super()._accumulate(*args)

    @override
    def _total_over_shards(self, own: float) -> float:
        return self.runtime.ranks.sum([own])[0] / self._copies

    @override
    def discard_gradients(self) -> bool:
        return False

    @override
    def shards(self, *, writing: bool = False) -> Iterator[Shard]:
        self.runner.reshard()  # type: ignore[operator]
        ranks, trained = self.runtime.ranks, {id(parameter) for parameter in self.trained}
        copy, place = divmod(ranks.rank, shards := ranks.size // self._copies)
        for name, parameter in self.parameters.items():
            rows_a_rank = math.ceil(parameter.shape[0] / shards)
            span = Span(name, place * rows_a_rank * parameter.shape[1:].numel(), 0, local(parameter).numel())
            shard = shard_of(parameter, [span], self.stepped if id(parameter) in trained else None)
            yield dataclasses.replace(shard, copy=(copy, self._copies))
