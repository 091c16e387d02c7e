"""Finds the columns that hold texts, labels, prompts and token ids, by flags or by their usual names."""

import ast
import contextlib
import dataclasses
import difflib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from truestep.data.readers import names
from truestep.data.readers.table import Table, excerpt, fold, listing
from truestep.errors import UsageError


class UnclearTask(UsageError):
    """The rows are readable, but do not say what to learn, or are meant for no task here."""


class AbsentColumn(UsageError):
    """A flag names a column that the table lacks."""


@dataclass(frozen=True)
class Schema:
    kind: str  # what a row is: texts, documents, completions, conversations, tokens, or a task's own
    inputs: tuple[str, ...]  # the text or pair; the prompt's parts; the conversation; or the token ids
    target: str | None = None  # the label, the completion, or the tokens' labels
    extras: dict[str, str] = dataclasses.field(default_factory=dict)  # optional columns, by what they hold

    @property
    def columns(self) -> tuple[str, ...]:
        return self.inputs if self.target is None else (*self.inputs, self.target)

    def describe(self, task: str, table: Table) -> str:
        if table.documents:
            return f"{task} from plain text."
        used = [column for column in (*self.inputs, *self.extras.values()) if column in table.columns]
        target = f" to {excerpt(self.target)}" if self.target in table.columns else ""
        unused = [c for c in table.columns if c not in (*self.columns, *self.extras.values())]
        return f"{task} from {listing(used)}{target}" + (f"; not used: {listing(unused)}." if unused else ".")


def find_column(table: Table, name: str, flag: str) -> str:
    """The column that a flag means: by its name, in any case or spacing, or by its position."""
    if name in table.columns:
        return name
    if (column := named(table, [fold(name)])) is not None:
        return column
    if name.isdecimal() and int(name) < len(table.columns):
        return table.columns[int(name)]
    if table.format in ("json", "jsonl"):  # a key may first appear in any row
        for _ in table:
            if (column := named(table, [fold(name)])) is not None:
                return column
    close = difflib.get_close_matches(name, table.columns, 1)
    raise AbsentColumn(
        f"{table.name} has no column {name!r}, which --{flag} names. Its columns are {listing(table.columns)}. "
        + (f"Did you mean {excerpt(close[0])}?" if close else "Give one of these, or its position from 0.")
        + table.hint
    )


def named(table: Table, candidates: Iterable[str]) -> str | None:
    return next(iter(all_named(table, candidates)), None)


def all_named(table: Table, candidates: Iterable[str]) -> list[str]:
    return [column for name in candidates for column in table.columns if fold(column) == name]


def content_columns(table: Table) -> list[str]:
    return [column for column in table.columns if fold(column) not in names.METADATA]


def sample(table: Table, column: str) -> list[Any]:
    values = (row.values.get(column) for row in itertools.islice(table, 100))
    return [value for value in values if not (value is None or (isinstance(value, str) and not value))]


