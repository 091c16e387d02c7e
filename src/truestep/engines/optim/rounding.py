"""Stochastic rounding to bf16, under which an update below the weights' spacing is kept on average."""

import functools

import numpy as np
import torch
from torch import Tensor

_PERIOD = 2**18  # elements this far apart get the same noise in a step


def round_stochastically(values: Tensor, seed: int) -> Tensor:
    """A whole parameter in fp32, which is overwritten. Returns a flat bf16 view of it.

    bf16 is the high half of an fp32 number. Uniform noise in the low half carries into the high one as often as the low
    half's share of the spacing. An element's noise follows from the seed and its index, and is the same on any device.
    """
    bits = values.view(-1).view(torch.int32)
    noise = _noise(bits.device)[seed % _PERIOD :][:_PERIOD]
    whole = len(bits) - len(bits) % _PERIOD
    if whole:
        bits[:whole].view(-1, _PERIOD).add_(noise)
    if whole < len(bits):
        bits[whole:].add_(noise[: len(bits) - whole])
    return bits.view(torch.bfloat16)[1::2]


@functools.cache
def _noise(device: torch.device) -> Tensor:
    """Two periods. Each holds every 16-bit number equally often, so a random shift rounds without any bias."""
    order = np.random.SFC64(0).random_raw(_PERIOD).argsort(kind="stable")
    return torch.from_numpy(np.tile(order % 2**16, 2).astype(np.int32)).to(device)
