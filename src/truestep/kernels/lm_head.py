"""The language-model head and its loss in one pass, a chunk of tokens at a time: full logits never exist."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.compile.compiler import Compiler

_CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**27}
_LEAST_COMPILED = 2**22  # logits in a chunk. Fewer do not repay compiling


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its head's output, and how that is scored."""

    scale: float = 1.0
    softcap: float | None = None
    smoothing: float = 0.0  # label smoothing
    device_type: str | None = None  # whose chunks to take, if not those of the tensors' own
    compiler: Compiler | None = None  # fuses the passes over a chunk's logits, while the run compiles

    @classmethod
    def of(cls, config: Any) -> "LogitRule":
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def apply_(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits *= self.scale
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits


class TrainedRows(NamedTuple):
    """Rows that take the place of a frozen weight's own, as in peft's trainable tokens."""

    values: Tensor  # [rows, width]
    tokens: Tensor  # [rows]


class ChunkedHead(nn.Linear):
    """Takes the place of a Linear's class. The loss runs in the head's forward, where engines gather its weight."""

    @override
    def forward(
        self, input: Tensor, targets: Tensor | None = None, rule: LogitRule | None = None,
        *, by_token: bool = False, counts: Tensor | None = None, rows: TrainedRows | None = None,
    ) -> Tensor:  # fmt: skip
        """The logits; or the summed loss of `targets`, each `counts` times; or `by_token` their log-probabilities."""
        if targets is None:
            return super().forward(input)
        kind = input.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.weight.dtype
        inputs = (input, self.weight, self.bias, *(rows or (None, None)))
        with torch.autocast(kind, enabled=False):
            if by_token:
                return _LogProbabilities.apply(rule, dtype, targets, *inputs)
            return _SummedLoss.apply(rule, dtype, targets, counts, torch.is_grad_enabled(), *inputs)


def _score(rule: LogitRule, logits: Tensor, targets: Tensor, factors: Tensor | None) -> tuple[Tensor, Any]:
    """Each token's score and, with `factors`, the logits' gradient of the loss `-(scores * factors).sum()`.

    `logits` is [chunk, vocabulary] and is overwritten. The other tensors are [chunk, 1].
    """
    wide = rule.apply_(logits.to(torch.promote_types(logits.dtype, torch.float32)))
    slope = 1 - (wide / rule.softcap).square_() if rule.softcap and factors is not None else None
    is_compiled = torch.compiler.is_compiling()
    log_probabilities = wide.log_softmax(-1) if is_compiled else torch.log_softmax(wide, -1, out=wide)
    chosen = log_probabilities.gather(1, targets)
    scores = chosen.lerp(log_probabilities.mean(1, keepdim=True), rule.smoothing) if rule.smoothing else chosen
    if factors is None:
        return scores, None
    d_logits, d_chosen = log_probabilities.exp_(), chosen.expm1() + rule.smoothing
    if is_compiled:  # a scatter would have the fp32 values written out
        d_logits = torch.where(torch.arange(logits.shape[1], device=logits.device) == targets, d_chosen, d_logits)
    else:
        d_logits.scatter_(1, targets, d_chosen)
    if rule.smoothing:
        d_logits -= rule.smoothing / logits.shape[1]
    if slope is not None:
        d_logits *= slope
    return scores, d_logits.mul_(factors * rule.scale).to(logits.dtype)


def _pass(
    inputs: Sequence[Any], targets: Tensor, rule: LogitRule, dtype: torch.dtype,
    factors: Tensor | None = None, needed: Sequence[bool] = (False,) * 5,
) -> tuple[Tensor, list[Tensor | None]]:  # fmt: skip
    """Every token's score, and the `needed` gradients of the `inputs`: hidden states, weight, bias and TrainedRows."""
    wide = torch.promote_types(dtype, torch.float32)
    d_hidden, d_weight, d_bias, d_trained, _ = gradients = [
        torch.zeros_like(tensor, dtype=wide) if tensor is not None and is_needed else None
        for tensor, is_needed in zip(inputs, needed, strict=False)
    ]
    hidden, weight, tokens = inputs[0].to(dtype), inputs[1].to(dtype), inputs[4]
    bias, trained = (None if tensor is None else tensor.to(dtype) for tensor in inputs[2:4])
    scores, size = hidden.new_empty(len(hidden), dtype=wide), _chunk_size(hidden, weight, rule)
    compiles = factors is not None and size * len(weight) >= _LEAST_COMPILED
    score = functools.partial(rule.compiler.call, _score) if rule.compiler and compiles else _score
    for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
        # Copies, as a compiled graph is specific to where a view lies in its tensor.
        own = targets[rows, None].clone(), None if factors is None else factors[rows, None].clone()
        logits = nn.functional.linear(hidden[rows], weight, bias)
        if trained is not None:
            logits[:, tokens] = nn.functional.linear(hidden[rows], trained, None if bias is None else bias[tokens])
        scores[rows, None], d_logits = score(rule, logits, *own)
        del logits
        if d_bias is not None:
            d_bias += d_logits.sum(0, dtype=wide)
        if trained is not None and d_logits is not None:
            d_own = d_logits[:, tokens]
            d_logits[:, tokens] = 0
        if d_trained is not None:
            _add_product(d_trained, d_own.T, hidden[rows])
        if d_hidden is not None:
            d_hidden[rows] = d_logits @ weight if trained is None else d_logits @ weight + d_own @ trained
        if d_weight is not None:
            _add_product(d_weight, d_logits.T, hidden[rows])
        del d_logits  # before the next chunk's logits are made
    return scores, gradients


def _chunk_size(hidden: Tensor, weight: Tensor, rule: LogitRule) -> int:
    most = _CHUNK_LOGITS.get(rule.device_type or hidden.device.type, 2**24)
    chunks = max(1, -(-len(hidden) * len(weight) // most))
    return max(1, -(-len(hidden) // chunks))


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):  # cuBLAS then adds up in fp32
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


class _SummedLoss(torch.autograd.Function):
    """A chunk's gradient is computed with its loss, so its logits are neither kept nor made twice."""

    @staticmethod
    @override
    def forward(
        ctx: Any, rule: LogitRule, dtype: torch.dtype, targets: Tensor, counts: Tensor | None, trains: bool,
        *inputs: Any,
    ) -> Tensor:  # fmt: skip
        hidden, weight = inputs[:2]
        factors = torch.ones_like(targets, dtype=torch.float32) if counts is None else counts.float()
        ctx.boost, needed = 1.0, [trains and needed for needed in ctx.needs_input_grad[5:]]
        if trains and dtype == torch.float16 and len(hidden):
            ctx.boost = _fp16_boost(hidden, weight, _chunk_size(hidden, weight, rule)) / abs(rule.scale) / factors.max()
        boosted = factors * ctx.boost if trains else None
        scores, ctx.gradients = _pass(inputs, targets, rule, dtype, boosted, needed)
        return -(scores * factors).sum()

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        stored, ctx.gradients = ctx.gradients, None
        return *[None] * 5, *(None if tensor is None else tensor.mul_(gradient / ctx.boost) for tensor in stored)


class _LogProbabilities(torch.autograd.Function):
    """What a token weighs is known only in the backward pass, which therefore makes the logits again."""

    @staticmethod
    @override
    def forward(ctx: Any, rule: LogitRule, dtype: torch.dtype, targets: Tensor, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs, targets)
        ctx.rule, ctx.dtype = replace(rule, smoothing=0.0), dtype
        return _pass(inputs, targets, ctx.rule, dtype)[0]

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, targets = ctx.saved_tensors  # `gradient` has fp16's loss scale in it
        return None, None, None, *_pass(inputs, targets, ctx.rule, ctx.dtype, -gradient, ctx.needs_input_grad[3:])[1]


def _fp16_boost(hidden: Tensor, weight: Tensor, size: int) -> Tensor:
    """The loss scale comes too late for these gradients. This is the largest factor under which none can overflow."""
    # A logit's gradient is at most 1, and a token's add up to at most 2.
    columns = [chunk.abs().sum(0, dtype=torch.float32).max() for chunk in hidden.split(size)]
    return 2**15 / torch.stack([*columns, 2 * weight.abs().max().float()]).max().clamp(min=1)
