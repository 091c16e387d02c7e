"""Whether a job may compute shared prefixes once, and the loader that then plans its windows as trees."""

import logging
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
from truestep.kernels.open_prefixes import OPEN
from truestep.loop.steps.shares import Share, ShareLoader
from truestep.models.paths import ForwardPath
from truestep.models.prefixes import as_tree, idle_batch, number_layers, prefix_batch, run_prefix, with_merged_targets
from truestep.models.probe import RunModel, made_up_examples, tolerance

_IDLE = np.array([1, 2])


def objection_to_sharing(path: ForwardPath, run: RunModel, device: torch.device, dtype: torch.dtype) -> str | None:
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
    batch = path.collate(list(map(path.example_for_check, rows)))
    number_layers(path)
    try:
        expected = run(lambda: path.logits(to_device(batch, device)))
        run(lambda: run_prefix(path, to_device(prefix_batch(path, first[:5], 0), device), opens=True))
        found = run(lambda: path.logits(to_device(as_tree(path, batch, 5, least=1), device)))
    except Exception as error:  # any architecture may be here, and may fail in any way
        logging.getLogger(__name__).warning("Sharing prefixes failed its check", exc_info=True)
        return f"it raises {type(error).__name__} on a tree"
    finally:
        OPEN.clear()
    agrees = (found - expected).norm() <= tolerance(dtype, device) * expected.norm()
    return None if agrees else "a token's outputs depend on the other tokens in the pack, as with routing by capacity"


@dataclass(frozen=True)
class TreeLoader(ShareLoader):
    """Every rank reads all of the window's tokens, and makes the same plan."""

    path: ForwardPath
    sums_tokens: bool  # the loss is a sum over labelled tokens
    trains: bool

    @override
    def share(self, lengths: list[int], load: Callable[[int], Any], place: tuple[int, int], *, alone: bool) -> Share:
        examples = list(map(load, range(len(lengths))))
        if (passes := self.passes(examples)) is None:
            return super().share(lengths, examples.__getitem__, place, alone=alone)
        share, weight = Share(), 0.0
        for each, micro_batch in zip(passes, self.collated(passes, examples, self.trial.collate), strict=True):
            share.micro_batches.append(micro_batch)
            computed = micro_batch.batch["inputs"]["input_ids"].numel()
            share.computed_tokens += computed if each.positions and each.role != Role.CLOSES else 0
            if each.role == Role.EXAMPLES:
                share.tokens += sum(lengths[position] for position in each.positions)
                share.largest = max(share.largest, computed if len(each.positions) > 1 else 0)
                weight += sum(self._weigh(examples[position])[UNNAMED] for position in each.positions)
        return replace(share, weights={UNNAMED: weight})

    @override
    def forward_passes(
        self, examples: list[Any], collate: Callable[[list[Any]], Any]
    ) -> Iterator[tuple[list[int], MicroBatch]]:
        loader = replace(self, trains=False)
        if (passes := loader.passes(examples)) is None:
            return super().forward_passes(examples, collate)
        return zip((each.positions for each in passes), loader.collated(passes, examples, collate), strict=True)

    def passes(self, examples: Sequence[Example]) -> list[Pass] | None:
        """This rank's, if there is anything to share."""
        planned = plan_tree(examples, self.ranks, self.limits, lockstep=self.lockstep, trains=self.trains)
        return None if planned is None else planned[self.rank]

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
            else:
                batch = idle_batch(self.path, _IDLE)
            yield MicroBatch(batch, len(own) if each.role == Role.EXAMPLES else 0, each.role)
