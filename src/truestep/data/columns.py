"""Decides the task, and which columns hold what."""

import dataclasses
import difflib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from truestep.config.job import DataSettings, Task
from truestep.data.readers import names
from truestep.data.readers.sources import glue_task
from truestep.data.readers.table import Table, excerpt, fold, listing
from truestep.errors import UsageError

Kind = Literal["labelled", "documents", "completions", "conversations", "tokens"]
_FLAGS = (
    "Give --text_columns and --label_column to classify, --prompt_column and --completion_column for SFT, "
    "or --task causal-lm with --text_columns."
)


class UnclearTask(UsageError):
    """The rows are readable, but their columns do not say what to learn."""


@dataclass(frozen=True)
class Schema:
    task: Task
    kind: Kind
    inputs: tuple[str, ...]  # the text or pair; the prompt's parts; the conversation; or the token ids
    target: str | None = None  # the label, the completion, or the tokens' labels
    extras: dict[str, str] = dataclasses.field(default_factory=dict)  # optional columns, by what they hold

    @property
    def columns(self) -> tuple[str, ...]:
        return self.inputs if self.target is None else (*self.inputs, self.target)

    def describe(self, table: Table) -> str:
        if table.documents:
            return f"{self.task} from plain text."
        used = [column for column in (*self.inputs, *self.extras.values()) if column in table.columns]
        target = f" to {excerpt(self.target)}" if self.target in table.columns else ""
        unused = [c for c in table.columns if c not in (*self.columns, *self.extras.values())]
        return f"{self.task} from {listing(used)}{target}" + (f"; not used: {listing(unused)}." if unused else ".")


def find_column(table: Table, name: str, flag: str) -> str:
    """The column that a flag means: by its name, in any case or spacing, or by its position."""
    if name in table.columns:
        return name
    if (column := _named(table, [fold(name)])) is not None:
        return column
    if name.isdecimal() and int(name) < len(table.columns):
        return table.columns[int(name)]
    if table.format in ("json", "jsonl"):  # a key may first appear in any row
        for _ in table:
            if (column := _named(table, [fold(name)])) is not None:
                return column
    close = difflib.get_close_matches(name, table.columns, 1)
    raise UsageError(
        f"{table.name} has no column {name!r}, which --{flag} names. Its columns are {listing(table.columns)}. "
        + (f"Did you mean {excerpt(close[0])}?" if close else "Give one of these, or its position from 0.")
    )


def _named(table: Table, candidates: Iterable[str]) -> str | None:
    return next(iter(_all_named(table, candidates)), None)


def _all_named(table: Table, candidates: Iterable[str]) -> list[str]:
    return [column for name in candidates for column in table.columns if fold(column) == name]


def _sample(table: Table, column: str) -> list[Any]:
    values = (row.values.get(column) for row in itertools.islice(table, 100))
    return [value for value in values if value not in (None, "")]


def _glue_layout(table: Table, settings: DataSettings) -> list[str]:
    task = glue_task(settings)
    for layout in task.layouts if task else ():
        if len(found := _all_named(table, layout)) == len(layout):
            return found
    return []


def choose_text_columns(table: Table, settings: DataSettings, label: str | None = None) -> tuple[str, ...]:
    """The text, or the pair of texts, that a classifier reads."""
    if len(settings.text_columns) > 2:
        raise UsageError(f"--text_columns takes one column or a pair, not {len(settings.text_columns)}.")
    if settings.text_columns:
        return tuple(find_column(table, name, "text_columns") for name in settings.text_columns)
    if layout := _glue_layout(table, settings):
        return tuple(layout[:-1])
    for pair in names.TEXT_PAIRS:
        if len(found := _all_named(table, pair)) == 2 and label not in found:
            return tuple(found)
    for candidates in (_all_named(table, ["text"]), _all_named(table, names.TEXTS), _content_columns(table)):
        if len(found := [column for column in candidates if column != label]) == 1:
            return tuple(found)
    raise UnclearTask(f"{table.name}: which of {listing(table.columns)} is the text? Give --text_columns.")


