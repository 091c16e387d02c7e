"""Turns a trial's summed losses into the mean over a window."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truestep.data.batching.window import UNNAMED
from truestep.errors import TrialError

Losses = Tensor | Mapping[str, Tensor]


def named_sums(result: Any) -> dict[str, Tensor]:
    terms = dict(result) if isinstance(result, Mapping) else {UNNAMED: result}
    if not terms:
        raise TrialError("`loss` returned an empty mapping. Return a scalar tensor, or a mapping of names to them.")
    for name, term in terms.items():
        if not isinstance(term, Tensor) or term.numel() != 1:
            found = f"a tensor of shape {list(term.shape)}" if isinstance(term, Tensor) else type(term).__name__
            raise TrialError(
                f"`loss` returned {found}{f' for {name!r}' if name else ''}. Return the sum over the batch as a scalar "
                'tensor (reduction="sum"), or a mapping of names to such sums.'
            )
    return {name: term.reshape(()).to(torch.promote_types(term.dtype, torch.float32)) for name, term in terms.items()}


def share_of_mean(name: str, weights: Mapping[str, float]) -> float:
    """What a term's sum is multiplied by. A term with no weight in the window counts for nothing."""
    weight = weights.get(name, weights.get(UNNAMED))
    if weight is None:
        term = f"the term {name!r}" if name else "one unnamed term"
        raise TrialError(
            f"`loss` returned {term}, but `weight` names {sorted(weights)}. "
            "Give every term a weight of its name, or return one number from `weight`."
        )
    return 1 / weight if weight else 0.0
