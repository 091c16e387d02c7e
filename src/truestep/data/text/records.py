"""Checks a row's values, and gives them in the form that tokenizing needs."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from truestep.data.columns import Schema, as_list, sample
from truestep.data.example import IGNORED
from truestep.data.readers import names
from truestep.data.readers.json_rows import parse_json
from truestep.data.readers.table import MAX_ROW_CHARACTERS, Row, Table, Tally, excerpt, listing, too_long
from truestep.data.text.messages import Conversation, Message, read_conversation, role_of

EMPTY_TEXT = "kept with an empty text"
_SPEAKER = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt|function_call)["']""", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"<(image|video|audio)>")


@dataclass(frozen=True, slots=True)
class Completion:
    prompt: str
    answer: str
    separator: str | None = None  # by default a newline, if neither side has white space there
    turns: Sequence[Message] = ()  # the same prompt as turns, for a chat template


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
    """Reads a row's input: a text, a pair of texts, or unlabelled tokens."""
    if schema.kind == "tokens":
        return read_tokens(row, schema, tally, labelled=False)
    if not all(map(str.strip, texts := read_texts(row, schema.inputs))):
        tally.add(EMPTY_TEXT, row)
    return texts


def is_blank(row: Row, column: str) -> bool:
    """Whether a cell is empty. A missing key is not, as it is more likely a mistake, which `_value` reports."""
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


def read_cell(row: Row, column: str) -> Any:
    """A cell's value, with turns parsed from JSON text, as a CSV has them. Other JSON stays a text."""
    value = row.values.get(column)
    is_json = isinstance(value, str) and value.lstrip().startswith(("[", "{")) and value.rstrip().endswith(("]", "}"))
    return read_json_cell(row, column, value) if is_json and _SPEAKER.search(str(value)) else value


def with_prompt_as_turns(row: Row, schema: Schema) -> Row:
    """The row, with a list of turns in its prompt's cell if one text cannot hold all that the model is given."""
    if "history" not in schema.extras:
        return row
    prompt, history = read_cell(row, schema.inputs[0]), _history(row, schema)
    if _optional(row, schema, "template_options") not in (None, {}, "{}"):
        raise row.error(
            f"{excerpt(schema.extras['template_options'])} cannot be passed to the chat template. Remove it, and set "
            "its values at the top of a --chat_template, as in {% set enable_thinking = false %}."
        )
    if _optional(row, schema, "media") and _PLACEHOLDER.search(str(prompt)):
        raise row.error("the prompt has images, audio or video, and this job reads only text. Remove the row.")
    has_tools = _optional(row, schema, "tools") not in (None, "[]")
    if schema.kind != "conversations" and not isinstance(prompt, list) and (history or has_tools):
        prompt = prompt_turns(row, schema)[-1:]
    if not isinstance(prompt, list):
        return row
    system = [turn for turn in prompt[:1] if role_of(turn) == "system"]
    return dataclasses.replace(row, values=row.values | {schema.inputs[0]: system + history + prompt[len(system) :]})


def _history(row: Row, schema: Schema) -> list[Any]:
    """The row's earlier turns, which its history gives as turns or as pairs of a question and its answer."""
    if (earlier := as_list(value := _optional(row, schema, "history") or [])) is None:
        earlier = read_json_cell(row, schema.extras["history"], value)
    if not isinstance(earlier, list) or not all(
        isinstance(each, dict) or (isinstance(each, list | tuple) and len(each) == 2) for each in earlier
    ):
        raise row.error(f'the history is {excerpt(value)}. Write it as [["question", "answer"], ...].')
    return [
        turn
        for each in earlier
        for turn in (
            [each]
            if isinstance(each, dict)
            else [{"role": "user", "content": each[0]}, {"role": "assistant", "content": each[1]}]
        )
    ]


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


def prompt_turns(row: Row, schema: Schema) -> list[Message]:
    """A prompt that is a text, as a user's turn after any system turn."""
    extras = {role: column for role, column in schema.extras.items() if role != "system"}
    question = {"role": "user", "content": read_prompt(row, Schema(schema.kind, schema.inputs, extras=extras))}
    if _optional(row, schema, "system") is None:
        return [question]
    return [{"role": "system", "content": _text(row, schema.extras["system"])}, question]


