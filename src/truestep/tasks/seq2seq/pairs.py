"""Which columns hold a source and its target."""

from truestep.data import columns
from truestep.data.columns import Schema
from truestep.data.readers import names
from truestep.data.readers.table import Table

TRANSLATION = "translation"  # a column of texts by their language, as on the Hub


def holds_languages(table: Table, column: str) -> bool:
    return any(isinstance(value, dict) for value in columns.sample(table, column)[:1])


def holds_free_text(table: Table, column: str) -> bool:
    """Not classes: the cells are phrases, and differ from row to row."""
    cells = [columns.as_list(value) or [value] for value in columns.sample(table, column)]
    texts = [cell[0] for cell in cells if isinstance(cell[0], str)]
    phrases = {text for text in texts if len(text.split()) > 1 or (len(text) > 8 and not text.isascii())}
    return len(phrases) > 0.6 * len(cells)


def named_pair(table: Table) -> Schema | None:
    """By names that go together."""
    if (column := columns.named(table, [TRANSLATION])) and holds_languages(table, column):
        return Schema("sources", (column,))
    pairs = (found for pair in names.SOURCE_PAIRS if len(found := columns.all_named(table, pair)) == 2)
    return next((Schema("sources", (source,), target) for source, target in pairs), None)


def find_pair(table: Table, sources: tuple[str, ...], target: str | None) -> Schema | None:
    """Fills in what the flags have left open."""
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
