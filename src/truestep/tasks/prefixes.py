"""Whether a job may compute shared prefixes once, and the planner that then lays its steps out as trees."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from typing_extensions import override

from truestep.data.batching.tree_plan import Pass, plan_tree
from truestep.data.batching.window import UNNAMED, MicroBatch, Role
from truestep.data.example import Example
from truestep.engines.hardware import to_device
from truestep.kernels.open_prefixes import OpenPrefixes
from truestep.loop.steps.examples import GlobalBatch
from truestep.loop.steps.planner import Planner, RankPlan
from truestep.models.forward.check import Check
from truestep.models.forward.paths import ForwardPath
from truestep.models.forward.prefixes import (
    as_tree,
    idle_batch,
    joined_to,
    number_layers,
    prefix_batch,
    run_prefix,
    with_merged_targets,
)
from truestep.models.forward.probe import made_up_examples, outputs_of


def objection_to_sharing(path: ForwardPath, check: Check) -> str | None:
    """The start-up check: a tree on an open prefix has to give what its sequences give in a plain pack."""
    if not path.shape.packed:
        return "it is not packed"
    if path.masks.is_random:
        return "its dropout, or another random draw, differs from example to example"
    if path.rope_follows_length:
        return "its rotary frequencies follow an example's length"
    if path.shortcut == "own":
        return "its head is of an unusual kind"
    first, second, third = (example.input_ids for example in made_up_examples(path, (19, 9, 5)))
    rows = [first, np.append(first[:12], second), np.append(first[:7], third)]
    batch, prefixes = path.collate(list(map(path.example_for_check, rows))), OpenPrefixes()
    number_layers(path)

    def attempt() -> str | None:
        expected, prefix = outputs_of(path, batch, check), joined_to(prefixes, prefix_batch(path, first[:5], 0))
        check.run(lambda: run_prefix(path, to_device(prefix, check.device), opens=True))
        if check.agrees(outputs_of(path, joined_to(prefixes, as_tree(path, batch, 5, least=1)), check), expected):
            return None
        return "a token's outputs depend on the other tokens in the pack, as with routing by capacity"

    return check.objection(attempt, "on a tree")


@dataclass(frozen=True)
class TreePlanner(Planner):
    """Plans a step as prefix trees. Every rank reads all of the step's tokens, and so makes the same plan."""

    path: ForwardPath
    sums_tokens: bool  # the loss is a sum over labelled tokens

    @override
    def plan(self, batch: GlobalBatch) -> RankPlan:
        examples = batch.load_all()
        if (passes := self.passes(examples)) is None:
            return super().plan(replace(batch, read=examples.__getitem__))
        own, weights = RankPlan(), collections.Counter[str]({UNNAMED: 0})
        for each, micro_batch in zip(passes, self.collated(passes, examples, self.trial.collate), strict=True):
            own.micro_batches.append(micro_batch)
            computed = micro_batch.batch["inputs"]["input_ids"].numel()
            own.computed_tokens += computed if each.positions and each.role != Role.CLOSES else 0
            if each.role == Role.EXAMPLES:
                own.tokens += sum(batch.lengths[position] for position in each.positions)
                own.largest = max(own.largest, computed if len(each.positions) > 1 else 0)
                for position in each.positions:
                    weights.update(self.weigh(examples[position]))
        self.decode(own.micro_batches)
        return replace(own, weights=dict(weights))

    @override
    def on_device(self, micro_batches: list[MicroBatch], device: torch.device) -> list[MicroBatch]:
        """The passes get open prefixes of their own, which are freed with them."""
        prefixes, passes = OpenPrefixes(), []
        for each in super().on_device(micro_batches, device):
            batch = joined_to(prefixes, each.batch)
            run = functools.partial(run_prefix, self.path, batch, opens=each.role == Role.OPENS)
            passes.append(replace(each, batch=batch, run=None if each.role == Role.EXAMPLES else run))
        return passes

    @override
    def forward_passes(
        self, examples: list[Any], collate: Callable[[list[Any]], Any]
    ) -> list[tuple[list[int], MicroBatch]]:
        planner = replace(self, trains=False)
        if (passes := planner.passes(examples)) is None:
            return super().forward_passes(examples, collate)
        self.decode(own := list(planner.collated(passes, examples, collate)))
        own = self.on_device(own, self.ranks.device)
        return list(zip((each.positions for each in passes), own, strict=True))

    def passes(self, examples: Sequence[Example]) -> list[Pass] | None:
        """This rank's passes, or None if the examples share nothing."""
        planned = plan_tree(examples, self.ranks.size, self.limits, lockstep=self.lockstep, trains=self.trains)
        return None if planned is None else planned[self.ranks.rank]

    def collated(
        self, passes: list[Pass], examples: Sequence[Example], collate: Callable[[list[Example]], Any]
    ) -> Iterator[MicroBatch]:
        # A prefix's labels are learned once, with it. Evaluation has no such pass.
        moves_labels = self.sums_tokens and self.trains
        for each in passes:
            own = [examples[position] for position in each.positions]
            if each.role == Role.EXAMPLES:
                batch = as_tree(self.path, collate(own), each.start)
                batch = with_merged_targets(batch, each.start if moves_labels else 0) if self.sums_tokens else batch
            elif own:
                labelled = own if moves_labels and each.role == Role.CLOSES else []
                batch = prefix_batch(self.path, own[0].input_ids[: each.stop], each.start, labelled)
                batch["images"] = own[0].images
            else:
                batch = idle_batch(self.path)
            yield MicroBatch(batch, len(own) if each.role == Role.EXAMPLES else 0, each.role)
