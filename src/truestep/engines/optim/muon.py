"""torch's Muon for the hidden matrices and its AdamW for the rest, as one optimizer with one schedule."""

from typing import Any

import torch
from torch import nn, optim
from typing_extensions import override

from truestep.compile.blocks import find_blocks
from truestep.engines.state import full_shape


class MuonWithAdamW(optim.Optimizer):
    """A group says which it is for by `use_muon`. With the default `adjust_lr_fn` both suit the same rate."""

    def __init__(
        self,
        params: list[dict[str, Any]],
        lr: float,
        weight_decay: float,
        betas: tuple[float, float],
        eps: float,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        adjust_lr_fn: str = "match_rms_adamw",
    ) -> None:
        shared: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay}
        own: dict[str, Any] = {
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        # Each is made on a stand-in, as ZeRO-3's parameters have no shape between their uses.
        self._rules: dict[bool, optim.Optimizer] = {
            True: optim.Muon([torch.zeros(1, 1)], **shared, **own),
            False: optim.AdamW([torch.zeros(1)], **shared, betas=betas, eps=eps),
        }
        super().__init__([self._rules[group["use_muon"]].defaults | group for group in params], shared)

    @override
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for uses_muon, rule in self._rules.items():
            rule.param_groups = [group for group in self.param_groups if group["use_muon"] == uses_muon]
            rule.state = self.state
            rule.step()


def split_for_muon(model: nn.Module, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Hidden matrices are those in the repeated blocks, or in a model without any, all but the last layer's."""
    layers = [module for module in model.modules() if any(True for _ in module.parameters(recurse=False))]
    hidden = {id(parameter) for part in find_blocks(model) or layers[:-1] for parameter in part.parameters()}
    hidden -= {id(module.weight) for module in layers if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    halves = (
        group | {"use_muon": uses_muon, "params": [p for p in group["params"] if _is_matrix(p, hidden) == uses_muon]}
        for group in groups
        for uses_muon in (True, False)
    )
    return [half for half in halves if half["params"]]


def _is_matrix(parameter: nn.Parameter, hidden: set[int]) -> bool:
    return id(parameter) in hidden and len(full_shape(parameter)) == 2