def choose_label_column(table: Table, settings: DataSettings) -> str | None:
    """The label's column, if the flags or the names single one out."""
    if settings.label_column is not None:
        return find_column(table, settings.label_column, "label_column")
    if layout := _glue_layout(table, settings):
        return layout[-1]
    texts = [find_column(table, name, "text_columns") for name in settings.text_columns]
    for candidates in (_all_named(table, names.SURE_LABELS), table.class_names, _all_named(table, names.LABELS)):
        if found := [column for column in candidates if column not in texts]:
            return found[0] if len(found) == 1 else None
    return None


def _content_columns(table: Table) -> list[str]:
    return [column for column in table.columns if fold(column) not in names.METADATA]


def _label_by_content(table: Table, settings: DataSettings) -> str | None:
    """Beside the text, the only other column: if that is what was asked for, or its few short values repeat."""
    texts = [find_column(table, name, "text_columns") for name in settings.text_columns]
    others = [column for column in _content_columns(table) if column not in texts]
    if texts and len(others) == 1 and settings.task == "classification":
        return others[0]
    if len(others) != (1 if texts else 2):
        return None
    samples = {column: [fold(str(value)) for value in _sample(table, column)] for column in others}
    repeating = [c for c, v in samples.items() if v and len(set(v)) * 2 <= len(v) and max(map(len, v)) <= 60]
    return repeating[0] if len(repeating) == 1 else None


def choose_prompt(table: Table, settings: DataSettings) -> Schema | None:
    """What a language model is given: a conversation or a prompt. The schema has no target."""
    extras = {role: _named(table, [role]) or role for role in ("system", "tools")}
    if settings.prompt_column is not None:
        return Schema("sft", "completions", (find_column(table, settings.prompt_column, "prompt_column"),))
    if settings.completion_column is None and (conversation := _conversation_column(table, settings)) is not None:
        return Schema("sft", "conversations", (conversation,), extras=extras)
    if (prompt := _named(table, names.PROMPTS)) is None:
        return None
    if fold(prompt) == "instruction":
        extras["context"] = _named(table, names.CONTEXTS) or "input"
    return Schema("sft", "completions", (prompt,), extras=extras)


def _conversation_column(table: Table, settings: DataSettings) -> str | None:
    if settings.text_columns:
        return find_column(table, settings.text_columns[0], "text_columns")
    if (column := _named(table, names.CONVERSATIONS)) is not None:
        return column
    if _named(table, names.PROMPTS) is not None and _named(table, names.COMPLETIONS) is not None:
        return None
    first = next(iter(table), None)
    found = [column for column, value in (first.values if first else {}).items() if _is_conversation(value)]
    return found[0] if len(found) == 1 else None


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(t, dict) and ("role" in t or "from" in t) for t in value[:1])


def choose_schema(table: Table, settings: DataSettings, like: Schema | None = None) -> Schema:
    """`like` is the training data's schema: evaluation has its task and, where it has them, its columns."""
    if like is not None:
        if like.kind == "labelled" and len(found := _all_named(table, map(fold, like.columns))) == len(like.columns):
            return Schema(like.task, like.kind, tuple(found[:-1]), found[-1])
        settings = dataclasses.replace(settings, task=like.task)
    task = _stated_task(settings)
    tokens = _named(table, ["input_ids"])
    flagged = settings.text_columns or settings.prompt_column or settings.completion_column
    if tokens is not None and not flagged and (schema := _token_schema(table, settings, task, tokens)):
        return schema
    task = task or _infer_task(table, settings)
    schema = {"classification": _classification, "causal-lm": _causal_lm, "sft": _sft}[task](table, settings)
    if len(set(schema.columns)) < len(schema.columns):
        raise UsageError(
            f"{table.name}: one column has two roles among {listing(schema.columns)}. Name different ones."
        )
    if like is not None and like.kind == "labelled" and len(schema.inputs) != len(like.inputs):
        raise UsageError(
            f"{table.name} has the texts {listing(schema.inputs)}, but training has {listing(like.inputs)}. "
            "Give both files the same columns."
        )
    return schema


