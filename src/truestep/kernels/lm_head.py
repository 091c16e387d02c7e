"""The language-model head and its loss in one pass, a chunk of tokens at a time: full logits never exist."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

_CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**27}


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its head's output, and how that is scored."""

    scale: float = 1.0
    softcap: float | None = None
    smoothing: float = 0.0  # of the labels

    @classmethod
    def of(cls, config: Any) -> "LogitRule":
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def apply_(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits *= self.scale
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits


class ChunkedHead(nn.Linear):
    """Takes the place of a Linear's class. The loss runs in the head's forward, where engines gather its weight."""

    def forward(self, input: Tensor, targets: Tensor | None = None, rule: LogitRule | None = None) -> Tensor:
        if targets is None:
            return super().forward(input)
        kind = input.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.weight.dtype
        with torch.autocast(kind, enabled=False):
            return _SummedLoss.apply(input, self.weight, self.bias, targets, rule, dtype, torch.is_grad_enabled())


class _SummedLoss(torch.autograd.Function):
    """A chunk's gradient is computed with its loss, so its logits are neither kept nor made twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor,
        rule: LogitRule, dtype: torch.dtype, trains: bool,
    ) -> Tensor:  # fmt: skip
        wide = torch.promote_types(dtype, torch.float32)
        wanted = zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ctx.gradients = d_hidden, d_weight, d_bias = [
            torch.zeros_like(tensor, dtype=wide) if tensor is not None and needed and trains else None
            for tensor, needed in wanted
        ]
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype)
        total = hidden.new_zeros((), dtype=wide)
        chunks = max(1, -(-len(hidden) * len(weight) // _CHUNK_LOGITS.get(hidden.device.type, 2**24)))
        size = max(1, -(-len(hidden) // chunks))
        boost = _fp16_boost(hidden, weight, size) / abs(rule.scale) if trains and dtype == torch.float16 else None
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            logits = rule.apply_(nn.functional.linear(hidden[rows], weight, bias).to(wide))  # [chunk, vocabulary]
            slope = 1 - (logits / rule.softcap).square_() if rule.softcap and trains else None
            log_probabilities, wanted_ids = torch.log_softmax(logits, -1, out=logits), targets[rows, None]
            chosen = log_probabilities.gather(1, wanted_ids)
            total -= (1 - rule.smoothing) * chosen.sum()
            if rule.smoothing:
                total -= rule.smoothing * log_probabilities.mean(1).sum()
            if not trains:
                continue
            d_logits = log_probabilities.exp_().scatter_(1, wanted_ids, chosen.expm1() + rule.smoothing)
            if rule.smoothing:
                d_logits -= rule.smoothing / len(weight)
            if slope is not None:
                d_logits *= slope
            if rule.scale != 1:
                d_logits *= rule.scale
            if d_bias is not None:
                d_bias += d_logits.sum(0)
            d_logits = (d_logits if boost is None else d_logits.mul_(boost)).to(dtype)
            if d_hidden is not None:
                d_hidden[rows] = d_logits @ weight
            if d_weight is not None and dtype == wide:
                d_weight.addmm_(d_logits.T, hidden[rows])
            elif d_weight is not None:
                d_weight += d_logits.T @ hidden[rows]
        for gradient in (d_hidden, d_weight):
            if gradient is not None and boost is not None:
                gradient /= boost
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        stored, ctx.gradients = ctx.gradients, None
        return *(None if tensor is None else tensor.mul_(gradient) for tensor in stored), None, None, None, None


def _fp16_boost(hidden: Tensor, weight: Tensor, size: int) -> Tensor:
    """The loss scale comes too late for these gradients. This is the largest factor under which none can overflow."""
    # A logit's gradient is at most 1, and a token's add up to at most 2.
    columns = [chunk.abs().sum(0, dtype=torch.float32).max() for chunk in hidden.split(size)]
    return 2**15 / torch.stack([*columns, 2 * weight.abs().max().float()]).max().clamp(min=1)
