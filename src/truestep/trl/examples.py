"""The rows that TRL has prepared, as a task's examples."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset
from typing_extensions import override

from truestep.data.example import IGNORED, Example
from truestep.errors import UsageError
from truestep.hf.order import Order, Rows

Convert = Callable[[Any, int], Example]  # from a row and its number
_SAMPLED = 64  # rows at a stream's start, by which the start-up checks judge it


class ExampleRows(Rows):
    """Rows are converted as they are read. One pass at the start finds their lengths, and any that is bad."""

    def __init__(self, rows: Any, convert: Convert = lambda example, _: example, order: Order | None = None) -> None:
        if not len(rows):
            raise UsageError("The data set has no example. TRL leaves out those with no answer within max_length.")
        super().__init__(rows, order)
        self._convert = convert
        self.lengths = np.array([len(convert(row, number).input_ids) for number, row in enumerate(rows)])

    @override
    def __getitem__(self, row: int) -> Example:
        return self._convert(super().__getitem__(row), row)


class ExampleStream(IterableDataset[Example]):
    def __init__(self, rows: Any, convert: Convert) -> None:
        self._rows, self._convert, self.set_epoch = rows, convert, rows.set_epoch

    @override
    def __iter__(self) -> Iterator[Example]:
        return map(self._convert, self._rows, itertools.count())

    def start(self) -> ExampleRows:
        return ExampleRows(list(itertools.islice(self, _SAMPLED)))


def exchange(prompt: Sequence[int], answer: Sequence[int], kept: slice = slice(None)) -> Example:
    """A prompt with its answer, of which only the answer is labelled."""
    ids = np.concatenate([prompt, answer]).astype(np.int64)
    return Example(ids[kept], np.where(np.arange(len(ids)) < len(prompt), IGNORED, ids)[kept])