def _stated_task(settings: DataSettings) -> Task | None:
    implied: dict[str, Task] = {
        "label_column": "classification",
        "task_name": "classification",
        "regression": "classification",
        "prompt_column": "sft",
        "completion_column": "sft",
    }
    task, because = settings.task, f"--task {settings.task}"
    for flag, its_task in implied.items():
        if getattr(settings, flag) is not None:
            if task not in (None, its_task):
                raise UsageError(f"--{flag} is for {its_task}, and does not go with {because}. Drop one of them.")
            task, because = its_task, because if task else f"--{flag}"
    if settings.text_columns and (settings.prompt_column or settings.completion_column):
        raise UsageError("--text_columns does not go with --prompt_column or --completion_column. Drop one of them.")
    if len(settings.text_columns) > 1 and task in ("sft", "causal-lm"):
        raise UsageError(f"{because} reads one of --text_columns, not a pair. {_FLAGS}")
    return task


def _token_schema(table: Table, settings: DataSettings, task: Task | None, tokens: str) -> Schema | None:
    label = choose_label_column(table, settings)
    per_token = label is not None and all(str(value).startswith("[") for value in _sample(table, label)[:1])
    extras = {name: _named(table, [name]) or name for name in ("attention_mask", "token_type_ids")}
    if task == "classification" or (task is None and label is not None and not per_token):
        return Schema("classification", "tokens", (tokens,), label, extras) if label else None
    extras.pop("token_type_ids")
    labels = label if per_token else None
    return Schema(task or ("sft" if labels else "causal-lm"), "tokens", (tokens,), labels or "labels", extras)


def _infer_task(table: Table, settings: DataSettings) -> Task:
    if table.documents:
        return "causal-lm"
    if settings.text_columns:
        text = find_column(table, settings.text_columns[0], "text_columns")
        if any(map(_is_conversation, _sample(table, text)[:1])):
            return "sft"
    else:
        prompt = choose_prompt(table, settings)
        if prompt and (prompt.kind == "conversations" or _named(table, names.COMPLETIONS)):
            if (label := _named(table, names.SURE_LABELS)) is None:
                return "sft"
            raise UnclearTask(f"{table.name} has both answers and a column {excerpt(label)}. Give --task. {_FLAGS}")
    if len(settings.text_columns) > 1 or _named(table, names.LABELS) or table.class_names:
        return "classification"
    if len(_content_columns(table)) == 1:
        return "causal-lm"
    if _label_by_content(table, settings):
        return "classification"
    raise UnclearTask(f"{table.name}: the columns {listing(table.columns)} do not settle the task. {_FLAGS}")


def _classification(table: Table, settings: DataSettings) -> Schema:
    label = choose_label_column(table, settings) or _label_by_content(table, settings)
    if label is None:
        raise UnclearTask(f"{table.name}: which of {listing(table.columns)} is the label? Give --label_column.")
    return Schema("classification", "labelled", choose_text_columns(table, settings, label), label)


def _causal_lm(table: Table, settings: DataSettings) -> Schema:
    texts = choose_text_columns(table, settings)
    if len(texts) > 1:
        raise UnclearTask(f"{table.name}: which of {listing(texts)} is the text? Give --text_columns.")
    return Schema("causal-lm", "documents", texts)


def _sft(table: Table, settings: DataSettings) -> Schema:
    schema = choose_prompt(table, settings)
    if schema is not None and schema.kind == "conversations":
        return schema
    completion = _named(table, names.COMPLETIONS)
    if settings.completion_column is not None:
        completion = find_column(table, settings.completion_column, "completion_column")
    if schema is None or completion is None:
        raise UnclearTask(
            f"{table.name}: no conversation, or prompt and completion, among the columns {listing(table.columns)}. "
            "Give --prompt_column and --completion_column, or --text_columns for a column of conversations."
        )
    return dataclasses.replace(schema, target=completion)
