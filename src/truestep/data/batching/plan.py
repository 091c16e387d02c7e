"""Deals a window's examples to ranks and micro-batches."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    examples: int | None = None
    tokens: int | None = None
    min_parts: int = 1
    padded: bool = False  # a padded micro-batch costs its longest example in every row
    unshared_tokens: int | None = None  # a limit on a tree's sequences if each is counted whole

    def admit(self, lengths: Sequence[int]) -> bool:
        if len(lengths) <= 1:
            return True
        tokens = max(lengths) * len(lengths) if self.padded else sum(lengths)
        return len(lengths) <= (self.examples or math.inf) and tokens <= (self.tokens or math.inf)


def plan(lengths: Sequence[int], ranks: int, limits: Limits, *, lockstep: bool) -> list[list[list[int]]]:
    """Positions in the window, as [rank][micro-batch][example].

    Every rank gets at least one micro-batch, and with `lockstep` as many as the others. Some may be empty.
    """
    capacity = len(lengths)
    if limits.examples:  # balancing tokens must not cost a rank one more micro-batch
        capacity = math.ceil(len(lengths) / (ranks * limits.examples)) * limits.examples
    shares = _balance(range(len(lengths)), lengths, ranks, capacity)
    parts = [_cut(share, lengths, limits, min(limits.min_parts, len(share))) for share in shares]
    if lockstep:
        count = max(map(len, parts))
        # Ranks wait for each other in every micro-batch, so even parts beat one full part and an empty one.
        parts = [
            own if len(own) == count else _cut(share, lengths, limits, count)
            for share, own in zip(shares, parts, strict=True)
        ]
        count = max(map(len, parts))
        parts = [own + [[] for _ in range(count - len(own))] for own in parts]
    return parts


def _balance(positions: Sequence[int], lengths: Sequence[int], bins: int, capacity: int) -> list[list[int]]:
    """Deals the examples out, the longest first, each into the lightest bin that has room."""
    filled: list[list[int]] = [[] for _ in range(bins)]
    lightest = [(0, index) for index in range(bins)]
    for position in sorted(positions, key=lambda position: -lengths[position]):
        load, index = heapq.heappop(lightest)
        filled[index].append(position)
        if len(filled[index]) < capacity:
            heapq.heappush(lightest, (load + lengths[position], index))
    return filled


def _cut(share: list[int], lengths: Sequence[int], limits: Limits, at_least: int) -> list[list[int]]:
    """Cuts a rank's examples, which are sorted longest first, into few micro-batches within the limits."""
    if not share:
        return [[]]
    capacity = limits.examples or len(share)
    count = max(at_least, math.ceil(len(share) / capacity))
    if limits.padded:
        return _neighbours(share, lengths, limits, count)
    if limits.tokens:
        count = max(count, math.ceil(sum(min(lengths[position], limits.tokens) for position in share) / limits.tokens))
    while True:
        parts = _balance(share, lengths, count, capacity)
        if all(limits.admit([lengths[position] for position in part]) for part in parts):
            return [part for part in parts if part]
        count += 1 + count // 16


def _neighbours(share: list[int], lengths: Sequence[int], limits: Limits, count: int) -> list[list[int]]:
    """Cuts sorted examples into at least `count` runs of like length, which need the least padding."""
    parts: list[list[int]] = []
    start = 0
    while start < len(share):
        size = min(math.ceil((len(share) - start) / max(count - len(parts), 1)), limits.examples or len(share))
        if limits.tokens:
            size = min(size, max(limits.tokens // max(lengths[share[start]], 1), 1))
        parts.append(share[start : start + size])
        start += size
    return parts
