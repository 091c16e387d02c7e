"""Gradients outside ZeRO's buffers: their norm, clipping, and fp16's scale."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from truestep.engines.device_traits import traits_of
from truestep.engines.internals import divide_each_, norm_of_each
from truestep.engines.state import local


def clip_(
    parameters: list[nn.Parameter], max_norm: float, scale: float = 1.0, total: Callable[[float], float] = float
) -> float:
    """Takes the loss's `scale` off the gradients, and clips them. Returns their norm before clipping.

    `total` adds a figure up over the ranks, where each holds a share of the gradients.
    """
    gradients = _dense_gradients(parameters)
    norm = math.sqrt(total(_squared_norm(gradients).item())) / scale
    divisor = scale * (max((norm + 1e-6) / max_norm, 1.0) if max_norm else 1.0)
    if math.isfinite(norm) and divisor != 1:
        divide_each_(gradients, divisor)
    return norm


def _dense_gradients(parameters: list[nn.Parameter]) -> list[Tensor]:
    """This rank's gradients. An unused parameter gets zeros, the only meaning that ZeRO's flat buffers allow."""
    for parameter in parameters:
        if not parameter.requires_grad:  # frozen since the start
            parameter.grad = None
        elif parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        elif parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
    return [local(parameter.grad) for parameter in parameters if parameter.grad is not None]


def _squared_norm(gradients: list[Tensor]) -> Tensor:
    is_narrow = gradients[0].dtype == torch.bfloat16
    if traits_of(gradients[0].device.type).norms_by_foreach:
        return torch.stack(norm_of_each(gradients, 2, torch.float32 if is_narrow else None)).double().square().sum()
    # On a CPU, BLAS is faster than `norm`, and loses less to rounding in a large tensor.
    flats = (each.reshape(-1) for each in gradients)
    parts = (part.float() for flat in flats for part in flat.split(2**22)) if is_narrow else flats
    return torch.stack([torch.dot(part, part).double() for part in parts]).sum()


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
