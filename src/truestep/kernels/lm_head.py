"""The language-model head and its loss in one pass, a chunk of tokens at a time: full logits never exist."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.compile.compiler import Compiler

_CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**27}
_LARGEST_LOG_RATIO = 64  # between a student and its teacher, which bounds a divergence's gradient
_LEAST_COMPILED = 2**22  # logits in a chunk. Fewer do not repay compiling


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its head's output, and how that is scored."""

    scale: float = 1.0
    softcap: float | None = None
    smoothing: float = 0.0  # label smoothing
    temperature: float = 1.0  # divides the logits before they are scored
    teacher_share: float = 1.0  # for a divergence: 0 is the KL from the teacher, 1 the reverse, and between them a JSD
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


class Targets(NamedTuple):
    """What each token's logits are scored against."""

    ids: Tensor  # [tokens]
    floors: Tensor | None = None  # [tokens]: as in sampling, less likely tokens than this log-probability are cut off
    teacher: Callable[[slice], Tensor] | None = None  # gives some tokens' log-probabilities, in place of `ids`
    on_figures: Callable[[Tensor], None] | None = None  # gets each chunk's `token_figures`


def token_figures(log_probabilities: Tensor, targets: Tensor, mean_logits: Tensor) -> Tensor:
    """For logs, as [tokens, 3]: the entropy, whether the target is the likeliest token, and the mean logit."""
    is_likeliest = log_probabilities.gather(1, targets)[:, 0] >= log_probabilities.amax(1)
    return torch.stack([-log_probabilities.exp().mul_(log_probabilities).sum(1), is_likeliest, mean_logits], 1)


def cut_off(log_probabilities: Tensor, targets: Tensor, floors: Tensor) -> Tensor:
    """The distribution over the tokens from `floors` up, and the targets. Both are [tokens, 1]."""
    is_other = torch.arange(log_probabilities.shape[1], device=targets.device) != targets
    return log_probabilities.masked_fill(is_other & (log_probabilities < floors), -torch.inf).log_softmax(-1)


class ChunkedHead(nn.Linear):
    """Takes the place of a Linear's class. The loss runs in the head's forward, where engines gather its weight."""

    @override
    def forward(
        self, input: Tensor, targets: Tensor | Targets | None = None, rule: LogitRule | None = None,
        *, by_token: bool = False, counts: Tensor | None = None, rows: TrainedRows | None = None,
    ) -> Tensor:  # fmt: skip
        """The logits; or the summed loss of `targets`, each `counts` times; or `by_token` their log-probabilities."""
        if targets is None:
            return super().forward(input)
        kind, targets = input.device.type, Targets(targets) if isinstance(targets, Tensor) else targets
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.weight.dtype
        inputs = (input, self.weight, self.bias, *(rows or (None, None)))
        with torch.autocast(kind, enabled=False):
            if by_token:
                return _LogProbabilities.apply(rule, dtype, targets, *inputs)
            return _SummedLoss.apply(rule, dtype, targets, counts, torch.is_grad_enabled(), *inputs)


def _score(
    rule: LogitRule, logits: Tensor, targets: Tensor, factors: Tensor | None, floors: Tensor | None,
    teacher: Tensor | None, measures: bool,
) -> tuple[Tensor, Any, Any]:  # fmt: skip
    """Each token's score; with `factors`, the logits' gradient of `-(scores * factors).sum()`; and any figures.

    `logits` and `teacher` are [chunk, vocabulary], and are overwritten. The other tensors are [chunk, 1].
    """
    wide = rule.apply_(logits.to(torch.promote_types(logits.dtype, torch.float32)))
    slope = 1 - (wide / rule.softcap).square_() if rule.softcap and factors is not None else None
    wide = wide if rule.temperature == 1 else wide.div_(rule.temperature)
    mean_logits = wide.mean(1) if measures else None
    log_probabilities = wide.log_softmax(-1) if torch.compiler.is_compiling() else torch.log_softmax(wide, -1, out=wide)
    figures = None if mean_logits is None else token_figures(log_probabilities, targets, mean_logits)
    if floors is not None:
        log_probabilities = cut_off(log_probabilities, targets, floors)
    if teacher is None:
        scores, d_logits = _likelihood(rule, log_probabilities, targets, differentiates=factors is not None)
    else:
        scores, d_logits = _closeness(log_probabilities, teacher, rule.teacher_share)
    if factors is None:
        return scores, None, figures
    if slope is not None:
        d_logits *= slope
    return scores, d_logits.mul_(factors * (rule.scale / rule.temperature)).to(logits.dtype), figures