def ends_unanswered(table: Table, column: str) -> bool:
    """Whether a column's conversations all end before their answer."""
    conversations = [as_list(value) for value in sample(table, column)]
    return all(each and role_of(each[-1]) != "assistant" for each in conversations)


def read_exchange(row: Row, schema: Schema, tally: Tally) -> Completion | Conversation:
    row = with_prompt_as_turns(row, schema)
    if schema.target is None:
        conversation = read_prompt(row, schema)
        assert isinstance(conversation, Conversation)
        return conversation
    prompt, answer = _value(row, schema.inputs[0]), _value(row, schema.target)
    if isinstance(answer, list) and len(answer) == 1 and isinstance(answer[0], str):  # as in ChartQA
        row = dataclasses.replace(row, values=row.values | {schema.target: answer[0]})
    if isinstance(prompt, list):
        answer = read_cell(row, schema.target)
        turn = answer if isinstance(answer, dict) else {"role": "assistant", "content": answer}
        reply = answer if isinstance(answer, list) else [turn]
        return _conversation(row, schema, prompt + reply, taught_from=0 if _history(row, schema) else len(prompt))
    completion = Completion(str(read_prompt(row, schema)), _text(row, schema.target), turns=prompt_turns(row, schema))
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
    mask, types, *loss_masks = (
        None if _optional(row, schema, role) is None else _integers(row, schema.extras[role], len(ids))
        for role in ("attention_mask", "token_type_ids", *names.LOSS_MASKS)
    )
    labels = None
    if labelled:
        given = schema.target is not None and row.values.get(schema.target) is not None
        labels = _integers(row, str(schema.target), len(ids)) if given else ids
        for learned in (each for each in loss_masks if each is not None):
            labels = np.where(learned, labels, IGNORED)
    if ids.min() < 0 or (labels is not None and ((labels < 0) & (labels != IGNORED)).any()):
        raise row.error(f"a token id is negative. Only labels may be, as {IGNORED} for no loss.")
    if mask is None or mask.all():
        return Tokens(ids, labels, types)
    if not mask.any():
        raise row.error("the attention mask hides every token. Remove the row.")
    tally.add("with padding removed, where attention_mask is 0", row)
    keep = mask != 0
    return Tokens(ids[keep], None if labels is None else labels[keep], None if types is None else types[keep])


def read_packed_tokens(row: Row, schema: Schema, tally: Tally) -> Iterator[Record]:
    """A row of labelled tokens, or each of the documents that are packed into it."""
    tokens, starts = read_tokens(row, schema, tally, labelled=True), [0]
    assert tokens.labels is not None
    if _optional(row, schema, "seq_lengths") is not None:
        starts = [0, *itertools.accumulate(_integers(row, schema.extras["seq_lengths"]).tolist())]
        if starts.pop() != len(tokens.input_ids):
            raise row.error("seq_lengths do not add up to the number of tokens. Correct them.")
    elif _optional(row, schema, "position_ids") is not None:
        positions = _integers(row, schema.extras["position_ids"])
        if len(positions) == len(tokens.input_ids):  # else the row had padding, and was not packed
            starts += (np.flatnonzero(np.diff(positions) < 0) + 1).tolist()
    if len(starts) > 1:
        tally.add("split into the documents that are packed into it", row)
    for ids, labels in zip(np.split(tokens.input_ids, starts[1:]), np.split(tokens.labels, starts[1:]), strict=True):
        yield Record(row, Tokens(ids, labels, None))


def read_unanswered(row: Row, schema: Schema, tally: Tally) -> tuple[str | Conversation, str | None]:
    """A prompt for the model to complete, and the last answer that was taken off it, if it is a conversation."""
    prompt, answer = read_prompt(with_prompt_as_turns(row, schema), schema), None
    if isinstance(prompt, Conversation) and prompt.messages[-1]["role"] == "assistant":
        tally.add("whose last turn is the assistant's, which is written anew", row)
        kept, answer = prompt.messages[:-1], prompt.messages[-1]["content"]
        prompt = Conversation(kept, prompt.tools, tuple(turn for turn in prompt.taught if turn < len(kept)))
    texts = [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt.messages]
    if not any(map(str.strip, texts)):
        raise row.error("the prompt is empty. Fill it in, or remove it.")
    return prompt, answer
