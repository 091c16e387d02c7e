"""The torch engine: one process, or DDP."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from truestep.engines.base import Engine
from truestep.engines.state import Shard, local, whole


class LossScaler:
    """fp16's dynamic loss scale, on the schedule of torch's GradScaler."""

    GROWTH_INTERVAL = 2000

    def __init__(self) -> None:
        self.scale, self._good_steps = 2.0**16, 0

    @property
    def can_shrink(self) -> bool:
        return self.scale > 1

    def record(self, *, overflowed: bool) -> None:
        self._good_steps = 0 if overflowed else self._good_steps + 1
        if overflowed:
            self.scale = max(self.scale / 2, 1.0)
        elif self._good_steps % self.GROWTH_INTERVAL == 0:
            self.scale *= 2

    def state(self) -> dict[str, Any]:
        return {"scale": self.scale, "good_steps": self._good_steps}

    def restore(self, state: dict[str, Any]) -> None:
        self.scale, self._good_steps = state["scale"], state["good_steps"]


class TorchEngine(Engine):
    _is_half_stepped = False  # the optimizer failed, perhaps after moving some weights

    def _distribute(self) -> None:
        ranks = self.workshop.ranks
        self.model.to(ranks.device)
        self._adopt_optimizer()
        self._ddp = None
        if ranks.size > 1 and self.optimizer is not None:
            # Never used, or DDP would advise the user to switch off its search for unused parameters.
            self.runner.spare = nn.Parameter(self.trained[0].new_zeros(1))
            self._ddp = DistributedDataParallel(
                self.runner, forward_sync_buffers=False, find_unused_parameters=True, gradient_as_bucket_view=True
            )

    def _adopt_optimizer(self) -> None:
        if self.optimizer is None:
            return
        if self.workshop.dtype == torch.float16:
            self.loss_scaler = LossScaler()
        for parameter, state in self.optimizer.state.items():  # Adagrad makes its state on construction
            state.update({key: value.to(parameter.device) for key, value in state.items() if key != "step"})

    def _micro_step(self, objective: Callable[[nn.Module], Tensor], *, last: bool) -> None:
        with self._ddp.no_sync() if self._ddp and not last else contextlib.nullcontext():
            self._backward((self._ddp or self.runner)(objective))

    def _backward(self, loss: Tensor) -> None:
        (loss * self.loss_scaler.scale if self.loss_scaler else loss).backward()

    def _apply_gradients(self) -> float:
        assert self.optimizer is not None
        gradients = dense_gradients(self.trained)
        scale = self.loss_scaler.scale if self.loss_scaler else 1.0
        norm = self._norm(gradients) / scale
        if math.isfinite(norm):
            divisor = scale * clip_divisor(norm, self.workshop.max_grad_norm)
            if divisor != 1:
                torch._foreach_div_(gradients, divisor)
            self._is_half_stepped = True
            self.optimizer.step()
            self._is_half_stepped = False
        if self.loss_scaler:
            self.loss_scaler.record(overflowed=not math.isfinite(norm))
        self.optimizer.zero_grad()
        return norm

    def _norm(self, gradients: list[Tensor]) -> float:
        return math.sqrt(squared_norm(gradients).item())

    def discard_gradients(self) -> bool:
        self.model.zero_grad()
        return self.workshop.ranks.size == 1 and not self._is_half_stepped

    def shards(self, *, writing: bool = False) -> Iterator[Shard]:
        trained = {id(parameter) for parameter in self.trained}
        for name, parameter in self.parameters.items():
            yield whole(name, parameter, self.optimizer if id(parameter) in trained else None)


def dense_gradients(parameters: list[nn.Parameter]) -> list[Tensor]:
    """This rank's gradients. An unused parameter gets zeros, the only meaning that ZeRO's flat buffers allow."""
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        elif parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
    return [local(parameter.grad) for parameter in parameters if parameter.grad is not None]


def squared_norm(gradients: list[Tensor]) -> Tensor:
    if gradients[0].is_cuda:
        return torch.stack(torch._foreach_norm(gradients)).double().square().sum()
    # On a CPU, BLAS is faster than `norm`, and loses less to rounding in a large tensor.
    return torch.stack([torch.dot(flat := gradient.reshape(-1), flat).double() for gradient in gradients]).sum()


def clip_divisor(norm: float, max_norm: float) -> float:
    return max((norm + 1e-6) / max_norm, 1.0) if max_norm else 1.0
