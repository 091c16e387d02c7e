"""The optimizers that torch lacks, and that DeepSpeed and transformers have only with other baggage."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, optim
from typing_extensions import override

Parameters = Iterable[Tensor] | Iterable[dict[str, Any]]


class OneByOne(optim.Optimizer):
    @torch.no_grad()
    @override
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    state = self.state[parameter]
                    state["step"] = state.get("step", torch.zeros(())) + 1
                    self._update(parameter, parameter.grad, state, group)
        return loss

    def _update(self, parameter: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
        raise NotImplementedError


def _average(state: dict[str, Tensor], name: str, value: Tensor, beta: float) -> Tensor:
    if name not in state:
        state[name] = torch.zeros_like(value)
    return state[name].lerp_(value, 1 - beta)


def _adam_direction(grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> Tensor:
    beta1, beta2 = group["betas"]
    scale = _average(state, "exp_avg_sq", grad.square(), beta2).sqrt().add_(group["eps"])
    return _average(state, "exp_avg", grad, beta1) / scale


class UncorrectedAdam(OneByOne):
    """DeepSpeed's Adam with `bias_correction` false, as BERT was trained."""

    def __init__(
        self,
        params: Parameters,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        decoupled: bool,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "decoupled": decoupled}
        )

    @override
    def _update(self, parameter: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
        if group["decoupled"]:
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
        else:
            grad = grad.add(parameter, alpha=group["weight_decay"])
        parameter.sub_(_adam_direction(grad, state, group), alpha=group["lr"])


class Lion(OneByOne):
    def __init__(self, params: Parameters, lr: float, betas: tuple[float, float], weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @override
    def _update(self, parameter: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
        beta1, beta2 = group["betas"]
        direction = (state["exp_avg"].lerp(grad, 1 - beta1) if "exp_avg" in state else grad).sign()
        parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
        _average(state, "exp_avg", grad, beta2)


class Lamb(OneByOne):
    """As DeepSpeed's CUDA kernel computes it."""

    def __init__(
        self,
        params: Parameters,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        bias_correction: bool = True,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
    ) -> None:
        adam = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "bias_correction": bias_correction}
        super().__init__(params, adam | {"max_coeff": max_coeff, "min_coeff": min_coeff})

    @override
    def _update(self, parameter: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
        update = _adam_direction(grad, state, group).add_(parameter, alpha=group["weight_decay"])
        size, change = parameter.norm(), update.norm()
        trust = torch.where(size * change > 0, (size / change).clamp(group["min_coeff"], group["max_coeff"]), 1.0)
        (beta1, beta2), step = group["betas"], float(state["step"])
        correction = math.sqrt(1 - beta2**step) / (1 - beta1**step) if group["bias_correction"] else 1.0
        parameter.sub_(update.mul_(trust), alpha=group["lr"] * correction)


class Adafactor(OneByOne):
    """As Hugging Face Trainer sets it up. torch's own scales the rate by each parameter's size."""

    def __init__(self, params: Parameters, lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @override
    def _update(self, parameter: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
        beta, squares = 1 - float(state["step"]) ** -0.8, grad.square().add_(1e-30)
        if grad.ndim < 2:
            update = grad * _average(state, "exp_avg_sq", squares, beta).rsqrt()
        else:
            rows = _average(state, "exp_avg_sq_row", squares.mean(-1, keepdim=True), beta)
            columns = _average(state, "exp_avg_sq_col", squares.mean(-2, keepdim=True), beta)
            update = grad * (rows / rows.mean(-2, keepdim=True)).rsqrt() * columns.rsqrt()
        update.div_(update.square().mean().sqrt().clamp(min=1.0))
        parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])