def as_list(value: Any) -> list[Any] | None:
    """In a CSV cell, a list is text: JSON, or Python's as pandas writes it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            value = ast.literal_eval(value.strip())
    return value if isinstance(value, list) else None


def holds_lists(table: Table, column: str) -> bool:
    return all(str(value).startswith("[") for value in sample(table, column)[:1])


def holds_conversations(table: Table, text_column: str) -> bool:
    return any(map(_is_conversation, sample(table, find_column(table, text_column, "text_columns"))[:1]))


def holds_documents(table: Table) -> bool:
    """Whether the table is plain text, or has nothing but a column of texts."""
    content = content_columns(table)
    is_one_text = len(content) == 1 and fold(content[0]) in names.TEXTS and not holds_lists(table, content[0])
    return bool(table.documents) or is_one_text


def choose_text_columns(table: Table, stated: Sequence[str], label: str | None = None) -> tuple[str, ...]:
    """Finds the column of the text, or the two columns of a pair of texts."""
    if len(stated) > 2:
        raise UsageError(f"--text_columns takes one column or a pair, not {len(stated)}.")
    if stated:
        return tuple(find_column(table, name, "text_columns") for name in stated)
    for pair in names.TEXT_PAIRS:
        if len(found := all_named(table, pair)) == 2 and label not in found:
            return tuple(found)
    for candidates in (all_named(table, ["text"]), all_named(table, names.TEXTS), content_columns(table)):
        if len(found := [column for column in candidates if column != label]) == 1:
            return tuple(found)
    raise UnclearTask(f"{table.name}: which of {listing(table.columns)} is the text? Give --text_columns.{table.hint}")


def with_query(table: Table, inputs: tuple[str, ...], label: str | None) -> tuple[str, ...]:
    """Puts the query's column before a lone text's, if the table has a query that the text is judged against."""
    query = next((column for column in all_named(table, names.QUERIES) if column not in (*inputs, label)), None)
    if query is None or len(inputs) > 1 or not isinstance(first := next(iter(sample(table, query)), None), str):
        return inputs
    # One word in every row is a filler, such as Sentiment140's NO_QUERY.
    is_filler = " " not in first and all(row.values.get(query) == first for row in table)
    return inputs if is_filler else (query, *inputs)


def choose_label_column(table: Table, stated: str | None, text_columns: Sequence[str]) -> str | None:
    """The label's column, if the flag or the names single one out."""
    if stated is not None:
        return find_column(table, stated, "label_column")
    texts = [find_column(table, name, "text_columns") for name in text_columns]
    for candidates in (all_named(table, names.SURE_LABELS), table.class_names, all_named(table, names.LABELS)):
        if found := [column for column in candidates if column not in texts]:
            return found[0] if len(found) == 1 else None
    return None


def token_schema(table: Table, text_columns: Sequence[str], *, per_token: bool = False) -> Schema | None:
    """The schema of tokenized rows, if these are. With `per_token`, labels are lists and token types unused."""
    if text_columns or (ids := named(table, ["input_ids"])) is None:
        return None
    label = choose_label_column(table, None, ())
    if per_token and not (label and holds_lists(table, label)):
        label = "labels"  # in JSON, a later row may have them
    own = [*names.LOSS_MASKS, "seq_lengths", "position_ids"] if per_token else ["token_type_ids"]
    roles = ["attention_mask", *own]
    return Schema("tokens", (ids,), label, {role: named(table, [role]) or role for role in roles})


def choose_prompt(
    table: Table, stated: str | None = None, text_columns: Sequence[str] = (), *, converses: bool = True
) -> Schema | None:
    """Finds the prompt's column, or with `converses` a conversation's. The schema has no target."""
    extras, usual = prompt_extras(table), named(table, names.PROMPTS)
    if stated is None and not text_columns:  # flags that name the text's column choose the text alone
        extras["media"] = named(table, names.MEDIA) or "images"
    conversation = _conversation_column(table, text_columns) if stated is None and converses else None
    prompt = conversation or (usual if stated is None else find_column(table, stated, "prompt_column"))
    if prompt is None:
        return None
    if prompt == usual and not conversation:  # a column of another name may already hold the context
        contexts = [column for column in all_named(table, names.CONTEXTS) if column != prompt]
        contexts += ["input"] * (fold(prompt) == "instruction")
        extras |= {"context": contexts[0]} if contexts else {}
    extras = {role: column for role, column in extras.items() if column != prompt}  # a prompt may be named `history`
    return Schema("conversations" if conversation else "completions", (prompt,), extras=extras)


def prompt_extras(table: Table) -> dict[str, str]:
    """The optional columns beside a prompt, also absent ones: in JSON, a later row may be the first with one."""
    return {role: named(table, usual) or usual[0] for role, usual in names.PROMPT_EXTRAS.items()}


def _conversation_column(table: Table, text_columns: Sequence[str]) -> str | None:
    if text_columns:
        return find_column(table, text_columns[0], "text_columns")
    if (column := named(table, names.CONVERSATIONS)) is not None:
        return column
    if named(table, names.PROMPTS) is not None and named(table, names.COMPLETIONS) is not None:
        return None
    first = next(iter(table), None)
    found = [column for column, value in (first.values if first else {}).items() if _is_conversation(value)]
    return found[0] if len(found) == 1 else None


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(t, dict) and ("role" in t or "from" in t) for t in value[:1])
