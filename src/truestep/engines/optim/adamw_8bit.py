"""AdamW with its two moments in 8 bits, on bitsandbytes' kernels."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.engines.optim.update_rules import OneByOne, Parameters
from truestep.errors import require_extra

_MOMENTS = ("exp_avg", "exp_avg_sq")
MIN_8BIT_SIZE = 4096
_BLOCK = 256  # elements that share a scale
# A CPU's kernel makes several fp32 copies of what it is given, and a GPU's counts in 32 bits.
_CHUNK_ELEMENTS = {"cpu": 2**20, "cuda": 2**30}


class AdamW8bit(OneByOne):
    """Blocks are counted from a parameter's start. So an engine that shards has to step it on whole parameters."""

    def __init__(
        self,
        params: Parameters,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        min_8bit_size: int = MIN_8BIT_SIZE,
    ) -> None:
        require_extra("8bit", ["bitsandbytes"], "--optim adamw_8bit")
        adam = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, adam | {"min_8bit_size": min_8bit_size})

    @override
    def _update(self, parameter: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
        from bitsandbytes import functional

        if "exp_avg" not in state:
            state |= first_state(parameter, group["min_8bit_size"])
        weights, grad = parameter.contiguous(), grad.contiguous()
        rule: dict[str, Any] = {"lr": float(group["lr"]), "eps": group["eps"], "weight_decay": group["weight_decay"]}
        rule |= {"step": int(state["step"]), "beta1": group["betas"][0], "beta2": group["betas"][1]}
        if "exp_avg_scale" not in state:
            functional.optimizer_update_32bit(
                "adam", grad, weights, state1=state["exp_avg"], state2=state["exp_avg_sq"], **rule
            )
        else:
            self._update_in_blocks(weights, grad, state, rule)
        if weights is not parameter:
            parameter.copy_(weights)

    def _update_in_blocks(self, weights: Tensor, grad: Tensor, state: dict[str, Tensor], rule: dict[str, Any]) -> None:
        from bitsandbytes.functional import optimizer_update_8bit_blockwise as update

        width, gap = _row_layout(weights)
        rows, signed, unsigned = weights.view(-1, width), *_codes(weights.device)
        rule = rule | {"qmap1": signed, "qmap2": unsigned, "beta3": 0.0, "alpha": 0.0}
        count = max(_CHUNK_ELEMENTS[weights.device.type] // (width + gap), 1)
        for first in range(0, len(rows), count):
            own, own_grad = (each[first : first + count] for each in (rows, grad.view(-1, width)))
            padded, own_grad = (nn.functional.pad(each, (0, gap)) if gap else each for each in (own, own_grad))
            start, stop = first * (width + gap), (first + count) * (width + gap)
            for number, name in enumerate(_MOMENTS, 1):
                rule[f"state{number}"] = state[name][start:stop]
                rule[f"absmax{number}"] = state[f"{name}_scale"][start // _BLOCK : stop // _BLOCK]
            update("adam", own_grad.view(-1), padded.view(-1), **rule)
            if gap:
                own.copy_(padded[:, :width])


def first_state(parameter: Tensor, min_8bit_size: int) -> dict[str, Tensor]:
    """The moments before the first step. Those of a small parameter stay in fp32."""
    if parameter.numel() < min_8bit_size:
        return {name: parameter.new_zeros(parameter.shape, dtype=torch.float32) for name in _MOMENTS}
    width, gap = _row_layout(parameter)
    size, state = parameter.numel() // width * (width + gap), {}
    for name in _MOMENTS:
        state[name] = parameter.new_zeros(size, dtype=torch.uint8)
        state[f"{name}_scale"] = parameter.new_zeros(-(-size // _BLOCK), dtype=torch.float32)
    return state


def _row_layout(parameter: Tensor) -> tuple[int, int]:
    """How many elements make a row, and how many zeros follow each.

    In a matrix as tall as an embedding, each row starts a block. A rare token's second moment would round to zero in
    the block of a frequent one, and its updates would then be far too large.
    """
    is_table = parameter.dim() == 2 and parameter.shape[0] >= 8 * parameter.shape[1] >= 8 * _BLOCK
    return (parameter.shape[1], -parameter.shape[1] % _BLOCK) if is_table else (1, 0)


@functools.cache
def _codes(device: torch.device) -> tuple[Tensor, Tensor]:
    """What each of the 256 values stands for: in the first moment, and in the second."""
    from bitsandbytes.functional import create_dynamic_map

    return create_dynamic_map(signed=True).to(device), create_dynamic_map(signed=False).to(device)
