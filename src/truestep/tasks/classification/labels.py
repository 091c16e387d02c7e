"""A classifier's labels: classes in a stable order, or the numbers of a regression."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from truestep.data.readers.table import Row, excerpt, fold, listing, plural
from truestep.errors import UsageError
from truestep.models.kinds import CLASSIFIER

MAX_CLASSES = 100_000
MULTI_LABEL = "multi_label"  # a key in the data's facts, and in a run's identity
LABEL_SET = "labels"  # among an example's extras: the indices of its labels
INPUTS = "truestep_inputs"  # in a trained config: the columns of its texts, and the tokens that it read of them
PROBLEM_TYPE = "multi_label_classification"  # in transformers' config
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_WITH_POINT = re.compile(r"[-+]?\d{1,3}([, ']\d{3})+(\.\d+)?")
_WITH_COMMA = re.compile(r"[-+]?(\d+|\d{1,3}([. ']\d{3})+)(,\d+)?(e[-+]?\d+)?", re.IGNORECASE)


def parse_number(text: str, decimal_comma: bool = False) -> float | None:
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    if decimal_comma:
        plain = re.sub(r"[. ']", "", text).replace(",", ".") if _WITH_COMMA.fullmatch(text) else None
    else:
        plain = re.sub(r"[, ']", "", text) if _PLAIN.fullmatch(text) or _WITH_POINT.fullmatch(text) else None
    return float(plain) if plain is not None and math.isfinite(float(plain)) else None


def number_in(value: object) -> float | None:
    """A cell's number, which may have a decimal comma. true and false are 1 and 0."""
    text = str(value).strip().lower()
    return float(text == "true") if text in ("true", "false") else parse_number(text, decimal_comma="," in text)


class SeveralLabels(UsageError):
    """A row has several labels where one is expected."""


def label_text(row: Row, column: str, class_names: Sequence[str] | None = None) -> str | None:
    """A row's label, spelt alike whatever type the file gave it. None if it has none."""
    value = row.values.get(column)
    if isinstance(value, list | dict | bytes):
        raise (SeveralLabels if isinstance(value, list) else UsageError)(
            f"{row.where}: the label {excerpt(value)} is not a single value. "
            "Give each row one label, or another --label_column."
        )
    if value is None or value != value:  # NaN is how pandas writes a missing number
        return None
    return spelt(value, row, class_names)


def spelt(value: Any, row: Row | None = None, class_names: Sequence[str] | None = None) -> str | None:
    if row is not None and class_names is not None and isinstance(value, int):
        if value >= len(class_names):
            raise row.error(f"the label {value} is not one of the {len(class_names)} classes. Correct it.")
        return class_names[value] if value >= 0 else None  # -1 marks a hidden label
    text = unicodedata.normalize("NFC", str(value).strip())
    if text.lower() in ("true", "false"):
        return text.lower()
    return re.sub(r"\A(-?\d+)[.,]00?\Z", r"\1", text) or None


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...] | None  # None for regression
    numbered: tuple[str, ...] = ()  # the names that the labels 0, 1... stand for
    origin: str = "the training data"

    @classmethod
    def of(cls, facts: Mapping[str, Any]) -> Self:
        return cls(facts["names"] and tuple(facts["names"]), tuple(facts["numbered"]), facts["origin"])

    @cached_property
    def _indices(self) -> dict[str, int]:
        exact = {name: index for index, name in enumerate(self.names or ())}
        folded = {fold(name): index for name, index in exact.items()}
        return {str(number): folded[fold(name)] for number, name in enumerate(self.numbered)} | folded | exact

    def index(self, text: str) -> int | None:
        return self._indices[text] if text in self._indices else self._indices.get(fold(text))

    def totals(self, counts: Counter[str]) -> dict[str, int]:
        """How often each class occurs, from how often each of its spellings does."""
        totals = Counter[int | None]()
        for text, count in counts.items():
            totals[self.index(text)] += count
        return {name: totals[index] for index, name in enumerate(self.names or ())}

    def target(self, text: str, decimal_comma: bool) -> float | None:
        """A class's index, or a regression's value."""
        return parse_number(text, decimal_comma) if self.names is None else self.index(text)


def known_labels(config: Any) -> list[str] | None:
    """A fine-tuned classifier's labels, in its order."""
    return [label for _, label in sorted(config.id2label.items())] if CLASSIFIER.describes(config) else None


def are_placeholders(names: Sequence[str]) -> bool:
    """transformers' names for labels that nobody has named."""
    return list(names) == [f"LABEL_{index}" for index in range(len(names))]


