"""Checks a row's values, and gives them in the form that tokenizing needs."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from truestep.data.columns import Schema
from truestep.data.example import IGNORED
from truestep.data.readers.json_rows import parse_json
from truestep.data.readers.table import MAX_ROW_CHARACTERS, Row, Tally, excerpt, listing, too_long
from truestep.data.text.messages import Conversation, read_conversation

EMPTY_TEXT = "kept with an empty text"


@dataclass(frozen=True, slots=True)
class Completion:
    prompt: str
    answer: str
    separator: str | None = None  # by default a newline, if neither side has white space there


@dataclass(frozen=True, slots=True)
class Tokens:
    input_ids: np.ndarray
    labels: np.ndarray | None
    token_type_ids: np.ndarray | None


@dataclass(slots=True)
class Record:
    row: Row
    content: Any  # a tuple of texts, a Completion, a Conversation or Tokens
    target: Any = None


def read_input(row: Row, schema: Schema, tally: Tally) -> tuple[str, ...] | Tokens:
    """A text, a pair of texts, or unlabelled tokens."""
    if schema.kind == "tokens":
        return read_tokens(row, schema, tally, labelled=False)
    if not all(map(str.strip, texts := read_texts(row, schema.inputs))):
        tally.add(EMPTY_TEXT, row)
    return texts


def is_blank(row: Row, column: str) -> bool:
    """A missing key is more likely a mistake, which `_value` reports."""
    return column in row.values and not str("" if row.values[column] is None else row.values[column]).strip()


def read_texts(row: Row, columns: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(_text(row, column) for column in columns)


def _value(row: Row, column: str) -> Any:
    value = row.values.get(column)
    if value is None or (isinstance(value, float) and value != value):
        state = "null" if column in row.values else f"missing (the row has {listing(row.values)})"
        raise row.error(f"{excerpt(column)} is {state}. Fill it in, or remove the row.")
    return value


def _text(row: Row, column: str) -> str:
    value = _value(row, column)
    if isinstance(value, list | dict | bytes):
        raise row.error(f"{excerpt(column)} holds {excerpt(value)}, not text. Correct it, or name another column.")
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    _check_text(row, text)
    return text


def _check_text(row: Row, text: str) -> None:
    if len(text) > MAX_ROW_CHARACTERS:
        raise too_long(row.file, row.line, "Split it.")
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise row.error(f"{text[error.start]!r} is half of a character, such as a cut emoji. Remove it.") from None


def _optional(row: Row, schema: Schema, role: str) -> Any:
    value = row.values.get(schema.extras[role]) if role in schema.extras else None
    return None if value in ("", []) or (isinstance(value, float) and value != value) else value


def read_json_cell(row: Row, column: str, value: Any) -> Any:
    """Lists and objects arrive as JSON text in a CSV cell."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise row.error(f"{excerpt(column)} holds {excerpt(value)}, not a JSON list. Write it as one.") from None


def _conversation(row: Row, schema: Schema, turns: Any, taught_from: int = 0) -> Conversation:
    system = None if _optional(row, schema, "system") is None else _text(row, schema.extras["system"])
    tools = read_json_cell(row, "tools", _optional(row, schema, "tools"))
    conversation = read_conversation(row, turns, system, tools, taught_from)
    _check_text(row, json.dumps([conversation.messages, conversation.tools], ensure_ascii=False, default=str))
    return conversation


def read_prompt(row: Row, schema: Schema) -> str | Conversation:
    """What a language model is given, under a schema from `choose_prompt`."""
    column = schema.inputs[0]
    if schema.kind == "conversations" or isinstance(row.values.get(column), list):
        return _conversation(row, schema, read_json_cell(row, column, _value(row, column)))
    system, context = (
        [schema.extras[role]] if _optional(row, schema, role) is not None else [] for role in ("system", "context")
    )
    return "\n\n".join(read_texts(row, (*system, column, *context)))


def read_exchange(row: Row, schema: Schema, tally: Tally) -> Completion | Conversation:
    if schema.target is None:
        conversation = read_prompt(row, schema)
        assert isinstance(conversation, Conversation)
        return conversation
    prompt, answer = _value(row, schema.inputs[0]), _value(row, schema.target)
    if isinstance(prompt, list):
        turn = answer if isinstance(answer, dict) else {"role": "assistant", "content": answer}
        reply = answer if isinstance(answer, list) else [turn]
        return _conversation(row, schema, prompt + reply, taught_from=len(prompt))
    completion = Completion(str(read_prompt(row, schema)), _text(row, schema.target))
    if not completion.prompt.strip() or not completion.answer.strip():
        tally.add("kept with an empty prompt or completion", row)
    return completion


def _integers(row: Row, column: str, length: int | None = None) -> np.ndarray:
    values = read_json_cell(row, column, _value(row, column))
    if not isinstance(values, list) or not values or not all(type(v) is int and abs(v) < 2**31 for v in values):
        raise row.error(f"{excerpt(column)} holds {excerpt(values)}. It must be a list of one or more integers.")
    if length not in (None, len(values)):
        raise row.error(f"{excerpt(column)} has {len(values)} values for {length} tokens. Give one for each token.")
    return np.array(values, dtype=np.int32)


def read_tokens(row: Row, schema: Schema, tally: Tally, *, labelled: bool) -> Tokens:
    ids = _integers(row, schema.inputs[0])
    mask, types = (
        None if _optional(row, schema, role) is None else _integers(row, schema.extras[role], len(ids))
        for role in ("attention_mask", "token_type_ids")
    )
    labels = None
    if labelled:
        given = schema.target is not None and row.values.get(schema.target) is not None
        labels = _integers(row, str(schema.target), len(ids)) if given else ids
    if ids.min() < 0 or (labels is not None and ((labels < 0) & (labels != IGNORED)).any()):
        raise row.error(f"a token id is negative. Only labels may be, as {IGNORED} for no loss.")
    if mask is None or mask.all():
        return Tokens(ids, labels, types)
    if not mask.any():
        raise row.error("the attention mask hides every token. Remove the row.")
    tally.add("with padding removed, where attention_mask is 0", row)
    keep = mask != 0
    return Tokens(ids[keep], None if labels is None else labels[keep], None if types is None else types[keep])
