"""The torch engine: one process, or DDP."""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from truestep.engines.base import Engine
from truestep.engines.gradients import LossScaler, clip_
from truestep.engines.state import Shard, whole


class TorchEngine(Engine):
    _is_half_stepped = False  # the optimizer failed, perhaps after moving some weights

    @override
    def _distribute(self) -> None:
        ranks = self.runtime.ranks
        self.model.to(ranks.device)
        self._adopt_optimizer()
        self._ddp = None
        if ranks.size > 1 and self.stepped is not None:
            # Without one unused parameter, DDP would advise the user to switch off its search for them.
            self.runner.spare = nn.Parameter(self.trained[0].new_zeros(1))
            self._ddp = DistributedDataParallel(self.runner, find_unused_parameters=True, gradient_as_bucket_view=True)
            self._ddp.broadcast_buffers = False  # from here on the engine does that, once a step

    def _adopt_optimizer(self) -> None:
        if self.stepped is None:
            return
        if self.runtime.dtype == torch.float16:
            self.loss_scaler = LossScaler()
        for parameter, state in self.stepped.state.items():  # Adagrad makes its state on construction
            state.update({key: value.to(parameter.device) for key, value in state.items() if key != "step"})

    @override
    def _micro_step(self, objective: Callable[[nn.Module], Tensor], *, last: bool) -> None:
        with self._ddp.no_sync() if self._ddp and not last else contextlib.nullcontext():
            self._backward((self._ddp or self.runner)(objective))

    def _backward(self, loss: Tensor) -> None:
        (loss * self.loss_scaler.scale if self.loss_scaler else loss).backward()

    @override
    def _apply_gradients(self) -> float:
        assert self.stepped is not None
        scale = self.loss_scaler.scale if self.loss_scaler else 1.0
        norm = clip_(self.trained, self.runtime.max_grad_norm, scale, self._total_over_shards)
        if math.isfinite(norm):
            self._is_half_stepped = True
            self.stepped.step()
            self._is_half_stepped = False
        if self.loss_scaler:
            self.loss_scaler.record(overflowed=not math.isfinite(norm))
        self.stepped.zero_grad()
        return norm

    def _total_over_shards(self, own: float) -> float:
        return own

    @override
    def discard_gradients(self) -> bool:
        self.model.zero_grad()
        return self.runtime.ranks.size == 1 and not self._is_half_stepped

    @contextlib.contextmanager
    @override
    def whole_weights(self) -> Iterator[None]:
        """Casts the linear layers' master weights once, which autocast would do in every pass."""
        dtype = self.runtime.dtype
        with contextlib.ExitStack() as stack:
            for layer in self.model.modules():
                if isinstance(layer, nn.Linear) and layer.weight.dtype == torch.float32 != dtype:
                    stack.callback(setattr, layer, "weight", layer.weight)
                    layer.weight = nn.Parameter(layer.weight.detach().to(dtype), requires_grad=False)
            yield

    @override
    def shards(self, *, writing: bool = False) -> Iterator[Shard]:
        trained = {id(parameter) for parameter in self.trained}
        for name, parameter in self.parameters.items():
            yield whole(name, parameter, self.stepped if id(parameter) in trained else None)
