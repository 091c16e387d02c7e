"""Plans a script's steps: through its own collator, and cut up only as far as the start-up check allows."""

import collections
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from typing_extensions import override

from truestep.data.batching.seeds import seed_of
from truestep.data.batching.window import UNNAMED, MicroBatch
from truestep.hf import batches
from truestep.hf.collation import Collator
from truestep.hf.loss_check import LossFacts
from truestep.hf.weighting import Collated
from truestep.loop.steps.examples import GlobalBatch
from truestep.loop.steps.planner import Planner, RankPlan
from truestep.models.forward.padded.body import RowSeeds

INPUTS = "inputs"  # among a window's weights: the size of the model's main input, for transformers' counters
_MOST_BALANCED_RANKS = 8  # to balance tokens each rank reads the whole window, which then costs more than it saves
_Parts = tuple[list[Collated], list[list[int]], list[list[int]]]  # with their examples' lengths and positions


class Weighted(NamedTuple):
    inputs: Any
    weight: float
    seeds: RowSeeds | None = None


@dataclass(frozen=True)
class CollatingPlanner(Planner):
    collate: Collator
    findings: LossFacts | None  # None where there is no loss
    main_input: str
    as_asked: bool  # makes transformers' own micro-batches
    first_number: int = 1  # of the data's batches: a dataset's count from 1, and a stream's from 0

    @override
    def plan(self, batch: GlobalBatch) -> RankPlan:
        found, count, load = self.findings, len(batch.lengths), functools.cache(batch.load)
        place = batch.epoch, batch.number
        sizes: list[list[int]] = []
        positions: list[list[int]] = []
        if self.as_asked or found is None:
            parts = self._as_asked(batch, load)
        elif found.collates_apart:
            parts, sizes, positions = self._collated_apart(count, load, place)
        else:
            parts, sizes, positions = self._collated_whole(count, load, place)
        if self.trains and found and found.trims:
            parts = [Collated(self.collate.trimmed(inputs), examples) for inputs, examples in parts]
        planned = RankPlan(largest=self.largest(sizes), spare=[None if self.trains else load(0)])
        totals: collections.Counter[str] = collections.Counter()
        for part, own in itertools.zip_longest(parts, positions):
            weight, tokens = self._weight(part), sum(batches.tokens_by_row(part.inputs) or ())
            # A mean over nothing is NaN, and so would its gradient be.
            inputs = found.filler.inputs if self.trains and found and not weight else part.inputs
            seeds = RowSeeds(seed_of(batch.seed, *place), own) if own else None
            planned.micro_batches.append(MicroBatch(Weighted(inputs, weight, seeds), part.examples))
            planned.tokens += tokens
            main = part.inputs.get(self.main_input)
            totals.update({UNNAMED: weight, INPUTS: tokens or (main.numel() if torch.is_tensor(main) else 0)})
        planned.weights = dict(totals)
        return planned

    @override
    def filler(self, spare: list[Any]) -> Weighted:
        found = self.findings
        return Weighted(found.filler.inputs if self.trains and found else self.collate(spare, "filler"), 0)

    def _weight(self, part: Collated) -> float:
        weighting = self.findings and self.findings.weighting
        if weighting and (self.trains or not weighting.adds_up):
            return weighting.weigh(part)
        return 1 if self.trains else part.examples

    def _as_asked(self, batch: GlobalBatch, load: Callable[[int], Any]) -> list[Collated]:
        """Cuts the batch into consecutive micro-batches of the asked size, and deals them to the ranks in turn."""
        count, place = len(batch.lengths), (batch.epoch, batch.number)
        size = self.limits.examples or count or 1
        runs = [range(start, min(start + size, count)) for start in self.ranks.share(range(0, count, size))]
        if self.trains:
            return [Collated(self.collate(list(map(load, run)), "train", *place, run.start), len(run)) for run in runs]
        first = (batch.number - self.first_number) * size * self.ranks.size  # the batch's place in the data
        return [Collated(self.collate(list(map(load, run)), "evaluate", first + run.start), len(run)) for run in runs]

    def _collated_apart(self, count: int, load: Callable[[int], Any], place: tuple[int, int]) -> _Parts:
        has_tokens = self.findings and batches.tokens_by_row(self.findings.filler.inputs)
        is_balanced = bool(has_tokens) and self.ranks.size <= _MOST_BALANCED_RANKS
        read = range(count) if is_balanced else self.ranks.share(range(count))
        examples = list(map(load, read))
        lengths = [batches.length_of(example) or 1 for example in examples]
        parts = self.assign(lengths, alone=not is_balanced) if examples else []
        collated = [
            Collated(self.collate([examples[row] for row in part], "train", *place), len(part)) for part in parts
        ]
        positions = [[read[row] for row in part] for part in parts]
        return collated, [[lengths[row] for row in part] for part in parts], positions

    def _collated_whole(self, count: int, load: Callable[[int], Any], place: tuple[int, int]) -> _Parts:
        """Every rank makes the same draws and the same padding, and takes its rows."""
        whole = self.collate([load(position) for position in range(count)], "train", *place)
        lengths = batches.tokens_by_row(whole) or [1] * count
        if not (self.findings and self.findings.trims):
            lengths = [max(lengths)] * count
        parts = self.assign(lengths)
        collated = [Collated(batches.take_rows(whole, part), len(part)) for part in parts]
        return collated, [[lengths[row] for row in part] for part in parts], parts