def _likelihood(
    rule: LogitRule, log_probabilities: Tensor, targets: Tensor, *, differentiates: bool
) -> tuple[Tensor, Any]:
    """Minus the cross-entropy, and the cross-entropy's gradient."""
    chosen = log_probabilities.gather(1, targets)
    scores = chosen.lerp(log_probabilities.mean(1, keepdim=True), rule.smoothing) if rule.smoothing else chosen
    if not differentiates:
        return scores, None
    d_logits, d_chosen = log_probabilities.exp_(), chosen.expm1() + rule.smoothing
    if torch.compiler.is_compiling():  # a scatter would have the fp32 values written out
        d_logits = torch.where(torch.arange(d_logits.shape[1], device=targets.device) == targets, d_chosen, d_logits)
    else:
        d_logits.scatter_(1, targets, d_chosen)
    if rule.smoothing:
        d_logits -= rule.smoothing / d_logits.shape[1]
    return scores, d_logits


def _closeness(own: Tensor, teacher: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Minus the divergence of two tensors of log-probabilities, and the divergence's gradient."""
    if share == 0:
        chances = teacher.exp()
        return -teacher.sub_(own).mul_(chances).sum(1, keepdim=True), own.exp_().sub_(chances)
    mixture = teacher if share == 1 else torch.logaddexp(own + math.log(1 - share), teacher + math.log(share))
    teachers_part = 0 if share == 1 else share * (teacher.exp() * (teacher - mixture)).sum(1, keepdim=True)
    excess = mixture.neg_().add_(own)
    chances, weight = own.exp_(), 1 if share == 1 else 1 - share
    own_part = excess.mul_(chances).sum(1, keepdim=True)
    return -(teachers_part + weight * own_part), excess.addcmul_(chances, own_part, value=-1).mul_(weight)


def _pass(
    inputs: Sequence[Any], targets: Targets, rule: LogitRule, dtype: torch.dtype,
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
        own_factors, floors = (None if each is None else each[rows, None].clone() for each in (factors, targets.floors))
        own = targets.ids[rows, None].clone(), own_factors, floors, targets.teacher(rows) if targets.teacher else None
        logits = nn.functional.linear(hidden[rows], weight, bias)
        if trained is not None:
            logits[:, tokens] = nn.functional.linear(hidden[rows], trained, None if bias is None else bias[tokens])
        scores[rows, None], d_logits, figures = score(rule, logits, *own, bool(targets.on_figures))
        del logits, own
        if targets.on_figures:
            targets.on_figures(figures)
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
        ctx: Any, rule: LogitRule, dtype: torch.dtype, targets: Targets, counts: Tensor | None, trains: bool,
        *inputs: Any,
    ) -> Tensor:  # fmt: skip
        hidden, weight = inputs[:2]
        factors = torch.ones_like(targets.ids, dtype=torch.float32) if counts is None else counts.float()
        ctx.boost, needed = 1.0, [trains and needed for needed in ctx.needs_input_grad[5:]]
        if trains and dtype == torch.float16 and len(hidden):
            ctx.boost = _fp16_boost(hidden, weight, _chunk_size(hidden, weight, rule)) / abs(rule.scale) / factors.max()
            ctx.boost *= rule.temperature / (_LARGEST_LOG_RATIO if targets.teacher else 1)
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
    def forward(ctx: Any, rule: LogitRule, dtype: torch.dtype, targets: Targets, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.rule, ctx.dtype, ctx.targets = replace(rule, smoothing=0.0), dtype, targets._replace(on_figures=None)
        return _pass(inputs, targets, ctx.rule, dtype)[0]

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, targets = ctx.saved_tensors, ctx.targets  # `gradient` has fp16's loss scale in it
        return None, None, None, *_pass(inputs, targets, ctx.rule, ctx.dtype, -gradient, ctx.needs_input_grad[3:])[1]


def _fp16_boost(hidden: Tensor, weight: Tensor, size: int) -> Tensor:
    """The loss scale comes too late for these gradients. This is the largest factor under which none can overflow."""
    # A logit's gradient is at most 1, and a token's add up to at most 2.
    columns = [chunk.abs().sum(0, dtype=torch.float32).max() for chunk in hidden.split(size)]
    return 2**15 / torch.stack([*columns, 2 * weight.abs().max().float()]).max().clamp(min=1)
