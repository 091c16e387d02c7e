"""The third stage of a step: cuts its examples into each rank's micro-batches."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from truestep.data.batching.plan import Limits, plan
from truestep.data.batching.seeds import seed_generators
from truestep.data.batching.window import UNNAMED, MicroBatch, Window
from truestep.engines.hardware import to_device
from truestep.engines.ranks import Ranks
from truestep.errors import TrialError
from truestep.loop.steps.examples import GlobalBatch
from truestep.loop.trial import Trial


@dataclass
class RankPlan:
    """One rank's part of a step. Making it needs no other rank, so a worker process can do that."""

    micro_batches: list[MicroBatch] = field(default_factory=list)
    weights: dict[str, float] = field(default_factory=dict)
    tokens: int = 0
    computed_tokens: int = 0  # set only if shared prefixes make these fewer than `tokens`
    largest: int = 0  # the size of the largest micro-batch that could be cut finer
    spare: list[Any] = field(default_factory=list)  # one example to make a filler from, if this rank has any


@dataclass(frozen=True)
class Planner:
    """Every rank makes the same plan from the examples' lengths, and collates its own part of it."""

    trial: Trial
    limits: Limits
    ranks: Ranks  # the mesh's data dimension
    lockstep: bool  # each micro-batch holds collectives, so all ranks need the same number of them
    trains: bool
    # Gets this rank's micro-batches on their device, and may add to them, such as a frozen model's outputs.
    annotate: Callable[[list[MicroBatch]], None] = field(default=lambda _: None, kw_only=True)
    # Gets this rank's micro-batches as soon as they are collated, and may start on what they share, such as images.
    decode: Callable[[list[MicroBatch]], None] = field(default=lambda _: None, kw_only=True)

    def window(self, batch: GlobalBatch, step: int) -> Window:
        """This rank's micro-batches on its device, with the totals over all ranks."""
        own: RankPlan = batch.plan or self.plan(batch)
        examples = sum(micro_batch.examples for micro_batch in own.micro_batches)
        totals = (examples, own.tokens, own.computed_tokens or own.tokens)
        counts, weights, everyones = zip(
            *self.ranks.allgather((len(own.micro_batches), own.weights, totals)), strict=True
        )
        weight: collections.Counter[str] = collections.Counter()
        for theirs in weights:
            weight.update(theirs)
        # A rank that runs out of examples repeats one with no weight, so that it still joins each collective.
        spare = own.spare if min(counts) else next(filter(None, self.ranks.allgather(own.spare)))
        missing = (max(counts) if self.lockstep else 1) - len(own.micro_batches)
        fillers = [MicroBatch(self.filler(spare), 0) for _ in range(missing)]
        micro_batches = self.on_device(own.micro_batches + fillers, self.ranks.device)
        self.annotate(micro_batches)
        examples, tokens, computed = map(sum, zip(*everyones, strict=True))
        return Window(step, batch.epoch, micro_batches, dict(weight), examples, tokens, computed, own.largest, spare)

    def plan(self, batch: GlobalBatch) -> RankPlan:
        parts = self.assign(batch.lengths, alone=batch.is_own)
        sizes = [[batch.lengths[position] for position in part] for part in parts]
        own = RankPlan(tokens=sum(map(sum, sizes)) * batch.has_tokens, largest=self.largest(sizes))
        weights: collections.Counter[str] = collections.Counter()
        for index, examples in enumerate([list(map(batch.load, part)) for part in parts]):
            for example in examples:
                weights.update(self.weigh(example))
            seed_generators(batch.seed, "collate", batch.epoch, batch.number, self.ranks.rank, index)
            own.micro_batches.append(MicroBatch(self.trial.collate(examples), len(examples)))
            own.spare = examples[-1:]
        self.decode(own.micro_batches)
        return dataclasses.replace(own, weights=dict(weights))

    def assign(self, lengths: Sequence[int], *, alone: bool = False) -> list[list[int]]:
        """The positions in each of this rank's micro-batches. With `alone`, all examples are this rank's."""
        if not lengths:
            return []
        parts = plan(lengths, 1 if alone else self.ranks.size, self.limits, lockstep=self.lockstep)
        return [sorted(part) for part in parts[0 if alone else self.ranks.rank] if part]

    def filler(self, spare: list[Any]) -> Any:
        return self.trial.collate(spare)

    def on_device(self, micro_batches: list[MicroBatch], device: torch.device) -> list[MicroBatch]:
        return [dataclasses.replace(each, batch=to_device(each.batch, device)) for each in micro_batches]

    def forward_passes(
        self, examples: list[Any], collate: Callable[[list[Any]], Any]
    ) -> list[tuple[list[int], MicroBatch]]:
        """Cuts examples as a step would, to score them outside one. Returns each micro-batch with its positions."""
        lengths = [len(example.input_ids) for example in examples]
        parts = list(map(sorted, plan(lengths, self.ranks.size, self.limits, lockstep=self.lockstep)[self.ranks.rank]))
        own = [MicroBatch(collate([examples[position] for position in part or [0]]), len(part)) for part in parts]
        self.decode(own)
        return list(zip(parts, self.on_device(own, self.ranks.device), strict=True))

    def largest(self, sizes: list[list[int]]) -> int:
        costs = (max(each) * len(each) if self.limits.padded else sum(each) for each in sizes if len(each) > 1)
        return max(costs, default=0)

    def weigh(self, example: Any) -> dict[str, float]:
        weight = self.trial.weight(example)
        try:
            named = {
                name: float(value)
                for name, value in (weight if isinstance(weight, Mapping) else {UNNAMED: weight}).items()
            }
            if all(0 <= value < float("inf") for value in named.values()):
                return named
        except (TypeError, ValueError, RuntimeError):
            pass
        raise TrialError(f"`weight` returned {weight!r}. Return a number from 0 up, or a mapping of names to numbers.")
