"""A run's details, cut down to what a page can show: classes, their confusion, and the worst mistakes."""

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from truestep.tools.report.runs import USES, StoredRun

WHOLE_MATRIX = 100  # classes at most. With more, it has only the most confused
_MOST_CONFUSED, _PAIRS, _LISTED_CLASSES = 50, 15, 200
_WIDTH = 847  # pixels for the matrix's cells, beside its names


@dataclass(frozen=True)
class MatrixCell:
    count: int
    share: float  # of its row
    is_right: bool

    @property
    def shade(self) -> float:
        """A single mistake must show too."""
        return round(0.15 + 0.55 * math.sqrt(self.share), 2)


class ConfusionMatrix:
    """A row for each true class and a column for each predicted one. None is a cell without examples."""

    def __init__(self, names: Sequence[str], cells: Sequence[Sequence[int]], mistaken: Sequence[Sequence[int]]) -> None:
        self.is_whole, shown = len(names) <= WHOLE_MATRIX, list(range(len(names)))
        if not self.is_whole:  # not sorted, so that the two of a pair are neighbours
            shown = list(dict.fromkeys(index for cell in mistaken for index in cell[:2]))[:_MOST_CONFUSED]
        self.names = [names[index] for index in shown]
        if not self.is_whole:
            self.names.append(f"the other {len(names) - len(shown):,} classes")
        places, other = {index: place for place, index in enumerate(shown)}, len(shown)
        counts = [collections.Counter[int]() for _ in self.names]
        for true, predicted, count in cells:
            counts[places.get(true, other)][places.get(predicted, other)] += count
        self.rows: list[list[MatrixCell | None]] = [[None] * len(self.names) for _ in self.names]
        for row, own in enumerate(counts):
            for column, count in own.items():
                if (row, column) != (other, other):  # which mixes right and wrong
                    self.rows[row][column] = MatrixCell(count, count / own.total(), row == column)
        self.size = min(max(_WIDTH // len(self.names), 11), 130)  # of a cell, in pixels
        self.font_size = min(max(self.size * 0.3, 8), 14)

    def label(self, cell: MatrixCell) -> str:
        """The count, as far as it fits."""
        room = self.size / self.font_size / 0.62
        forms = (f"{cell.count:,}", f"{cell.count / 1000:.0f}k" if cell.count >= 1000 else "")
        return next((form for form in forms if len(form) <= room), "")


class ShownDetails:
    """Each part is there only if the file has it."""

    def __init__(self, run: int, prefix: str, content: dict[str, Any]) -> None:
        classes, cells = content.get("classes", []), content.get("confusion", [])
        self.run, self.use, self.file = run, USES[prefix], f"{prefix}_details.json"
        self.class_count = len(classes)
        self.classes = sorted(classes, key=lambda each: (each["f1"], -each["support"]))[:_LISTED_CLASSES]
        mistaken = sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])
        self.total, self.wrong = (sum(cell[2] for cell in each) for each in (cells, mistaken))
        self.pairs = [(classes[true], classes[predicted], count) for true, predicted, count in mistaken[:_PAIRS]]
        has_matrix = mistaken or (cells and len(classes) <= WHOLE_MATRIX)
        self.matrix = ConfusionMatrix([each["name"] for each in classes], cells, mistaken) if has_matrix else None
        self.mistakes = content.get("mistakes", [])
        self.columns = [name for row in self.mistakes[:1] for name in row if name not in ("text", "count")]


def details(runs: Sequence[StoredRun]) -> Iterator[ShownDetails]:
    """The test's come first, as no choice was made by them."""
    for index, run in enumerate(runs):
        yield from (ShownDetails(index, prefix, content) for prefix, content in reversed(run.details.items()))
