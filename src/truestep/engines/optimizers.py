"""The recipe's optimizer, and whether an optimizer keeps its meaning on a shard of a parameter."""

import inspect
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn, optim

from truestep.config.fields import suggestion
from truestep.config.recipe import Recipe
from truestep.errors import UsageError

Parameters = Iterable[Tensor] | Iterable[dict[str, Any]]
_UNDECAYED_NAME = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)")  # as in Hugging Face Trainer
_NORM_CLASS = re.compile(r"Norm(\dd)?(Gated)?$")


def build_optimizer(model: nn.Module, recipe: Recipe) -> optim.Optimizer:
    extra = dict(recipe.optim_args or {})
    groups = _parameter_groups(model, recipe.weight_decay, extra.pop("decay_biases_and_norms", False))
    optimizer_class = _CLASSES[recipe.optim]
    if optimizer_class in (optim.AdamW, optim.Adam) and not extra.pop("bias_correction", True):
        optimizer_class = UncorrectedAdam
    accepted = inspect.signature(optimizer_class).parameters
    arguments: dict[str, Any] = {"lr": recipe.learning_rate, "weight_decay": recipe.weight_decay}
    if "betas" in accepted:
        arguments["betas"] = (recipe.adam_beta1, recipe.adam_beta2)
        if "eps" in accepted:
            arguments["eps"] = recipe.adam_epsilon
    if optimizer_class is UncorrectedAdam:
        arguments["decoupled"] = recipe.optim == "adamw"
    free = [name for name in accepted if name not in ("params", *arguments)]
    for name in extra.keys() - free:
        problem = "has a flag of its own" if name in arguments else f"is no argument of {recipe.optim}"
        raise UsageError(
            f"--optim_args: {name} {problem}.{suggestion(name, free)} It takes: {', '.join(free) or 'none'}."
        )
    if optimizer_class in (optim.AdamW, optim.Adam, optim.SGD) and not extra.get("foreach"):
        arguments["fused"] = True
    try:
        return optimizer_class(groups, **arguments | extra)
    except (ValueError, TypeError) as error:
        raise UsageError(f"--optim {recipe.optim} cannot take these settings: {error}.") from None


def _parameter_groups(model: nn.Module, weight_decay: float, decay_all: bool) -> list[dict[str, Any]]:
    # By type and name, never by shape: a ZeRO-3 parameter is empty between uses.
    in_norms = {
        id(parameter)
        for module in model.modules()
        if any(_NORM_CLASS.search(base.__name__) for base in type(module).__mro__)
        for parameter in module.parameters(recurse=False)
    }
    by_decay: dict[float, list[nn.Parameter]] = {weight_decay: [], 0.0: []}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_spared = not decay_all and (id(parameter) in in_norms or _UNDECAYED_NAME.search(name.lower()))
            by_decay[0.0 if is_spared else weight_decay].append(parameter)
    if not any(by_decay.values()):
        raise UsageError("The model has no trainable parameter. Set requires_grad on those that should learn.")
    return [{"params": members, "weight_decay": decay} for decay, members in by_decay.items() if members]


class _OneByOne(optim.Optimizer):
    """The base of the rules that torch lacks, and that DeepSpeed and transformers have only with other baggage."""

    @torch.no_grad()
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


class UncorrectedAdam(_OneByOne):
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

    def _update(self, parameter: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
        if group["decoupled"]:
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
        else:
            grad = grad.add(parameter, alpha=group["weight_decay"])
        parameter.sub_(_adam_direction(grad, state, group), alpha=group["lr"])


class Lion(_OneByOne):
    def __init__(self, params: Parameters, lr: float, betas: tuple[float, float], weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def _update(self, parameter: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
        beta1, beta2 = group["betas"]
        direction = (state["exp_avg"].lerp(grad, 1 - beta1) if "exp_avg" in state else grad).sign()
        parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
        _average(state, "exp_avg", grad, beta2)


class Lamb(_OneByOne):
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

    def _update(self, parameter: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
        update = _adam_direction(grad, state, group).add_(parameter, alpha=group["weight_decay"])
        size, change = parameter.norm(), update.norm()
        trust = torch.where(size * change > 0, (size / change).clamp(group["min_coeff"], group["max_coeff"]), 1.0)
        (beta1, beta2), step = group["betas"], float(state["step"])
        correction = math.sqrt(1 - beta2**step) / (1 - beta1**step) if group["bias_correction"] else 1.0
        parameter.sub_(update.mul_(trust), alpha=group["lr"] * correction)


class Adafactor(_OneByOne):
    """As Hugging Face Trainer sets it up. torch's own scales the rate by each parameter's size."""

    def __init__(self, params: Parameters, lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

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


_CLASSES: dict[str, Any] = {
    "adamw": optim.AdamW,
    "adam": optim.Adam,
    "sgd": optim.SGD,
    "adagrad": optim.Adagrad,
    "rmsprop": optim.RMSprop,
    "lion": Lion,
    "adafactor": Adafactor,
    "lamb": Lamb,
}
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.Adagrad, optim.Adadelta),
    *(optim.RMSprop, optim.Rprop, optim.ASGD, UncorrectedAdam, Lion),
)
_NOT_ELEMENTWISE = (optim.Adafactor, optim.LBFGS, optim.Muon, Adafactor, Lamb)


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """Whether each element's update depends on that element alone, so that flat shards give the same result."""
    if type(optimizer) in (*_ELEMENTWISE, *_NOT_ELEMENTWISE):  # not isinstance: a subclass may change the rule
        return type(optimizer) in _ELEMENTWISE
    try:
        with torch.random.fork_rng(devices=[]):
            return all(
                torch.allclose(_probe(optimizer, group, split=False), _probe(optimizer, group, split=True), atol=1e-6)
                for group in optimizer.param_groups
            )
    except Exception:  # one that cannot run on flat pieces cannot be sharded either
        return False


def _probe(optimizer: optim.Optimizer, group: dict[str, Any], split: bool) -> Tensor:
    """A matrix after three steps of a fresh optimizer of that kind, whole or as two flat pieces."""
    device = group["params"][0].device if group["params"] and not group["params"][0].is_meta else "cpu"
    draws = torch.randn(4, 48, generator=torch.Generator().manual_seed(0)).mul(torch.linspace(0.1, 3, 48)).to(device)

    def pieces(flat: Tensor) -> list[Tensor]:
        return [piece.clone() for piece in (flat.split([13, 35]) if split else [flat.view(6, 8)])]

    parameters = [nn.Parameter(piece) for piece in pieces(draws[0])]
    accepted = inspect.signature(type(optimizer)).parameters
    arguments = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    options = {name: value for name, value in group.items() if name != "param_names"}
    probe = type(optimizer)([options | {"params": parameters, "lr": 0.1}], **arguments)
    for grad in draws[1:]:
        for parameter, piece in zip(parameters, pieces(grad), strict=True):
            parameter.grad = piece
        probe.step()
    return torch.cat([parameter.detach().flatten() for parameter in parameters])
