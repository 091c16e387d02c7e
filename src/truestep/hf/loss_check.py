"""Tries a script's loss on a few examples together and apart, to learn how a step may be cut up."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from truestep.data.example import IGNORED
from truestep.engines.base import Engine
from truestep.engines.hardware import is_out_of_memory
from truestep.hf import batches, weighting
from truestep.hf.collation import Collator
from truestep.hf.weighting import Collated, Weighting
from truestep.models.forward.check import Check
from truestep.models.forward.padded.loss import computing_dtype

_ROWS = 3
_DRAWS = 20  # the most calls of a random collator, to get a label in every row
_MOST_MEASURED_CLASSES = 64
_ROUNDING = 3e-6  # of a loss in fp32
_SHARP = {False: 2e-5, True: 1e-2}  # the tight tolerance, by whether the loss may be computed in 16 bits


@dataclass(frozen=True)
class LossFacts:
    filler: Collated  # a batch whose loss is finite
    padded: Collated  # a batch with padding, if the examples allow
    weighting: Weighting | None  # None where nothing explains the loss
    collates_apart: bool = False  # an example's loss is the same whichever others it is collated with
    trims: bool = False  # cutting off the padding leaves the loss as it is
    counts_items: bool = False  # without a weighting: the loss divides by its `num_items_in_batch`
    failure: str | None = None  # the error that the loss raised in the check


@dataclass(frozen=True)
class _Losses:
    """One batch's loss as it is, and with the model's last layer giving the same large logits everywhere.

    A new model gives every example nearly the same loss, which any weighting explains. The second depends much on the
    labels, and not on how the layers before it round.
    """

    real: float
    marked: float


class LossCheck:
    def __init__(
        self,
        engine: Engine,
        loss: Callable[..., Tensor],
        collate: Collator,
        label_names: Sequence[str],
        *,
        is_own: bool,
    ) -> None:
        """`loss(model, inputs, scale)` multiplies its count of items by `scale`. `is_own`: the script wrote it."""
        self._engine, self._loss, self._collate, self._is_own = engine, loss, collate, is_own
        self._stated_names, self._check = label_names, Check.on(engine, computing_dtype(engine))
        self._sharp = _SHARP[self._check.dtype != torch.float32]
        self._limit = max(self._sharp, self._check.tolerance / 5)
        self._head: nn.Module | None = None
        self._classes = 0

    def run(self, sample: list[Any], stages: Sequence[Callable[[], object]]) -> LossFacts:
        """Each of `stages` makes the run seem to be at some step, as a loss may have a term that comes or goes."""
        examples, model, found = self._choose(sample), self._engine.model, []
        together = self._collate_with_labels(examples)
        with self._check.quietly():
            for stage in stages:
                stage()
                try:
                    # A loss may ask whether it trains, so it is told so, unless two runs then give two losses.
                    model.training = True
                    model.training = not self._is_own or self._measure(together) == self._measure(together)
                    found.append(self._try(examples, together))
                except Exception as error:  # a loss may fail on one row. If it always fails, so will step 1
                    if is_out_of_memory(error):
                        raise
                    return LossFacts(together, together, None, failure=f"{type(error).__name__}: {error}")
        doubts = [each for each in found if each.weighting is None]
        if not doubts and len({str(each.weighting) for each in found}) > 1:
            return LossFacts(together, together, None)
        return (doubts or found)[0]

    def _try(self, examples: list[Any], together: Collated) -> LossFacts:
        has_rows = batches.has_rows(together.inputs, len(examples))
        parts = alone = [Collated(self._collate([example], "check", 0), 1) for example in examples]
        padded = together
        if has_rows:
            parts = [Collated(batches.take_rows(together.inputs, [row]), 1) for row in range(len(alone))]
            padded = Collated(batches.take_rows(together.inputs, [0, 1]), 2)
        with weighting.CrossEntropyCalls() as calls, self._finding_head():
            real = self._measure(together)
        whole, apart = _Losses(real, self._measure(together, marked=True)), list(map(self._measure_both, parts))
        filler = next((part for part, own in zip(parts, apart, strict=True) if math.isfinite(own.real)), together)
        # A router's balance is too small a term to show, and is no mean over examples.
        balances = getattr(getattr(self._engine.model, "config", None), "output_router_logits", False)
        if balances or (found := self._best_weighting(together, whole, parts, apart, calls.seen)) is None:
            counts = not math.isclose(self._measure(together, scale=2), real, rel_tol=0.01)
            return LossFacts(filler, padded, None, counts_items=counts)

        def keeps_loss(batch: Collated) -> bool:
            """Whether `batch` has the same loss as the first row, which is the shortest."""
            try:
                return _are_equal(batch.inputs, parts[0].inputs) or self._are_close(self._measure_both(batch), apart[0])
            except (IndexError, RuntimeError, ValueError):
                return False

        is_apart = not has_rows or (not self._collate.is_random and keeps_loss(alone[0]))
        trimmed = Collated(self._collate.trimmed(parts[0].inputs), 1)
        trims = _shapes(trimmed.inputs) != _shapes(parts[0].inputs) and keeps_loss(trimmed)
        return LossFacts(filler, padded, found, is_apart, trims)

    def _choose(self, sample: list[Any]) -> list[Any]:
        """Picks short examples that have labels, and differ in length and labels as far as the sample allows."""
        traits = []
        for example in sample:
            inputs = self._collate([example], "check", 0)
            labels = [inputs[name] for name in weighting.label_names(inputs, self._stated_names)]
            counts = [int(each.ne(IGNORED).sum()) for each in labels]
            size = sum(batches.tokens_by_row(inputs) or [sum(map(math.prod, _shapes(inputs).values()))])
            traits.append((size, str(counts), str([each.tolist() for each in labels]), all(counts)))
        left = sorted(range(len(sample)), key=lambda index: (not traits[index][3], traits[index][0]))
        chosen = [left.pop(0)]
        while len(chosen) < _ROWS:

            def novelty(index: int) -> tuple[bool, int]:
                news = (all(traits[index][kind] != traits[other][kind] for other in chosen) for kind in range(3))
                return traits[index][3], sum(news)

            chosen.append(left.pop(left.index(max(left, key=novelty))) if left else chosen[0])
        # A loss that pairs up examples of one class would find no pair.
        chosen += [index for index in left if traits[index][2] == traits[chosen[0]][2]][: self._is_own]
        return [sample[index] for index in chosen]

    def _collate_with_labels(self, examples: list[Any]) -> Collated:
        for draw in range(_DRAWS):
            inputs = self._collate(examples, "check", draw)
            labels = inputs.get("labels")
            if not (self._collate.is_random and isinstance(labels, Tensor) and labels.dim() > 1):
                break
            counts = labels.ne(IGNORED).flatten(1).sum(1)
            if counts.min() > 0 and counts.min() < counts.max():
                break
        # Examples' own weights may be the same in all but a few.
        is_weight = {name: "weight" in name and _shapes(inputs).get(name) == (len(examples),) for name in inputs}
        factors = torch.arange(1, len(examples) + 1)
        return Collated(
            {name: each * factors if is_weight[name] else each for name, each in inputs.items()}, len(examples)
        )

    def _best_weighting(
        self, together: Collated, whole: _Losses, parts: list[Collated], apart: list[_Losses], seen: list[Any]
    ) -> Weighting | None:
        model: Any = self._engine.model
        inputs = together.inputs
        names = weighting.label_names(inputs, self._stated_names)
        is_causal = hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder
        if self._is_own and names and all(weights is None for _, weights in seen):
            seen = [*self._measured_class_weights(together, names[0]), *seen]
        errors = []
        for candidate in weighting.candidates(inputs, names, seen, is_causal=is_causal):
            weights = list(map(candidate.weigh, parts))
            total = 1 if candidate.adds_up else sum(weights)
            if total <= 0 or not math.isclose(candidate.weigh(together), total):
                continue
            real, marked = (
                sum(weight * getattr(own, kind) for weight, own in zip(weights, apart, strict=True) if weight) / total
                for kind in ("real", "marked")
            )
            if self._are_close(_Losses(real, marked), whole):
                errors.append((abs(marked - whole.marked), candidate))
        least = min((error for error, _ in errors), default=0) + _ROUNDING * abs(whole.marked)
        return next((candidate for error, candidate in errors if error <= least), None)

    def _measured_class_weights(self, together: Collated, name: str) -> Iterator[tuple[int, Tensor]]:
        """Measures class weights that a script applies by hand: one row gets class 0, the others each class in turn."""
        labels = together.inputs[name]
        counts = labels.ne(IGNORED).reshape(len(labels), -1).sum(1).tolist()
        is_multi_hot = labels.dim() > 1 and labels.shape[-1] == self._classes
        if is_multi_hot or not labels.max() < self._classes <= _MOST_MEASURED_CLASSES:
            return
        if len(labels) != together.examples or not (counts[0] and sum(counts[1:])):
            return

        def loss_with(first: int, others: int) -> float:
            classes = torch.full_like(labels, others)
            classes[0] = first
            relabelled = {**together.inputs, name: classes.where(labels != IGNORED, labels)}
            return self._measure(together._replace(inputs=relabelled), marked=True)

        own = [loss_with(label, label) for label in range(self._classes)]
        mixed = torch.tensor([loss_with(0, label) for label in range(1, self._classes)], dtype=torch.float64)
        ratios = (own[0] - mixed) / (mixed - torch.tensor(own[1:], dtype=torch.float64)) * counts[0] / sum(counts[1:])
        if ratios.isfinite().all() and ratios.min() >= 0 and (ratios - 1).abs().max() > 100 * _SHARP[False]:
            yield IGNORED, torch.cat([ratios.new_ones(1), ratios])

    def _are_close(self, found: _Losses, expected: _Losses) -> bool:
        pairs = zip(dataclasses.astuple(found), dataclasses.astuple(expected), (self._limit, self._sharp), strict=True)
        return all(math.isclose(own, theirs, rel_tol=limit, abs_tol=limit / 10) for own, theirs, limit in pairs)

    def _measure_both(self, batch: Collated) -> _Losses:
        return _Losses(self._measure(batch), self._measure(batch, marked=True))

    def _measure(self, batch: Collated, *, marked: bool = False, scale: int = 1) -> float:
        """Computes the batch's loss. Every rank gets the chief's value, so that all reach the same verdict."""
        head = self._head if marked else None
        with head.register_forward_hook(_mark) if head else contextlib.nullcontext():
            loss = self._engine.run(lambda model: self._loss(model, batch.inputs, scale))
        return self._engine.runtime.ranks.broadcast(float(loss))

    @contextlib.contextmanager
    def _finding_head(self) -> Iterator[None]:
        def note(module: nn.Module, inputs: Any, output: Any) -> None:
            self._head, self._classes = module, output.shape[-1]

        with contextlib.ExitStack() as hooks:
            for module in self._engine.model.modules():
                if isinstance(module, nn.Linear):
                    hooks.enter_context(module.register_forward_hook(note))
            yield


def _mark(head: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    width = output.shape[-1]
    ramp = torch.linspace(-3, 4, width)[torch.randperm(width, generator=torch.Generator().manual_seed(0))]
    return ramp.to(output).expand_as(output).contiguous()


def _shapes(inputs: Mapping[str, Any]) -> dict[str, torch.Size]:
    return {name: each.shape for name, each in inputs.items() if isinstance(each, Tensor)}


def _are_equal(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return all(isinstance(each, Tensor) and each.equal(second[name]) for name, each in first.items())
