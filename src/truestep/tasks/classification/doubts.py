"""Labels that are readable, but probably not what they are read as. Each check takes the labels' counts."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence

from truestep.data.readers.table import Table, Tally, excerpt, fold, listing, plural
from truestep.tasks.classification.label_sets import SEPARATORS
from truestep.tasks.classification.labels import LabelCensus, parse_number
from truestep.tasks.mismatches import Mismatch

# What pandas, R, databases and spreadsheets write for a missing value or a failed formula.
_MISSING = re.compile(r"nan|<na>|null|\\n|#(n/a|name\?|(value|ref|div/0|num|null|spill|calc)!)")
_OFTEN_MISSING = re.compile(r"n/?a|none|undefined")  # these are just as often real classes
_UNLABELLED = ("-1", "-99", "-100", "-999", "-9999")
_FEW_CLASSES = 20


def missing_marks(table: Table, column: str | None) -> Callable[[str], bool]:
    """Returns a test for labels that mark a missing value. Among many language codes, nan is Min Nan."""

    @functools.lru_cache(maxsize=1024)
    def is_missing(text: str) -> bool:
        if column in table.class_names or not _MISSING.fullmatch(fold(text)):
            return False
        cells = (str(row.values.get(str(column))) for row in table.read(Tally()))
        return text != "nan" or len({cell for cell in cells if re.fullmatch("[a-z]{3}", cell)}) <= _FEW_CLASSES

    return is_missing


def placeholder_warnings(census: LabelCensus, remedy: str) -> list[str]:
    """A warning for each label that may be a class, but often stands for no label."""
    return [
        f"Warning: the label {excerpt(text)} often stands for none, but is learned in "
        f"{plural(count, 'row')} (first on {census.place(text)}). {remedy}."
        for text, count in census.counts.items()
        if _OFTEN_MISSING.fullmatch(fold(text))
    ]


def mismatch_of_placeholders(counts: Counter[str]) -> Mismatch | None:
    """Finds a label that usually means "unlabelled": a lone question mark, or an outlier such as -1."""
    found = ["?"] if [text for text in counts if not any(map(str.isalnum, text))] == ["?"] else []
    for mark in (mark for mark in _UNLABELLED if mark in counts and not counts.keys() <= {"-1", "1", "+1"}):
        others = (parse_number(text.replace(",", ".")) or 0 for text in counts if text != mark)
        if min(others, default=0) >= (0 if mark == "-1" else int(mark) / 5):
            found.append(mark)
    if not found:
        return None
    return Mismatch(
        f"the label {excerpt(found[0])}, in {plural(counts[found[0]], 'row')}, often stands for none",
        "To skip such rows, empty their label",
    )


def mismatch_of_amounts(counts: Counter[str], column: str) -> Mismatch | None:
    """Many whole numbers are classes if they count up from about 0, or if their column's name says so."""
    if len(counts) <= _FEW_CLASSES or re.search("class|categor|intent|code|(?<![a-z])id$", fold(column)):
        return None
    numbers = [number for text in counts if (number := parse_number(text)) is not None]
    if len(numbers) < len(counts) or (0 <= min(numbers) < 5 and max(numbers) < 4 * len(numbers)):
        return None
    return Mismatch(
        f"the labels are {len(numbers):,} whole numbers from {min(numbers):.0f} to {max(numbers):.0f}, "
        "which may be amounts or classes",
        "Give --regression true to predict the number, or --regression false for classes",
    )


def sure_separator(counts: Counter[str]) -> str | None:
    """The separator between a cell's labels, if cells clearly list several and cannot be numbers."""
    for separator in SEPARATORS:
        if _several_labels(counts, separator):
            return None if all(map(_is_number, counts)) else separator
    return None


def mismatch_of_joined_labels(counts: Counter[str]) -> Mismatch | None:
    for separator in f"{SEPARATORS} ":
        if joined := _several_labels(counts, separator):
            remedy = "If it does, give " + ("--label_separator ' '" if separator == " " else "--multi_label")
            if _is_number(joined):
                remedy += ". If the commas are decimal, give --regression true"
            return Mismatch(f"a label such as {excerpt(joined)} probably lists several classes", remedy)
    return None


def mismatch_of_repeats(repeating: int, several: int, example: Sequence[str]) -> Mismatch | None:
    """Doubts that the labels are sets, if over half of the `several` rows with many labels repeat one."""
    if 2 * repeating <= several:
        return None
    return Mismatch(
        f"a row's labels repeat ({listing(example, 6)}), so they are tags or numbers in an order, not a set",
        "To learn only which of them occur, give --multi_label",
    )


def mismatch_of_texts(counts: Counter[str]) -> Mismatch | None:
    phrases = [text for text in counts if len(text.split()) > 3]
    if len(phrases) > max(20, 0.8 * counts.total()):
        return Mismatch(
            f"the labels are texts that differ from row to row, such as {excerpt(phrases[0])}, not classes",
            "To learn to write them, give --prompt_column and --completion_column",
        )
    return None


def _several_labels(counts: Counter[str], separator: str) -> str | None:
    """A label that is made of other labels, if that is true of most labels with this separator."""
    cells = {text: text.rstrip(separator).split(separator) for text in counts}  # some end each label with it
    parts = {text: [fold(part.strip(" []{}()'\"")) for part in own] for text, own in cells.items()}
    alone = {own[0] for own in parts.values() if len(own) == 1}
    joined = {text: own for text, own in parts.items() if len(own) > 1}
    numbers = {text: own for text, own in joined.items() if _is_number(text)}
    # A tag may never stand alone. It then shows by going with several others. A comma is too common in names for that.
    uses = Counter(part for own in set(map(frozenset, joined.values())) for part in own)
    tags = alone | {part for part, count in uses.items() if count > 1 and separator in "|;"}

    def is_list(own: list[str]) -> bool:
        return (tags.issuperset(own) and not alone.isdisjoint(own)) or (len(own) > 2 and all(map(str.isdecimal, own)))

    lists = {text for text, own in joined.items() if text not in numbers and is_list(own)}
    if numbers and (len(lists) > 1 or _are_ids(numbers, counts)):
        lists |= numbers.keys()
    if separator == " " and len(lists) < 3:  # "pop rock" may well be a class beside "pop" and "rock"
        return None
    is_usual = 2 * sum(counts[text] for text in lists) >= sum(counts[text] for text in joined)
    return next((text for text in joined if text in lists), None) if is_usual else None


def _is_number(text: str) -> bool:
    return parse_number(text) is not None or parse_number(text, decimal_comma=True) is not None


def _are_ids(numbers: dict[str, list[str]], counts: Counter[str]) -> bool:
    """Whether 4,27 may be two classes, not 4.27. A short file has to show that it is not."""
    pairs = {text: (own[0], own[1]) for text, own in numbers.items() if len(own) == 2 and "".join(own).isdecimal()}
    seconds = {second for _, second in pairs.values()}
    if len(pairs) < len(numbers) or seconds <= {"5", "25", "50", "75"}:  # halves and quarters
        return False
    if any(first == second or re.match(r"0\d|\d{3}", second) for first, second in pairs.values()):
        return False
    rows = sum(counts[text] for text in pairs)
    are_rare = 2 * rows <= counts.total()
    if all(int(first) < int(second) for first, second in pairs.values()):
        return any(first != "0" for first, _ in pairs.values()) or are_rare
    # In no order, single digits are just what tenths look like.
    return 3 * rows <= 2 * counts.total() and any(len(second) > 1 for second in seconds)
