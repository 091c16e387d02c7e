"""A tagger's classes, the entities that they mark, and its figures."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from truestep.data.readers.conll import SPAN_TAG
from truestep.data.readers.table import fold
from truestep.errors import require_extra
from truestep.tasks.classification.labels import Labels

_PLACES = {"L": "E", "U": "S", "M": "I"}  # BILOU's and BMES's, as seqeval spells them


def _order(tag: str) -> tuple[Any, ...]:
    if tag.isdecimal():
        return 0, int(tag)
    return (1, tag.upper() != "O", tag[2:], tag) if SPAN_TAG.fullmatch(tag) else (2, tag)


def tag_names(counts: Counter[str]) -> list[str]:
    """Orders tags: numbers by value, else O and then each kind of entity. The commoner spelling is kept."""
    spellings = {fold(tag): tag for tag, _ in reversed(counts.most_common())}
    return sorted(spellings.values(), key=_order)


class TagSet:
    def __init__(self, names: Sequence[str]) -> None:
        self.names, labels = list(names), Labels(tuple(names))
        self.index, self.totals = labels.index, labels.totals
        # In some sets of parts of speech, O is a pronoun.
        has_outside = self.index("o") is not None and {"NN", "NOUN", "N"}.isdisjoint(names)
        self.marks_entities = has_outside or all(map(SPAN_TAG.fullmatch, names))

    def require_library(self, subject: str) -> None:
        if self.marks_entities:
            require_extra("tagging", ["seqeval"], subject)

    @functools.cached_property
    def _for_seqeval(self) -> list[str]:
        def spelt(name: str) -> str:
            if not SPAN_TAG.fullmatch(name):  # a bare kind, of which each run is one entity
                return f"I-{name}"
            return _PLACES.get(name[0].upper(), name[0].upper()) + (f"-{name[2:]}" if name[2:] else "")

        return list(map(spelt, self.names))

    def entities(self, tags: Iterable[int]) -> list[tuple[str, int, int]]:
        """Each entity's kind, first word and the word after its last. Where tags mark none, each word is one."""
        if not self.marks_entities:
            return [(self.names[tag], place, place + 1) for place, tag in enumerate(tags)]
        from seqeval.metrics.sequence_labeling import get_entities

        return [(kind, first, last + 1) for kind, first, last in get_entities([self._for_seqeval[tag] for tag in tags])]

    @property
    def note(self) -> str:
        if self.marks_entities:
            return "f1, precision and recall count whole entities, as conlleval does. accuracy counts words."
        return "The tags mark no entities, so f1, precision and recall are macro averages over words."

    def by_class(self, true: Sequence[Sequence[int]], predicted: Sequence[Sequence[int]]) -> dict[str, Any]:
        """The library's report: precision, recall, f1-score and support, for each class and for the averages."""
        if self.marks_entities:
            from seqeval.metrics import classification_report

            sides: list[Any] = [[[self._for_seqeval[tag] for tag in own] for own in side] for side in (true, predicted)]
            if all(tag == "O" for side in sides for own in side for tag in own):
                return {"micro avg": dict.fromkeys(["precision", "recall", "f1-score", "support"], 0)}
        else:
            from sklearn.metrics import classification_report

            sides = [[self.names[tag] for own in side for tag in own] for side in (true, predicted)]
        return classification_report(*sides, output_dict=True, zero_division=0)

    def scores(self, true: Sequence[Sequence[int]], predicted: Sequence[Sequence[int]]) -> dict[str, float]:
        mean = self.by_class(true, predicted)["micro avg" if self.marks_entities else "macro avg"]
        right = [a == b for own in zip(true, predicted, strict=True) for a, b in zip(*own, strict=True)]
        figures = {"f1": mean["f1-score"], "precision": mean["precision"], "recall": mean["recall"]}
        return {name: float(value) for name, value in figures.items()} | {"accuracy": sum(right) / len(right)}
