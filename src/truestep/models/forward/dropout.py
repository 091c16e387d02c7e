"""Gives a model's dropout the masks of the examples in hand, and checks that nothing else in it is random."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from truestep.compile.blocks import BlockForward
from truestep.data.batching.seeds import keeping_generators, seed_generators
from truestep.engines.device_traits import traits_of
from truestep.kernels.dropout import ATTENTION, Draws, drawing, dropout


class ExampleDropout(nn.Dropout):
    site = ""

    @override
    def forward(self, input: Tensor) -> Tensor:
        if not self.training or not 0 < self.p < 1 or not input.dim():
            return super().forward(input)
        return _dropout(input, self.site, self.p)


def use_example_dropout(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if type(module) is nn.Dropout:
            module.__class__ = ExampleDropout
            module.site = re.sub(r"\.\d+", "", name)  # type: ignore[assignment]  # the same in every block


def use_torch_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is ExampleDropout:
            vars(module).pop("site", None)
            module.__class__ = nn.Dropout  # type: ignore[assignment]


class FunctionalDropout(TorchFunctionMode):
    """For dropout that is no module: BART's and OPT's, and that of a model's own attention."""

    was_needed = False

    @override
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own: Any = _functional if function is nn.functional.dropout else None
        own = _attention if function is nn.functional.scaled_dot_product_attention else own
        if own is None or (output := own(*args, **kwargs or {})) is None:
            return function(*args, **kwargs or {})
        if not torch.compiler.is_compiling():
            self.was_needed = True
        return output


class Masks:
    """What a model's dropout needs in a forward pass, and what the start-up check found out about it."""

    def __init__(self) -> None:
        self.is_random = False  # the model draws random numbers in training
        self.belong_to_examples = True
        self.intercepts = False
        self._mode, self._draws = FunctionalDropout(), Draws()

    @contextlib.contextmanager
    def of(self, draws: Draws) -> Iterator[None]:
        """Gives the dropout of one forward pass these draws."""
        self._draws = draws
        with drawing(draws), self._mode if self.intercepts else contextlib.nullcontext():
            yield

    def check(self, forward: Callable[[], Tensor], blocks: Sequence[nn.Module], device: torch.device) -> None:
        """Finds out if masks follow the examples: then no seed changes `forward`, which runs inside `of`."""
        self.is_random = self.intercepts = True

        def seeded(seed: int) -> tuple[Tensor, bool]:
            seed_generators("check", seed, device=device)
            before = _generators(device)
            return forward(), not torch.equal(before, _generators(device))

        with keeping_generators(device):
            first, self.is_random = seeded(0)
            if self.is_random:
                is_repeated = torch.allclose(first, seeded(1)[0], rtol=1e-3, atol=1e-5)
                self.belong_to_examples = is_repeated and not self._draws.has_unknown_rows
        # The mode slows every call, and transformers' own checkpointing would recompute without it.
        self.intercepts = self._mode.was_needed
        if self.intercepts and any(getattr(block, "gradient_checkpointing", False) for block in blocks):
            self.intercepts = self.belong_to_examples = False
        for block in blocks:
            if self.intercepts and isinstance(block.forward, BlockForward):
                block.forward.while_recomputing = self._mode


@contextlib.contextmanager
def plain_masks(draws: Draws) -> Iterator[None]:
    """Gives a model's own forward the dropout masks of these draws."""
    with drawing(draws), FunctionalDropout():
        yield


def _generators(device: torch.device) -> Tensor:
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])])


def _dropout(input: Tensor, site: str, rate: float) -> Tensor:
    return dropout(input, ATTENTION if input.dim() == 4 else site, rate)


def _functional(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
    return _dropout(input, "", p) if training and 0 < p < 1 and input.dim() else None


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor | None:  # fmt: skip
    """Attention with our dropout, unfused as torch's is on a CPU. A GPU keeps its fused kernel and masks."""
    if not 0 < dropout_p < 1 or traits_of(query.device.type).fuses_attention_dropout or query.dim() != 4:
        return None
    if enable_gqa:
        key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    scores = ((query * (scale or query.shape[-1] ** -0.5)) @ key.mT).float()
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:  # finite, as a row of padding may see nothing
        hidden = torch.finfo(scores.dtype).min
        scores = (
            scores.where(attn_mask, hidden) if attn_mask.dtype == torch.bool else (scores + attn_mask).clamp(hidden)
        )
    return dropout(scores.softmax(-1), ATTENTION, dropout_p).to(value.dtype) @ value
