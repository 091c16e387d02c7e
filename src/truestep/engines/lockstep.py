"""Sharded engines pair up collectives by their order. If ranks run different modules, they hang or mix up tensors."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from truestep.engines.internals import in_backward_pass
from truestep.engines.ranks import Ranks
from truestep.errors import TrialError
from truestep.patching import patched


class Lockstep:
    """Compares the ranks' paths just before each place where a difference would do harm."""

    def __init__(self, ranks: Ranks, name: str, gathered: Sequence[nn.Module], trained: list[nn.Parameter]) -> None:
        self._ranks, self._name = ranks, name
        self._hooks = [
            module.register_forward_pre_hook(functools.partial(self._check_module, index), prepend=True)
            for index, module in enumerate(gathered)
        ]
        self._trained = {id(parameter): index for index, parameter in enumerate(trained)}

    def trust_modules(self) -> None:
        """Stops checking a model that is known to run the same modules on any data, which saves a message a module."""
        self.close()

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return patched(self, "_agree", lambda place: None)

    def check_gradients(self, loss: Tensor) -> None:
        """Every rank's backward pass must reach the same parameters."""
        # FSDP computes with gathered copies of the parameters, which only their sizes identify.
        reached = [self._trained.get(id(parameter), -parameter.numel()) for parameter in reached_parameters(loss)]
        self._agree(-1 - hash(tuple(sorted(reached))) % 2**48)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _check_module(self, index: int, module: nn.Module, args: Any) -> None:
        if not in_backward_pass():  # the backward pass may recompute the module
            self._agree(index)

    def _agree(self, place: int) -> None:
        highest, negated_lowest = self._ranks.max([place, -place])
        if highest != -negated_lowest:
            raise TrialError(
                f"In `loss`, ranks took different branches of the model {self._name!r}, which a sharded engine cannot "
                "do. Run every branch on every rank (weigh an unneeded one by 0), or use --engine torch."
            )


def reached_parameters(loss: Tensor) -> list[nn.Parameter]:
    """Returns the parameters that a backward pass from `loss` gives a gradient."""
    seen, pending, reached = set(), [loss.grad_fn], []
    while pending:
        node: Any = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
            if isinstance(parameter := getattr(node, "variable", None), nn.Parameter):
                reached.append(parameter)
    return reached
