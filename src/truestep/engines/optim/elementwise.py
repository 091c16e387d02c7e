"""Whether an optimizer keeps its meaning on a shard of a parameter, or on some of the parameters."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from truestep.engines.optim.adamw_8bit import AdamW8bit
from truestep.engines.optim.muon import MuonWithAdamW
from truestep.engines.optim.update_rules import Adafactor, Lamb, Lion, UncorrectedAdam

Way = Callable[[Callable[..., Tensor], Tensor], Tensor]  # to cut the same numbers into parameters and optimizers

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.Adagrad, optim.Adadelta),
    *(optim.RMSprop, optim.Rprop, optim.ASGD, UncorrectedAdam, Lion),
)
_PARAMETERWISE = (optim.Adafactor, optim.Muon, Adafactor, Lamb, MuonWithAdamW, AdamW8bit)


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """Whether each element's update depends on that element alone, so that flat shards give the same result."""
    if type(optimizer) in (*_ELEMENTWISE, *_PARAMETERWISE, optim.LBFGS):  # a subclass may change the rule
        return type(optimizer) in _ELEMENTWISE
    return _agree(
        optimizer,
        lambda probe, draws: probe([draws.view(-1, 6, 8)]),
        lambda probe, draws: torch.cat([probe([piece]) for piece in draws.split([13, 35], 1)]),
    )


def is_parameterwise(optimizer: optim.Optimizer) -> bool:
    """Whether each parameter's update depends on that parameter alone, whenever in the step it is taken."""
    return type(optimizer) in (*_ELEMENTWISE, *_PARAMETERWISE) or _agree(
        optimizer,
        lambda probe, draws: probe(draws.view(-1, 2, 4, 6).unbind(1)),
        lambda probe, draws: probe(draws.view(-1, 2, 4, 6).unbind(1), in_turns=True),
    )


def _agree(optimizer: optim.Optimizer, first: Way, second: Way) -> bool:
    draws = torch.randn(4, 48, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 3, 48)
    probes = [functools.partial(_probe, optimizer, group) for group in optimizer.param_groups]
    try:
        with torch.random.fork_rng(devices=[]):
            return all(torch.allclose(first(probe, draws), second(probe, draws), atol=1e-6) for probe in probes)
    except Exception:  # one that cannot run on such pieces cannot be sharded in that way either
        return False


def _probe(
    optimizer: optim.Optimizer, group: dict[str, Any], draws: Sequence[Tensor], in_turns: bool = False
) -> Tensor:
    """The weights after a fresh optimizer's steps. For each parameter, `draws` has its start and then its gradients."""
    device = group["params"][0].device if group["params"] and not group["params"][0].is_meta else "cpu"
    parameters = [nn.Parameter(own[0].to(device, copy=True)) for own in draws]
    accepted = inspect.signature(type(optimizer)).parameters
    arguments = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    options = {name: value for name, value in group.items() if name != "param_names"}
    probe = type(optimizer)([options | {"params": parameters, "lr": 0.1}], **arguments)
    for step in range(1, len(draws[0])):
        for parameter, own in zip(parameters, draws, strict=True):
            parameter.grad = own[step].to(device, copy=True)
            if in_turns or parameter is parameters[-1]:
                probe.step()
                probe.zero_grad()
    return torch.cat([parameter.detach().flatten() for parameter in parameters])
