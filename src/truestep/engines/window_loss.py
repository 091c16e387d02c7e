"""A loss that needs the whole step at once, at the memory of one micro-batch.

Every micro-batch but the first runs once without gradients, for its rows. The first then runs with them, the rows of
all ranks are gathered, and the window's loss joins its backward pass. That leaves a gradient on the other rows, which
their own micro-batches carry back when they run again, with the same random draws.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truestep.engines.losses import Losses, named_sums
from truestep.engines.ranks import Ranks
from truestep.errors import TrialError

WindowLoss = Callable[[nn.Module, Mapping[str, Tensor]], Losses]
Rows = dict[str, Tensor]
WINDOW = "window"  # the name of a window's loss that was given without one


def split_rows(result: Any) -> tuple[dict[str, Tensor], Rows]:
    """Splits what `loss` returned into its scalar sums and its tensors of rows."""
    named = result if isinstance(result, Mapping) else {}
    rows = {name: value for name, value in named.items() if isinstance(value, Tensor) and value.dim()}
    if not rows:
        raise TrialError("With a `window_loss`, `loss` must return a mapping that has a tensor of rows for it.")
    sums = {name: value for name, value in named.items() if name not in rows}
    return named_sums(sums) if sums else {}, rows


class WindowPasses:
    """Carries rows and their gradients between one rank's passes over a step's micro-batches."""

    def __init__(self, function: WindowLoss, ranks: Ranks) -> None:
        self._function, self._ranks = function, ranks
        self._ahead: dict[int, Rows] = {}  # by micro-batch. A filler has none
        self._scale: Tensor | float = 1.0  # the factor that the engine has put on the loss
        self.terms: dict[str, Tensor] = {}

    def note(self, index: int, rows: Rows) -> None:
        self._ahead[index] = {
            name: _wide(each.detach()).requires_grad_(each.is_floating_point()) for name, each in rows.items()
        }

    def objective(self, model: nn.Module, index: int, rows: Rows, *, is_filler: bool) -> Tensor:
        """What this micro-batch adds to its backward pass, whose gradients the engine averages over ranks."""
        live = {name: _wide(each) for name, each in rows.items() if each.requires_grad}
        # Sharded engines need every rank's backward pass to reach the same parameters.
        total: Any = sum(each.sum() * 0 for each in live.values())
        if index == 0:
            return total + self._window_loss(model, {} if is_filler else rows)
        for name, own in self._ahead.pop(index, {}).items():
            if name in live and own.grad is not None:
                total = total + (live[name] * (own.grad * (self._ranks.size / self._scale))).sum()
        return total

    def _window_loss(self, model: nn.Module, first: Rows) -> Tensor:
        ranks = self._ranks
        # Only this rank gives its rows a gradient, where all give one to the parameters that the window's loss reads.
        own = [{name: _scaled_backward(_wide(each), ranks.size) for name, each in first.items()}] if first else []
        own += self._ahead.values()
        joined = {name: torch.cat([rows[name] for rows in own]) for name in (own[0] if own else ())}
        shares = [joined]
        if ranks.size > 1:
            shares = ranks.allgather({name: each.detach().cpu() for name, each in joined.items()})
            shares[ranks.rank] = joined
        shares = [share for share in shares if share]
        everyones = {name: torch.cat([share[name].to(ranks.device) for share in shares]) for name in shares[0]}
        terms = {name or WINDOW: term for name, term in named_sums(self._function(model, everyones)).items()}
        self.terms = {name: term.detach() for name, term in terms.items()}
        total: Any = sum(terms.values())
        if total.requires_grad:
            total.register_hook(self._note_scale)
        return total

    def _note_scale(self, gradient: Tensor) -> None:
        self._scale = gradient


def _wide(rows: Tensor) -> Tensor:
    return rows.to(torch.promote_types(rows.dtype, torch.float32)) if rows.is_floating_point() else rows


def _scaled_backward(rows: Tensor, factor: int) -> Tensor:
    return rows.detach() + (rows - rows.detach()) * factor if rows.requires_grad and factor != 1 else rows
