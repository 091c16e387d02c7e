"""Finds a table's prompt and its two answers, in any of their usual spellings."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from truestep.data import columns
from truestep.data.columns import Schema, UnclearTask
from truestep.data.readers import names
from truestep.data.readers.table import Row, Table, Tally, excerpt, listing
from truestep.data.text.frame import shared_start
from truestep.data.text.messages import Conversation, role_of
from truestep.data.text.prompts import separator_of
from truestep.data.text.records import (
    Completion,
    prompt_turns,
    read_cell,
    read_prompt,
    read_texts,
    with_prompt_as_turns,
)

PAIRS = "pairs"  # a schema's kind. Its inputs are the prompt if there is one, the chosen and the rejected answer
IDENTICAL = "whose two answers are the same, so that neither can be preferred"
Pair = tuple[Completion, Completion] | tuple[Conversation, Conversation]
Turns = list[Any]

_LAST_WORD = re.compile(r" ?\w{0,20}\Z")


def holds_pairs(table: Table) -> bool:
    """Whether the table has preference pairs. A column `rejected` may also be a yes or no beside a text."""
    if (rejected := columns.named(table, names.REJECTED)) is None:
        return False
    values = columns.sample(table, rejected)
    if columns.named(table, names.CHOSEN):
        return not values or not all(str(value).lower() in ("true", "false", "0", "1") for value in values)
    return any(" " in str(value) for value in values)


def pair_schema(
    table: Table,
    texts: Sequence[str] = (),
    prompt_column: str | None = None,
    chosen_column: str | None = None,
    rejected_column: str | None = None,
) -> Schema:
    chosen, rejected = (
        columns.named(table, usual) if stated is None else columns.find_column(table, stated, flag)
        for flag, stated, usual in (
            ("chosen_column", chosen_column, names.CHOSEN),
            ("rejected_column", rejected_column, names.REJECTED),
        )
    )
    prompt = columns.choose_prompt(table, prompt_column, texts) or Schema(PAIRS, ())
    inputs = [column for column in prompt.inputs if prompt_column or column not in (chosen, rejected)]
    if chosen is None and prompt.kind == "conversations" and inputs:  # ms-swift's ends with the chosen answer
        chosen = inputs.pop()
    chosen = chosen or columns.named(table, names.COMPLETIONS)
    if chosen is None or rejected is None:
        raise UnclearTask(
            f"{table.name}: no chosen and rejected answer among the columns {listing(table.columns)}. "
            "Give --chosen_column and --rejected_column."
        )
    extras = prompt.extras or columns.prompt_extras(table)
    return Schema(PAIRS, (*inputs, chosen, rejected), extras=extras)


def read_pair(row: Row, schema: Schema, tally: Tally) -> Pair:
    """Reads a row as two exchanges, each with the prompt. The chosen answer's comes first."""
    prompt_column = schema.inputs[0] if len(schema.inputs) == 3 else None
    prompt = read_cell(row, prompt_column) if prompt_column else None
    if isinstance(prompt, dict) and "messages" in prompt:  # OpenAI's format for preferences
        unpacked = {schema.inputs[0]: prompt["messages"], schema.extras["tools"]: prompt.get("tools")}
        row = dataclasses.replace(row, values=row.values | unpacked)
    row = with_prompt_as_turns(row, schema) if prompt_column else row
    is_chat = any(_turns(row, column) is not None for column in schema.inputs)
    pair: Any = _conversations(row, schema, prompt_column, tally) if is_chat else _texts(row, schema, prompt_column)
    if pair[0] == pair[1]:
        tally.add(IDENTICAL, row)
    elif any(map(_is_empty, pair)):
        tally.add("kept with an empty answer", row)
    return pair


def _is_empty(exchange: Completion | Conversation) -> bool:
    if isinstance(exchange, Completion):
        return not exchange.answer.strip()
    turns = [exchange.messages[turn] for turn in exchange.taught]
    return not any(turn["content"].strip() or "tool_calls" in turn for turn in turns)


def _texts(row: Row, schema: Schema, prompt_column: str | None) -> Pair:
    chosen, rejected = read_texts(row, schema.inputs[-2:])
    if prompt_column is None:  # the prompt is their common start, up to the word in which they part
        prompt, separator = shared_start(chosen, rejected), ""
        prompt = prompt[:-21] + _LAST_WORD.sub("", prompt[-21:])
        chosen, rejected, turns = chosen[len(prompt) :], rejected[len(prompt) :], []
    else:
        own = Schema("completions", (prompt_column,), extras=schema.extras)
        prompt, turns = str(read_prompt(row, own)), prompt_turns(row, own)
        separator = separator_of(prompt, [answer for answer in (chosen, rejected) if answer])
    return Completion(prompt, chosen, separator, turns), Completion(prompt, rejected, separator, turns)


def _turns(row: Row, column: str) -> Turns | None:
    """A cell's turns, or None if it holds a plain text."""
    value = read_cell(row, column)
    return value if isinstance(value, list) else [value] if isinstance(value, dict) else None


def _conversations(row: Row, schema: Schema, prompt_column: str | None, tally: Tally) -> Pair:
    def read(turns: Turns) -> Any:
        whole = dataclasses.replace(row, values=row.values | {PAIRS: turns})
        return read_prompt(whole, Schema("conversations", (PAIRS,), extras=schema.extras))

    def answer(column: str) -> Turns:
        turns = _turns(row, column)
        return [{"role": "assistant", "content": read_texts(row, (column,))[0]}] if turns is None else turns

    def is_whole(turns: Turns) -> bool:
        """Whether the turns are a whole conversation, and not only what follows the prompt."""
        is_asked = bool(turns) and role_of(turns[0]) in ("system", "user")
        return is_asked and not (prompt and all(role_of(turn) == "system" for turn in prompt) and prompt[0] != turns[0])

    prompt = _turns(row, prompt_column) if prompt_column else None
    chosen, rejected = map(answer, schema.inputs[-2:])
    if is_whole(chosen) and is_whole(rejected):
        both = read(chosen), read(rejected)
        start = _parting(*both)
        if both[0].messages[start]["role"] != "assistant" and both[0].messages[start] != both[1].messages[start]:
            tally.add("whose two conversations differ before their answers", row)
    else:
        if is_whole(chosen):
            prompt, chosen = chosen[:-1], chosen[-1:]
        elif prompt is None and prompt_column:
            prompt = prompt_turns(row, Schema("completions", (prompt_column,), extras=schema.extras))[-1:]
        elif prompt and role_of(prompt[-1]) == "assistant" and read(prompt) == read(prompt[:-1] + chosen):
            prompt = prompt[:-1]  # the conversation holds the chosen answer too
        if not prompt:
            raise row.error("the answers have no prompt. Fill it in, or name its column with --prompt_column.")
        both = read(prompt + chosen), read(prompt + rejected)
        start = len(both[0].messages) - len(chosen)
    pair: Any = tuple(
        Conversation(each.messages, each.tools, tuple(t for t in each.taught if t >= start)) for each in both
    )
    for column, each in zip(schema.inputs[-2:], pair, strict=True):
        if not each.taught:
            raise row.error(f"{excerpt(column)} has no assistant's turn to learn. Fill it in, or remove the row.")
    return pair


def _parting(first: Conversation, second: Conversation) -> int:
    """The first turn in which they differ, or else the last answer that both have."""
    last = min(max(each.taught, default=0) for each in (first, second))
    return next((turn for turn in range(last) if first.messages[turn] != second.messages[turn]), last)
