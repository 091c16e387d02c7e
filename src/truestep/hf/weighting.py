"""What a loss may be a mean over. Each candidate tells a batch's weight."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from truestep.data.example import IGNORED

_TARGETS = ("labels", "shift_labels")


class Collated(NamedTuple):
    inputs: Any
    examples: int


class Weighting:
    """Says what a loss is a mean over. This base class stands for a mean over examples."""

    adds_up = False  # the loss is a sum, and no mean

    def weigh(self, batch: Collated) -> float:
        return batch.examples

    @override
    def __str__(self) -> str:
        return "a mean over examples"


class Summed(Weighting):
    adds_up = True

    @override
    def weigh(self, batch: Collated) -> float:
        return 1

    @override
    def __str__(self) -> str:
        return "a sum over examples"


@dataclass(frozen=True)
class ByLabels(Weighting):
    name: str
    shift: int = 0
    ignored: int = IGNORED
    class_weights: Tensor | None = field(default=None, compare=False)

    @override
    def weigh(self, batch: Collated) -> float:
        labels = batch.inputs[self.name][..., self.shift :]
        counted = labels[(labels != self.ignored) & (labels != IGNORED)]
        return len(counted) if self.class_weights is None else float(self.class_weights[counted.long()].sum())

    @override
    def __str__(self) -> str:
        counted = f"the {'shifted ' * self.shift}{self.name}"
        return f"a mean over {counted}{'' if self.class_weights is None else ', by class weights'}"


@dataclass(frozen=True)
class ByMask(Weighting):
    """Weighs a batch by the sum of one of its entries, such as a mask or each example's weight."""

    name: str
    shift: int = 0

    @override
    def weigh(self, batch: Collated) -> float:
        return float(batch.inputs[self.name][..., self.shift :].sum(dtype=torch.float64))

    @override
    def __str__(self) -> str:
        return f"a mean by the {'shifted ' * self.shift}{self.name}"


class CrossEntropyCalls(TorchFunctionMode):
    """Notes the class weights and the ignored label of each cross entropy. They are candidates, and prove nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[int, Tensor | None]] = []

    @override
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss):
            weights = kwargs.get("weight")
            weights = None if weights is None else weights.detach().to("cpu", torch.float64)
            ignored = kwargs.get("ignore_index", IGNORED)
            # A span's loss ignores the place after the batch's last, which another batch may well have.
            self.seen.append((IGNORED if ignored == args[0].shape[-1] else ignored, weights))
        return function(*args, **kwargs)


def label_names(inputs: Mapping[str, Any], stated: Iterable[str]) -> list[str]:
    names = dict.fromkeys([*_TARGETS, *stated, *(name for name in inputs if "label" in name or "target" in name)])
    return [name for name in names if isinstance(each := inputs.get(name), Tensor) and _holds_ids(each)]


def candidates(
    inputs: Mapping[str, Any], names: list[str], seen: Iterable[tuple[int, Tensor | None]], *, is_causal: bool
) -> Iterator[Weighting]:
    """Yields the most specific weightings first, as other examples may tell apart two that the tried ones cannot."""

    def shifts(name: str) -> tuple[int, ...]:
        return (0,) if inputs[name].dim() < 2 else (1, 0) if is_causal and name != "shift_labels" else (0, 1)

    for ignored, weights in [*seen, (IGNORED, None)]:
        for name in names:
            if weights is None or inputs[name].max() < len(weights):
                yield from (ByLabels(name, shift, ignored, weights) for shift in shifts(name))
    yield Weighting()
    for name, each in inputs.items():
        if isinstance(each, Tensor) and each.dim() and ("mask" in name or "weight" in name):
            yield from (ByMask(name, shift) for shift in shifts(name))
    yield Summed()


def _holds_ids(tensor: Tensor) -> bool:
    return tensor.dim() > 0 and tensor.numel() > 0 and not tensor.is_floating_point()
