"""Lines of a label, a space and a text, as in fastText's `__label__x text`."""

import re
from collections.abc import Iterator

from truestep.config.job import Reading
from truestep.data.readers.decoding import TextFile
from truestep.data.readers.grid import expected_names
from truestep.data.readers.table import BLANK, Row, Table, Tally, fold

MARK = "__label__"
_MARKED = re.compile(rf"(?<!\S){MARK}(\S+)")
_LEADING = re.compile(rf"\s*(?:{MARK}\S+\s*)*")


def is_marked(head: str) -> bool:
    return head.lstrip().startswith(MARK)


def may_be_label_lines(file: TextFile, settings: Reading) -> bool:
    head = file.head()
    top = head.lstrip().partition("\n")[0].split()
    has_more_columns = len(top) > 2 and expected_names(settings).issuperset(map(fold, top))
    return is_marked(head) or (not has_more_columns and _starts_with_labels(head))


def _starts_with_labels(head: str) -> bool:
    """Whether the lines' first words could be labels: they repeat, and the last words do not repeat more."""
    lines = [words for line in head.splitlines() if len(words := line.split()) > 1]
    firsts, lasts = {words[0] for words in lines}, {words[-1] for words in lines}
    if not lines or any(word.startswith('"') for word in firsts):
        return False
    full_stops = sum(not word[-1].isalnum() for word in lasts)  # the head's last line may be cut at one
    ends_with_labels = len(firsts) > 5 and 1 < len(lasts) < min(len(firsts), len(lines) / 2) and full_stops <= 1
    return len(firsts) <= max(50, len(lines) * 0.8) and not ends_with_labels


def read_label_lines(file: TextFile, settings: Reading) -> Table:
    marked, (header_line, columns) = is_marked(file.head()), _header(file, settings)

    def read(tally: Tally) -> Iterator[Row]:
        for number, line in enumerate(file.lines(), 1):
            if number <= header_line:
                continue
            row = Row({}, file.path, number)
            if line.isspace():
                tally.add(BLANK, row)
                continue
            line = line.rstrip("\r\n")
            row.values = dict(zip(columns, _split_marked(line) if marked else _split(line), strict=True))
            yield row

    label = f"what follows {MARK}" if marked else "its first word"
    return Table(file.path, "csv", columns, read, [f"a line's label is {label}, and the rest is its text."])


def _header(file: TextFile, settings: Reading) -> tuple[int, list[str]]:
    wanted = 1 if settings.header_line is None else settings.header_line
    words = next((line.split() for number, line in enumerate(file.lines(), 1) if number >= wanted), [])
    are_names = settings.header_line or expected_names(settings).issuperset(map(fold, words))
    if wanted and are_names and len(words) == len(set(words)) == 2:
        return wanted, words
    return settings.header_line or 0, ["label", "text"]


def _split(line: str) -> tuple[str, str]:
    label, *text = line.split(maxsplit=1)
    return label, "".join(text)


def _split_marked(line: str) -> tuple[str | list[str], str]:
    """A mark may stand anywhere in the line. Several give a list."""
    labels = _MARKED.findall(line)
    text = _MARKED.sub("", _LEADING.sub("", line, count=1))
    return labels if len(labels) > 1 else "".join(labels), text
