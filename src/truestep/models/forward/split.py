"""Sequence parallelism: ranks that have the same packed row each compute a run of its tokens.

For attention they swap, so that each has all tokens of some heads. Every kernel then sees a whole row, and late tokens
cost no rank more than another. The body's output is gathered, so all of them arrive at the same loss. A backward pass
adds up what their equal losses ask of a token, which the engine's average over the ranks takes back.
"""

import itertools
import math
import operator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from truestep.engines.ranks import Ranks
from truestep.kernels.all_to_all import to_columns, to_rows
from truestep.kernels.dropout import ATTENTION, Draws


@dataclass(frozen=True)
class SplitRow:
    """This rank's part in one row."""

    rank: int
    size: int
    group: str
    whole: Tensor  # [tokens, 0]: the row's length as a shape, so that a compiled graph serves every length
    tokens: Tensor  # this rank's. The row's last one is repeated until every rank has as many

    @classmethod
    def of(cls, ranks: Ranks, length: int, device: torch.device) -> Self:
        own = own_rows(length, ranks)
        tokens = torch.arange(own.start, own.stop, device=device).clamp(max=length - 1)
        return cls(ranks.rank, ranks.size, ranks.device_group, tokens.new_empty(length, 0), tokens)

    def own(self, whole: Tensor, dim: int = 1) -> Tensor:
        return whole.index_select(dim, self.tokens)

    def inputs(self, whole: dict[str, Any]) -> dict[str, Any]:
        names = whole.keys() & {"input_ids", "position_ids", "token_type_ids", "mm_token_type_ids", "image_rows"}
        return whole | {name: self.own(whole[name], -1) for name in names} | {"split": self}

    def draws(self, keys: list[Tensor]) -> Draws:
        return Draws([self.own(keys[0], 0), *keys[1:]], {ATTENTION: keys[0]}) if keys else Draws()

    def heads_of(self, heads: int) -> list[range]:
        """Each rank's query heads. No rank has more than the first."""
        # `index` makes a compiler take a number as a constant.
        heads, size = operator.index(heads), operator.index(self.size)
        return [range(-(-heads * rank // size), -(-heads * (rank + 1) // size)) for rank in range(size)]

    def to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """From [own tokens, heads, width] to [tokens, own heads, width].

        They travel as one tensor, so that no compiler can put two ranks' collectives in different orders.
        """
        runs, rank = self.heads_of(query.shape[1]), operator.index(self.rank)
        shared = [_key_heads(run, operator.index(query.shape[1] // key.shape[1])) for run in runs]
        width, value_width = operator.index(key.shape[2]), operator.index(value.shape[2])
        sizes = [
            [len(run) * width, len(own) * width, len(own) * value_width] for run, own in zip(runs, shared, strict=True)
        ]
        keys, values, parts = key.unbind(1), value.unbind(1), []
        for queries, heads in zip(query.flatten(1).split([own[0] for own in sizes], 1), shared, strict=True):
            parts += [queries, *[keys[head] for head in heads], *[values[head] for head in heads]]
        arrived = to_columns(torch.cat(parts, 1), self.whole, [sum(own) for own in sizes], rank, self.group)
        columns = zip(arrived.split(sizes[rank], 1), (width, width, value_width), strict=True)
        return [each.unflatten(1, (-1, own)) for each, own in columns]

    def to_tokens(self, output: Tensor, heads: int) -> Tensor:
        """From [tokens, own heads, width] back to [own tokens, heads, width]."""
        width = operator.index(output.shape[2])
        widths, rank = [len(run) * width for run in self.heads_of(heads)], operator.index(self.rank)
        return to_rows(output.flatten(1), self.tokens, widths, rank, self.group).unflatten(1, (-1, width))


def _key_heads(queries: range, sharers: int) -> list[int]:
    """The key heads for a run of query heads. Some come twice, if otherwise they would not serve equally many."""
    cuts = [queries.start, *[head for head in queries[1:] if head % sharers == 0], queries.stop]
    each = math.gcd(*[stop - start for start, stop in itertools.pairwise(cuts)])
    return [head // sharers for head in queries[::each]]


def _share(rows: int, ranks: Ranks) -> int:
    return max(math.ceil(rows / ranks.size), 1)


def own_rows(rows: int, ranks: Ranks) -> slice:
    share = _share(rows, ranks)
    return slice(ranks.rank * share, (ranks.rank + 1) * share)


def gathered_rows(own: Tensor, rows: int, ranks: Ranks) -> Tensor:
    """All `rows`, from each rank's `own_rows`."""
    width = own.shape[1:].numel()
    padded = torch.nn.functional.pad(own.reshape(len(own), width), (0, 0, 0, _share(rows, ranks) - len(own)))
    copies, like = padded.repeat(1, ranks.size), own.new_empty(rows, 0)
    return to_columns(copies, like, [width] * ranks.size, ranks.rank, ranks.device_group).view(rows, *own.shape[1:])
