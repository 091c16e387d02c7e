"""CoNLL files: a word and its tags on each line, and a blank line after each sentence, which is one row."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from truestep.data.readers import names
from truestep.data.readers.decoding import TextFile
from truestep.data.readers.table import MAX_ROW_CHARACTERS, Row, Table, Tally, empty, excerpt, fold, plural, too_long

SPAN_TAG = re.compile(r"[Oo]|[BIESLUMbieslum][-_]\S+|[BI]")
_CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_NUMBER = re.compile(r"\d+([-.]\d+)?")  # CoNLL-U's 1-2 spells two words as one, and its 8.1 is an unspoken word
_HEADER_NAMES = {*names.WORDS, *names.TAGS, *names.LABELS, *_CONLLU, "chunk"}
_TITLE_LINES = 4
_FULL_STOPS = (".", "!", "?", "。")
_DOCUMENT = "-DOCSTART-"


def are_spans(tags: set[str]) -> bool:
    return not tags.isdisjoint("Oo") and any(len(tag) > 2 for tag in tags) and all(map(SPAN_TAG.fullmatch, tags))


def _cells(line: str) -> list[str]:
    """Between tabs, a word may hold spaces. No other white space parts cells: a word may be a no-break space."""
    line = line.rstrip(" \t\r\n")
    return [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else re.findall("[^ ]+", line)


def _is_header(cells: list[str]) -> bool:
    known = _HEADER_NAMES.intersection(map(fold, cells))
    return len(known) > 1 and 2 * len(known) > len(cells)


@dataclass(frozen=True)
class _WordLines:
    """What the start of a file shows."""

    width: int
    is_numbered: bool
    start: int  # the header's line, or 0
    header: list[str]
    lines: list[list[str]]  # the words' cells
    is_regular: bool
    has_full_stops: bool  # before its blank lines

    @classmethod
    def of(cls, head: str) -> "_WordLines":
        numbered = list(enumerate(re.split(r"\r\n|\r|\n", head), 1))
        numbered = numbered[:-1] if len(numbered) > 200 else numbered  # the last may be cut
        filled = {n: _cells(line) for n, line in numbered if line.strip() and not line.startswith(("#", _DOCUMENT))}
        width = max(widths := Counter(map(len, filled.values())), key=lambda each: (widths[each], each), default=0)
        usual = {n: cells for n, cells in filled.items() if len(cells) == width}
        top = itertools.islice(usual.items(), _TITLE_LINES)
        start, header = next(((n, own) for n, own in top if _is_header(own)), (0, []))
        usual = {n: cells for n, cells in usual.items() if n > start}
        is_numbered = width > 2 and all(_NUMBER.fullmatch(cells[0]) for cells in usual.values())
        blank = {n for n, line in numbered[:-1] if not line.strip()}
        return cls(
            width,
            is_numbered,
            start,
            header,
            list(usual.values()),
            is_regular=widths[width] >= 0.9 * len(filled) - bool(header),
            has_full_stops=any(cells[is_numbered] in _FULL_STOPS and n + 1 in blank for n, cells in usual.items()),
        )


def has_word_lines(head: str, *, expected: bool) -> bool:
    """Where they are `expected`, their shape is enough. Otherwise the tags or the sentences' ends must tell."""
    shape = _WordLines.of(head)
    if shape.width < 2 or not shape.is_regular or not shape.lines:
        return False
    columns = list(zip(*shape.lines, strict=True))[shape.is_numbered :]
    words, *others = sorted(columns, key=lambda cells: are_spans(set(cells)))  # some files have the tag first
    if sum(" " in word for word in words) > len(words) / 10:
        return False
    has_tags = any(1 < len(set(cells)) <= len(cells) / 2 for cells in others)
    return expected or any(are_spans(set(cells)) for cells in others) or (shape.has_full_stops and has_tags)


def read_conll(file: TextFile) -> Table:
    shape = _WordLines.of(file.head())
    if not shape.lines:
        raise empty(file.path)
    is_conllu = shape.is_numbered and shape.width == len(_CONLLU)
    columns = shape.header or (_CONLLU if is_conllu else list(map(str, range(shape.width))))
    tags = {cells[-1] for cells in shape.lines} | {"#"}

    def is_comment(line: str, cells: Sequence[str], in_sentence: bool) -> bool:
        """`#` is a word too, and so is a hashtag."""
        if shape.is_numbered or len(cells) != shape.width:
            return shape.is_numbered or not in_sentence or line.startswith("# ")
        is_word = in_sentence or shape.width == 1 or ("\t" in line and " " not in cells[0])
        return not (is_word or cells[-1] in tags or SPAN_TAG.fullmatch(cells[-1]))

    def read(tally: Tally) -> Iterator[Row]:
        sentence: list[list[str]] = []
        start = characters = 0
        for number, line in enumerate(itertools.chain(file.lines(), [""]), 1):
            cells, here = _cells(line), Row({}, file.path, number)
            if not line.strip() or cells[0] == _DOCUMENT:
                if sentence:
                    yield Row(dict(zip(columns, map(list, zip(*sentence, strict=True)), strict=True)), file.path, start)
                sentence = []
            elif line.startswith("#") and is_comment(line, cells, bool(sentence)):
                tally.add("skipped as a comment", here)
            elif number <= shape.start or cells == shape.header:
                if number != shape.start:
                    tally.add("skipped as a title, or for repeating the header", here)
            elif len(cells) != shape.width:
                raise here.error(
                    f"{excerpt(line.strip())} has {plural(len(cells), 'cell')}, and other words have {shape.width}. "
                    "Give each word the same columns, start a comment with #, and end a sentence with a blank line."
                )
            elif not shape.is_numbered or cells[0].isdecimal() or not _NUMBER.fullmatch(cells[0]):
                start, characters = (start, characters + len(line)) if sentence else (number, len(line))
                if characters > MAX_ROW_CHARACTERS:
                    raise too_long(file.path, start, "End each sentence with a blank line.")
                sentence.append(cells)

    return Table(file.path, "conll", list(columns), read)
