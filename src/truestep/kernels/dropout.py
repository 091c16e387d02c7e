"""Dropout masks for the CPU, several times cheaper than torch's, and the same whether compiled or not."""

import math

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = 2**16  # a rate is rounded to a multiple of 1/65536


def draw_seed() -> int:
    """From torch's generator, which activation checkpointing rewinds."""
    return int(torch.randint(2**62, (), device="cpu"))


def keep_mask(bits: np.random.BitGenerator, shape: tuple[int, ...], rate: float) -> Tensor:
    count = math.prod(shape)
    draws = bits.random_raw(-(-count // 4)).view(np.uint16)[:count]
    return torch.from_numpy(draws >= min(round(rate * _LEVELS), _LEVELS - 1)).view(shape)


@torch.library.custom_op("truestep::dropout_mask", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _dropout_mask(like: Tensor, rate: float) -> Tensor:
    return keep_mask(np.random.SFC64(draw_seed()), tuple(like.shape), rate).view(torch.uint8)


@_dropout_mask.register_fake
def _(like: Tensor, rate: float) -> Tensor:
    return like.new_empty(like.shape, dtype=torch.uint8)


def cpu_dropout(input: Tensor, rate: float) -> Tensor:
    return input * (_dropout_mask(input.detach(), rate).to(input.dtype) * (1 / (1 - rate)))


class CpuDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if not self.training or not 0 < self.p < 1:
            return super().forward(input)
        return cpu_dropout(input, self.p)


def use_cpu_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.__class__ = CpuDropout
