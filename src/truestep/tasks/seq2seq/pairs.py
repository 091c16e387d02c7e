"""Which columns hold a source and its target."""

import unicodedata

from truestep.data import columns
from truestep.data.columns import Schema
from truestep.data.readers import names
from truestep.data.readers.table import Table

TRANSLATION = "translation"  # a column of texts by their language, as on the Hub


def holds_languages(table: Table, column: str) -> bool:
    return any(isinstance(value, dict) for value in columns.sample(table, column)[:1])


def holds_free_text(table: Table, column: str, words: int = 2) -> bool:
    """Whether cells are texts and not classes: they have `words` words or no spaces, and differ by row."""
    cells = [columns.as_list(value) or [value] for value in columns.sample(table, column) if value != []]
    texts = [cell[0] for cell in cells if isinstance(cell[0], str)]
    phrases = {text for text in texts if len(text.split()) >= words or (len(text) > 4 * words and _lacks_spaces(text))}
    return len(phrases) > 0.8 * len(cells)


def _lacks_spaces(text: str) -> bool:
    return any(unicodedata.east_asian_width(character) == "W" for character in text)


def named_pair(table: Table) -> Schema | None:
    """Finds a source and a target by column names that go together."""
    if (column := columns.named(table, [TRANSLATION])) and holds_languages(table, column):
        return Schema("sources", (column,))
    pairs = (found for pair in names.SOURCE_PAIRS if len(found := columns.all_named(table, pair)) == 2)
    return next((Schema("sources", (source,), target) for source, target in pairs), None)


def has_other_labels(table: Table, target: str | None) -> bool:
    return any(column != target for column in columns.all_named(table, names.LABELS))


def sure_pair(table: Table) -> Schema | None:
    """A named pair, unless a classifier could learn from the table."""
    if (pair := named_pair(table)) is None or has_other_labels(table, pair.target):
        return None
    may_be_classes = pair.target in columns.all_named(table, names.LABELS) and len(columns.content_columns(table)) > 1
    return None if may_be_classes and not holds_free_text(table, str(pair.target)) else pair


def find_pair(table: Table, sources: tuple[str, ...], target: str | None) -> Schema | None:
    """Finds the source's and the target's columns, where the flags have not named them."""
    usual = named_pair(table) or columns.choose_prompt(table, converses=False)
    if usual and usual.kind == "sources" and usual.target is None and not sources and not target:
        return usual
    others = [column for column in table.columns if column not in (*sources, target)]
    content = [column for column in columns.content_columns(table) if column in others]
    if not target:
        known = [usual and usual.target, *columns.all_named(table, (*names.COMPLETIONS, *names.LABELS))]
        last = content[-1:] if len(content) == (1 if sources else 2) else []
        target = next((column for column in known + last if column in others), None)
    if target and not sources:
        if usual and usual.inputs[0] != target:
            return Schema("sources", usual.inputs, target, {k: v for k, v in usual.extras.items() if k != "tools"})
        texts = [column for column in columns.all_named(table, names.TEXTS) or content if column != target]
        sources = tuple(texts) if len(texts) == 1 else ()
    return Schema("sources", sources, target) if sources and target else None
