"""Assigns a window whose examples share prefixes to ranks and passes, so that few tokens are computed twice."""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from truestep.data.batching.plan import Limits
from truestep.data.batching.tree import LEAST_SHARED, sort_by_tokens, trunk_of
from truestep.data.batching.window import Role
from truestep.data.example import Example

_PASS_COST = 1 / 16  # what one more pass through the model costs, as a share of a full micro-batch


@dataclass(frozen=True)
class Pass:
    """One pass through the model. A pass without examples only lets its rank join the others' collectives."""

    role: Role
    positions: list[int] = field(default_factory=list)  # in the window: its examples, or all that have this prefix
    start: int = 0  # the tokens before this are in open prefixes
    stop: int = 0  # a prefix's end


def plan_tree(
    examples: Sequence[Example], ranks: int, limits: Limits, *, lockstep: bool, trains: bool
) -> list[list[Pass]] | None:
    """Each rank's passes, or None if there is nothing to share."""
    window = _Forest(examples)
    if window.cost(range(len(examples))) == sum(window.lengths):
        return None
    passes = []
    for runs in window.by_rank(ranks):
        at_most = max(sum(map(len, runs)) // limits.min_parts, 1)
        cutter = _Cutter(window, limits, min(limits.examples or at_most, at_most))
        passes.append([each for each in cutter.passes(runs, 0) if trains or each.role != Role.CLOSES])
    idle = Pass(Role.CLOSES if trains else Role.OPENS)
    passes = [own or [idle] for own in passes]
    return _in_step(passes, idle) if lockstep else passes


class _Forest:
    """The window's examples in depth-first order, so that each subtree is a range of them."""

    def __init__(self, examples: Sequence[Example]) -> None:
        trunks, alone = zip(*map(trunk_of, examples), strict=True)
        self.order, self.shared = sort_by_tokens(trunks)
        self.lengths = [len(examples[position].input_ids) for position in self.order]
        added = (alone[position] - shared for position, shared in zip(self.order, self.shared, strict=True))
        self._totals = [0, *itertools.accumulate(added)]

    def cost(self, run: range, start: int = 0) -> int:
        """The number of tokens that these examples need computed, past their first `start`."""
        return self._totals[run.stop] - self._totals[run.start] + self.shared[run.start] - start

    def subtrees(self, run: range, depth: int) -> list[range]:
        """The longest ranges whose examples share at least `depth` tokens."""
        cuts = [run.start, *(index for index in run[1:] if self.shared[index] < depth), run.stop]
        return list(itertools.starmap(range, itertools.pairwise(cuts)))

    def by_rank(self, ranks: int) -> list[list[range]]:
        """Deals the subtrees out to the ranks. One is divided only if that lightens the most loaded rank."""
        whole = range(len(self.order))
        runs = sorted(self.subtrees(whole, 1), key=self.cost, reverse=True)
        low, high, best = self.cost(whole) // ranks, self.cost(whole), self._fill(runs, ranks, self.cost(whole))
        while high - low > max(high // 64, 1):
            middle = (low + high) // 2
            filled = self._fill(runs, ranks, middle)
            low, high, best = (low, middle, filled) if filled else (middle, high, best)
        return best

    def _fill(self, runs: list[range], ranks: int, capacity: int) -> list[list[range]]:
        """Each run, or as much of it as fits, goes to the lightest rank. Empty if they do not fit."""
        filled: list[list[range]] = [[] for _ in range(ranks)]
        lightest = [(0, rank) for rank in range(ranks)]
        for run in runs:
            while run:
                load, rank = heapq.heappop(lightest)
                # The cost of a run's start is `_totals` at its end, less what is fixed by where it begins.
                most = capacity - load + self._totals[run.start] - self.shared[run.start]
                if not (count := bisect.bisect_right(self._totals, most, run.start + 1, run.stop + 1) - run.start - 1):
                    return []
                filled[rank].append(run[:count])
                heapq.heappush(lightest, (load + self.cost(run[:count]), rank))
                run = run[count:]
        return filled


class _Cutter:
    """Cuts one rank's subtrees into passes that fit the micro-batch's limits."""

    def __init__(self, window: _Forest, limits: Limits, examples: int) -> None:
        self._window, self._tokens = window, limits.tokens or 0
        self._limits = (examples, limits.tokens or math.inf, limits.unshared_tokens or math.inf)

    def passes(self, runs: list[range], start: int) -> Iterator[Pass]:
        """A subtree that no micro-batch holds gets a prefix, which is open while its branches pass."""
        window, pending, small = self._window, list(runs), []
        while pending:
            run = pending.pop()
            if len(run) == 1 or self._parts(self._size(run, start)) == 1:
                small.append(run)
                continue
            stop = min(window.shared[run.start + 1 : run.stop])
            if (self._parts(self._size(run, stop), least=2) - 1) * (stop - start) < self._tokens * _PASS_COST:
                pending += window.subtrees(run, stop + 1)
                continue
            positions = [window.order[index] for index in run]
            yield Pass(Role.OPENS, positions, start, stop)
            yield from self.passes(window.subtrees(run, stop + LEAST_SHARED), stop)
            yield Pass(Role.CLOSES, positions, start, stop)
        for part in self._packed(small, start):
            yield Pass(Role.EXAMPLES, sorted(window.order[index] for index in part), start)

    def _size(self, run: range, start: int) -> tuple[int, ...]:
        return len(run), self._window.cost(run, start), sum(self._window.lengths[run.start : run.stop])

    def _parts(self, size: tuple[int, ...], least: int = 1) -> int:
        return max(least, *(math.ceil(own / limit) for own, limit in zip(size, self._limits, strict=True)))

    def _packed(self, runs: list[range], start: int) -> list[list[int]]:
        """Packs the subtrees, the largest first, each into the first micro-batch that has room."""
        parts: list[list[int]] = []
        room = np.repeat(np.array(self._limits, float)[:, None], len(runs), axis=1)  # [limits, micro-batches]
        first_with_room: dict[tuple[int, ...], int] = {}  # for each size. Room only shrinks, so a search goes on there
        for run in sorted(runs, key=self._window.cost, reverse=True):
            size = self._size(run, start)
            first, needed = first_with_room.get(size, 0), np.array(size)[:, None]
            fits = np.append((room[:, first : len(parts)] >= needed).all(axis=0), True)
            index = first_with_room[size] = first + int(fits.argmax())
            if index == len(parts):
                parts.append([])
            parts[index] += run
            room[:, index] -= size
        return parts


def _in_step(passes: list[list[Pass]], idle: Pass) -> list[list[Pass]]:
    """Adds idle passes, as sharded engines need all ranks to go forward together, and backward together."""
    left, aligned = [own[::-1] for own in passes], [list[Pass]() for _ in passes]
    while any(left):
        opens = any(own[-1].role == Role.OPENS for own in left if own)
        for own, done in zip(left, aligned, strict=True):
            is_due = own and (own[-1].role == Role.OPENS) == opens
            done.append(own.pop() if is_due else Pass(Role.OPENS) if opens else idle)
    return aligned
