"""Labels that are readable, but probably not what they are read as. Each check takes the labels' counts."""

import re
from collections import Counter
from collections.abc import Sequence

from truestep.data.readers.table import excerpt, fold, listing
from truestep.tasks.classification.label_sets import SEPARATORS
from truestep.tasks.classification.labels import parse_number
from truestep.tasks.misfits import Misfit

# What pandas, R, databases and spreadsheets write for a missing value or a failed formula.
_MISSING = re.compile(r"nan|n/?a|<na>|null|none|undefined|\\n|\?|#(n/a|name\?|(value|ref|div/0|num|null)!)")
_UNLABELLED = ("-1", "-99", "-100", "-999", "-9999")


def placeholders(counts: Counter[str]) -> list[str]:
    """The labels that usually stand for no label."""
    found = [text for text in counts if _MISSING.fullmatch(fold(text))]
    negative = [text for text in counts if text.startswith("-") and text not in found]
    if len(negative) == 1 and negative[0] in _UNLABELLED and not counts.keys() <= {"-1", "1", "+1"}:
        found += negative
    return found


def sure_separator(counts: Counter[str]) -> str | None:
    """Of cells that list several labels, where they cannot be numbers either."""
    for separator in SEPARATORS:
        if _several_labels(counts, separator):
            return None if all(map(_is_number, counts)) else separator
    return None


def misfit_of_joined_labels(counts: Counter[str]) -> Misfit | None:
    for separator in f"{SEPARATORS} ":
        if joined := _several_labels(counts, separator):
            remedy = "If it does, give " + ("--label_separator ' '" if separator == " " else "--multi_label")
            if _is_number(joined):
                remedy += ". If the commas are decimal, give --regression true"
            return Misfit(f"a label such as {excerpt(joined)} probably lists several classes", remedy)
    return None


def misfit_of_repeats(repeating: int, several: int, example: Sequence[str]) -> Misfit | None:
    """Of the rows with `several` labels, so many have one twice."""
    if 2 * repeating <= several:
        return None
    return Misfit(
        f"a row's labels repeat ({listing(example, 6)}), so they are tags or numbers in an order, not a set",
        "To learn only which of them occur, give --multi_label",
    )


def misfit_of_texts(counts: Counter[str]) -> Misfit | None:
    phrases = [text for text in counts if len(text.split()) > 3]
    if len(phrases) > max(20, 0.8 * counts.total()):
        return Misfit(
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
