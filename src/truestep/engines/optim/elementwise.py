"""Whether an optimizer keeps its meaning on a shard of a parameter."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn, optim

from truestep.engines.optim.update_rules import Adafactor, Lamb, Lion, UncorrectedAdam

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
