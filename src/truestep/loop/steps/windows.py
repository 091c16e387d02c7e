"""Turns the ranks' shares into windows: totals known everywhere, and no rank without a micro-batch."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from truestep.data.batching.seeds import keeping_generators
from truestep.data.batching.window import MicroBatch, Window
from truestep.engines.hardware import to_device
from truestep.engines.ranks import Ranks
from truestep.errors import TrialError
from truestep.loop.steps.shares import Share, ShareLoader


@dataclass(frozen=True)
class _ShareTotals:
    weights: dict[str, float]
    examples: int
    tokens: int
    computed_tokens: int
    micro_batches: int
    ends_epoch: bool
    digest: str


class Windows:
    """The data, epoch after epoch, from a position."""

    def __init__(self, loader: ShareLoader, ranks: Ranks, method: str, epoch: int = 0, position: int = 0) -> None:
        self.loader, self.epoch, self.position = loader, epoch, position
        self.largest = 0  # see Share
        self.spare: list[Any] = []  # one example of the last window
        self._ranks, self._method = ranks, method
        self._shares: Iterator[Share] | None = None
        self._ahead: Share | Exception | None = None

    def load_ahead(self) -> None:
        """Loads this rank's share of the next window, and leaves the step in progress as it would be without that.

        An epoch's first window is not loaded ahead, as a callback may change the data between epochs.
        """
        if self._shares is not None and self._ahead is None:
            try:
                with keeping_generators(torch.device("cpu")):
                    self._ahead = self._load()
            except Exception as error:  # it is the next step's, which may never come
                self._ahead = error

    def next(self, step: int) -> Window:
        share, self._ahead = self._ahead or self._load(), None
        if isinstance(share, Exception):
            raise share
        examples = sum(micro_batch.examples for micro_batch in share.micro_batches)
        tokens = share.tokens, share.computed_tokens or share.tokens
        own = _ShareTotals(share.weights, examples, *tokens, len(share.micro_batches), share.ends_epoch, share.digest)
        summaries = self._ranks.allgather(own)
        self._check(summaries)
        weights: collections.Counter[str] = collections.Counter()
        for summary in summaries:
            weights.update(summary.weights)
        micro_batches = [
            replace(micro_batch, batch=to_device(micro_batch.batch, self._ranks.device))
            for micro_batch in share.micro_batches + self._fillers(share, summaries)
        ]
        totals = (sum(getattr(each, name) for each in summaries) for name in ("examples", "tokens", "computed_tokens"))
        window = Window(step, self.epoch, micro_batches, dict(weights), *totals)
        self.largest = share.largest
        self.position += 1
        if all(summary.ends_epoch for summary in summaries):
            self.epoch, self.position, self._shares = self.epoch + 1, 0, None
        return window

    def close(self) -> None:
        self._shares = self._ahead = None

    def _load(self) -> Share:
        if self._shares is None:
            self._shares = self.loader.shares(self.epoch, self.position)
        return next(self._shares, None) or Share()  # a rank's own stream may end before the others'

    def _check(self, summaries: list[_ShareTotals]) -> None:
        if len({summary.digest for summary in summaries}) > 1:
            raise TrialError(
                f"The stream from `{self._method}` differs between ranks. Return the same one on every rank, "
                "or set `per_rank_streams = True` on the trial if each rank reads its own examples."
            )
        if not any(summary.examples for summary in summaries):
            raise TrialError(
                f"`{self._method}` gave no example in epoch {self.epoch + 1}. "
                "Return a dataset, or an iterable that can be read again, not a generator."
            )

    def _fillers(self, share: Share, summaries: list[_ShareTotals]) -> list[MicroBatch]:
        counts = [summary.micro_batches for summary in summaries]
        self.spare = share.spare if min(counts) else next(filter(None, self._ranks.allgather(share.spare)))
        missing = (max(counts) if self.loader.lockstep else 1) - len(share.micro_batches)
        return [MicroBatch(self.loader.trial.collate(self.spare), 0) for _ in range(missing)]