class LabelCensus:
    """Sees each label of a table once, in bounded memory, and then decides what they are."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.counts: Counter[str] = Counter()
        self.notes: list[str] = []
        self._first: dict[str, Row] = {}
        self._kinds: Counter[str] = Counter()
        self._first_of_kind: dict[str, tuple[Row, str]] = {}
        self._kind_of: dict[str, str] = {}

    def add(self, text: str, row: Row) -> None:
        kind = self._kind_of.get(text) or _kind(text)
        self._kinds[kind] += 1
        self._first_of_kind.setdefault(kind, (row, text))
        if text in self.counts:
            self.counts[text] += 1
        elif len(self.counts) <= MAX_CLASSES:
            self.counts[text], self._kind_of[text] = 1, kind
            self._first[text] = Row({}, row.file, row.line, row.unit)

    def decide(
        self, regression: bool | None, declared: Sequence[str] | None, known: Sequence[str] | None, training: bool
    ) -> Labels:
        """Chooses the classes, or regression. `declared` are the data set's classes, and `known` the model's."""
        if regression is None and not declared and (regression := self._looks_numeric(known, training)):
            self.notes.append("the labels are numbers to predict (regression). For classes, give --regression false.")
        if regression:
            return Labels(None)
        if len(self.counts) > MAX_CLASSES:
            raise UsageError(
                f"{self.name} has over {MAX_CLASSES:,} different labels, the limit. "
                "Check --label_column, or give --regression true."
            )
        own = Labels(self._classes())
        if declared and self._fits(named := Labels(tuple(declared), tuple(declared))):
            own = named
        if known and len(known) > 1:
            model = Labels(tuple(known), origin="the model")
            if self._fits(model):
                return model
            if own.numbered and set(map(fold, own.numbered)) <= set(map(fold, known)):
                return Labels(tuple(known), own.numbered, "the model")  # its order may differ from the data set's
            if not training:
                numbered = Labels(tuple(known), tuple(known), "the model")
                if self._fits(numbered) and not any(map(str.isdecimal, known)):
                    self.notes.append(f"the labels 0, 1... are read as the model's {listing(known)}.")
                    return numbered
                return model
        return own

    def _looks_numeric(self, known: Sequence[str] | None, training: bool) -> bool:
        words = self._kinds["word"]
        if known and len(known) == 1 and not (training and words):
            return True
        if known and (not training or self._fits(Labels(tuple(known)))):
            return False
        return self._kinds.total() - self._kinds["whole"] - words > words

    def _fits(self, labels: Labels) -> bool:
        return all(labels.index(text) is not None for text in self.counts)

    def _classes(self) -> tuple[str, ...]:
        spelling: dict[str, str] = {}
        for text, _ in self.counts.most_common():
            if (usual := spelling.setdefault(fold(text), text)) != text:
                self.notes.append(f"the label {excerpt(text)} ({self.place(text)}) is read as {excerpt(usual)}.")
        similar: dict[str, str] = {}
        for key, text in spelling.items():
            if (other := similar.setdefault(key.rstrip(".!?,;") or key, text)) != text:
                self.notes.append(f"{excerpt(text)} ({self.place(text)}) is a class apart from {excerpt(other)}.")
        if 0 < self._kinds["word"] < self._kinds["whole"]:
            word = self._first_of_kind["word"][1]
            self.notes.append(f"most labels are numbers, but {excerpt(word)} ({self.place(word)}) is a class too.")
        if len(spelling) > max(20, self.counts.total() // 2):
            self.notes.append(f"{len(spelling):,} classes in {plural(self.counts.total(), 'row')}. Is that meant?")
        if len(self.notes) > 10:
            self.notes[10:] = [f"{len(self.notes) - 10:,} more remarks on labels are not shown."]
        numbers = {key: parse_number(key) for key in spelling}
        order = sorted(spelling, key=lambda key: (numbers[key] is None, numbers[key] or 0, key))
        return tuple(spelling[key] for key in order)

    def place(self, text: str) -> str:
        return f"{self._first[text].unit} {self._first[text].line}"

    def check(self, labels: Labels) -> None:
        """Refuses a label that has no target under `labels`."""
        if labels.names is not None:
            for text, row in self._first.items():
                if labels.index(text) is None:
                    raise row.error(
                        f"the label {excerpt(text)} is unknown to {labels.origin}, which has {listing(labels.names)}. "
                        "Correct the label, remove the row, or train with examples of it."
                    )
        elif "word" in self._kinds:
            row, text = self._first_of_kind["word"]
            raise row.error(
                f"the label {excerpt(text)} is not a finite number, as regression needs. "
                "Correct it, empty it to skip the row, or give --regression false."
            )
        elif "point" in self._kinds and "comma" in self._kinds:
            (row, text), (other, point) = self._first_of_kind["comma"], self._first_of_kind["point"]
            raise row.error(f"{text} has a decimal comma, but {point} ({other.where}) a point. Use one of them.")
        elif "comma or thousands" in self._kinds and not self._kinds.keys() & {"point", "comma"}:
            row, text = self._first_of_kind["comma or thousands"]
            raise row.error(f"the comma in {text} may mark decimals or thousands. Write the labels with a point.")
        elif self.decimal_comma:
            self.notes.append(f"the labels have decimal commas, as in {self._first_of_kind['comma'][1]}.")

    @property
    def decimal_comma(self) -> bool:
        return "comma" in self._kinds


def _kind(text: str) -> str:
    with_point, with_comma = parse_number(text), parse_number(text, decimal_comma=True)
    if with_point is None:
        return "word" if with_comma is None else "comma"
    if "," in text and with_comma is not None:
        return "comma or thousands" if not text.lstrip("+-").startswith("0") else "comma"
    # 1.234 counts as a point: beside decimal commas it is refused, not taken for a thousand.
    return "whole" if with_point.is_integer() and not re.search("[.,]", text) else "point"
