"""Sequences as a tree of their tokens, in which a start that they have in common stands once."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from truestep.data.batching.order import Order, shuffled_by_image
from truestep.data.example import Example

LEAST_SHARED = 16  # tokens, so that a template's default system prompt is shared
_LEAST_SAVED = 0.02  # of all tokens. Less than this does not repay attention over a tree
_SAMPLED = 512


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def sort_by_tokens(starts: Sequence[np.ndarray], least: int = LEAST_SHARED) -> tuple[list[int], list[int]]:
    """An order in which every subtree is a run, and how many tokens each in turn shares with the one before it."""
    order = sorted(range(len(starts)), key=lambda index: starts[index].astype(">u8").tobytes())
    common = (common_length(starts[before], starts[index]) for before, index in itertools.pairwise(order))
    return order, [0, *(length if length >= least else 0 for length in common)]


@dataclass(frozen=True)
class Tree:
    """A pack as a tree. Its rows are any open prefix's tokens, then each sequence's own: one at least."""

    order: list[int]  # the sequences' indices, depth first. `lengths` and `shared` are in this order
    lengths: list[int]
    shared: list[int]  # tokens that an earlier sequence or the open prefix has computed

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray], prefix: int = 0, least: int = LEAST_SHARED) -> "Tree":
        order, shared = sort_by_tokens([sequence[:-1] for sequence in sequences], least)
        return cls(order, [len(sequences[index]) for index in order], [max(length, prefix) for length in shared])

    @property
    def prefix(self) -> int:
        return self.shared[0]

    @property
    def tokens(self) -> int:
        """The number of tokens that have to be computed."""
        return sum(self.lengths) - sum(self.shared)

    @property
    def bounds(self) -> np.ndarray:
        """Where each sequence's own tokens start and end among those that are computed."""
        return np.cumsum([0, *np.subtract(self.lengths, self.shared)])

    def rows(self) -> Iterator[np.ndarray]:
        """Yields the rows that hold each sequence's tokens, depth first."""
        rows = np.arange(self.prefix)
        for shared, own in zip(self.shared, itertools.pairwise(self.bounds + self.prefix), strict=True):
            yield (rows := np.append(rows[:shared], np.arange(*own)))

    def blocks(self) -> Iterator[tuple[int, int, int, int]]:
        """Runs of computed tokens, each with a run of other sequences' rows that all of them see."""
        bounds, prefix = self.bounds.tolist(), self.prefix
        if prefix:
            yield 0, bounds[-1], 0, prefix
        for index, base in enumerate(self.shared):
            depths = itertools.accumulate(itertools.islice(self.shared, index + 1, None), min)
            first, row = index + 1, prefix + bounds[index]
            for depth, run in itertools.groupby(itertools.takewhile(base.__lt__, depths)):
                last = first + len(list(run))
                yield bounds[first], bounds[last], row, row + depth - base
                first = last


def trunk_of(example: Example) -> tuple[np.ndarray, int]:
    """The start that all of an example's sequences have in common, and its tokens to compute when alone."""
    ends = example.extras.get("ends", ())
    if len(ends) < 2:
        return example.input_ids[:-1], len(example.input_ids)
    sequences = np.split(example.input_ids, ends[:-1])
    tree = Tree.of(sequences)
    return sequences[0][: min(tree.shared[1:])], tree.tokens


def tokens_to_compute(examples: Sequence[Example]) -> int:
    trunks, alone = zip(*map(trunk_of, examples), strict=True)
    return sum(alone) - sum(sort_by_tokens(trunks)[1])


def seems_to_share(data: Any) -> bool:
    """Whether examples share prefixes, judged by the first ones, which may be grouped, and an even sample."""
    rows = np.unique(np.append(np.arange(_SAMPLED), np.linspace(0, len(data) - 1, _SAMPLED)).astype(int))
    examples = [data[row] for row in rows[rows < len(data)].tolist()]
    return tokens_to_compute(examples) < (1 - _LEAST_SAVED) * sum(len(example.input_ids) for example in examples)


def saved_share(data: Any, batch_size: int, seed: int) -> float:
    """The share of tokens that sharing prefixes saves in a shuffled run's first steps, on one rank."""
    rows = shuffled_by_image(data, None, seed, 0)
    order = Order(len(data), batch_size, seed, shuffle=rows is None)
    steps = range(1, min(order.steps_per_epoch, _SAMPLED // batch_size) + 1)
    windows = [[data[row if rows is None else rows[row]] for row in order.window(step)[1]] for step in steps]
    tokens = sum(len(example.input_ids) for window in windows for example in window)
    return 1 - sum(map(tokens_to_compute, windows)) / tokens
