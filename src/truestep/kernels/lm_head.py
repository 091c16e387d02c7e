"""The language-model head and its loss in one pass, a chunk of tokens at a time: full logits never exist."""

from collections.abc import Iterator, Sequence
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
    device_type: str | None = None  # whose chunks to take, if not those of the tensors' own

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

    def forward(
        self, input: Tensor, targets: Tensor | None = None, rule: LogitRule | None = None,
        *, by_token: bool = False, counts: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """With `targets` their summed loss, each `counts` times, or `by_token` the log-probability of each."""
        if targets is None:
            return super().forward(input)
        kind = input.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.weight.dtype
        with torch.autocast(kind, enabled=False):
            if by_token:
                return _LogProbabilities.apply(input, self.weight, self.bias, targets, rule, dtype)
            trains = torch.is_grad_enabled()
            return _SummedLoss.apply(input, self.weight, self.bias, targets, counts, rule, dtype, trains)


class _Chunks:
    """One pass over the tokens. It adds up the gradients of `hidden`, `weight` and `bias` that are `needed`."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, rule: LogitRule, dtype: torch.dtype,
        needed: Sequence[bool] = (False, False, False),
    ) -> None:  # fmt: skip
        self.rule, self.dtype, self.wide = rule, dtype, torch.promote_types(dtype, torch.float32)
        self.gradients = [
            torch.zeros_like(tensor, dtype=self.wide) if tensor is not None and is_needed else None
            for tensor, is_needed in zip((hidden, weight, bias), needed, strict=False)
        ]
        self.hidden, self.weight, self.bias = (
            hidden.to(dtype),
            weight.to(dtype),
            bias if bias is None else bias.to(dtype),
        )
        chunks = max(
            1, -(-len(hidden) * len(weight) // _CHUNK_LOGITS.get(rule.device_type or hidden.device.type, 2**24))
        )
        self.size = max(1, -(-len(hidden) // chunks))
        self._softcap = rule.softcap if any(needed) else None
        self._slope: Tensor | None = None

    def __iter__(self) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk's rows, and their log-probabilities as [chunk, vocabulary]."""
        for rows in (slice(start, start + self.size) for start in range(0, len(self.hidden), self.size)):
            logits = self.rule.apply_(nn.functional.linear(self.hidden[rows], self.weight, self.bias).to(self.wide))
            self._slope = 1 - (logits / self._softcap).square_() if self._softcap else None
            yield rows, torch.log_softmax(logits, -1, out=logits)

    def add_gradients(self, rows: slice, d_logits: Tensor, boost: Tensor | None = None) -> None:
        """Of the current chunk. All but the bias's come out `boost` times too large."""
        d_hidden, d_weight, d_bias = self.gradients
        if self._slope is not None:
            d_logits *= self._slope
        if self.rule.scale != 1:
            d_logits *= self.rule.scale
        if d_bias is not None:
            d_bias += d_logits.sum(0)
        d_logits = (d_logits if boost is None else d_logits.mul_(boost)).to(self.dtype)
        if d_hidden is not None:
            d_hidden[rows] = d_logits @ self.weight
        if d_weight is not None and self.dtype == self.wide:
            d_weight.addmm_(d_logits.T, self.hidden[rows])
        elif d_weight is not None:
            d_weight += d_logits.T @ self.hidden[rows]


class _SummedLoss(torch.autograd.Function):
    """A chunk's gradient is computed with its loss, so its logits are neither kept nor made twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, counts: Tensor | None,
        rule: LogitRule, dtype: torch.dtype, trains: bool,
    ) -> Tensor:  # fmt: skip
        chunks = _Chunks(hidden, weight, bias, rule, dtype, [trains and needed for needed in ctx.needs_input_grad])
        ctx.gradients, total, boost = chunks.gradients, hidden.new_zeros((), dtype=chunks.wide), None
        if trains and dtype == torch.float16 and len(hidden):
            boost = _fp16_boost(chunks.hidden, chunks.weight, chunks.size) / abs(rule.scale)
            boost = boost if counts is None else boost / counts.max()
        for rows, log_probabilities in chunks:
            chosen = log_probabilities.gather(1, wanted_ids := targets[rows, None])
            scores = chosen.lerp(log_probabilities.mean(1, keepdim=True), rule.smoothing) if rule.smoothing else chosen
            total -= (scores if counts is None else scores * counts[rows, None]).sum()
            if not trains:
                continue
            d_logits = log_probabilities.exp_().scatter_(1, wanted_ids, chosen.expm1() + rule.smoothing)
            if rule.smoothing:
                d_logits -= rule.smoothing / len(weight)
            chunks.add_gradients(rows, d_logits if counts is None else d_logits.mul_(counts[rows, None]), boost)
        for gradient in chunks.gradients[:2]:
            if gradient is not None and boost is not None:
                gradient /= boost
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        stored, ctx.gradients = ctx.gradients, None
        return *(None if tensor is None else tensor.mul_(gradient) for tensor in stored), *[None] * 5


class _LogProbabilities(torch.autograd.Function):
    """What a token weighs is known only in the backward pass, which therefore makes the logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor,
        rule: LogitRule, dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.rule, ctx.dtype, chunks = rule, dtype, _Chunks(hidden, weight, bias, rule, dtype)
        found = hidden.new_empty(len(hidden), dtype=chunks.wide)
        for rows, log_probabilities in chunks:
            found[rows] = log_probabilities.gather(1, targets[rows, None])[:, 0]
        return found

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        chunks = _Chunks(hidden, weight, bias, ctx.rule, ctx.dtype, ctx.needs_input_grad)
        for rows, log_probabilities in chunks:
            chosen = log_probabilities.gather(1, wanted_ids := targets[rows, None])
            d_logits = log_probabilities.exp_().scatter_(1, wanted_ids, chosen.expm1())
            chunks.add_gradients(rows, d_logits.mul_(-gradient[rows, None]))  # which has fp16's loss scale in it
        return *chunks.gradients, None, None, None


def _fp16_boost(hidden: Tensor, weight: Tensor, size: int) -> Tensor:
    """The loss scale comes too late for these gradients. This is the largest factor under which none can overflow."""
    # A logit's gradient is at most 1, and a token's add up to at most 2.
    columns = [chunk.abs().sum(0, dtype=torch.float32).max() for chunk in hidden.split(size)]
    return 2**15 / torch.stack([*columns, 2 * weight.abs().max().float()]).max().clamp(min=1)
