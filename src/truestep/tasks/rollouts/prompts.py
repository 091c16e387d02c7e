"""A row as a prompt's tokens, which carry the row with them for the reward functions."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from truestep.data.columns import Schema
from truestep.data.example import IGNORED, Example
from truestep.data.readers.table import Row, Tally
from truestep.data.text.encode import Encoder, check_vocabulary
from truestep.data.text.messages import Conversation, Message
from truestep.data.text.prompts import SEPARATOR
from truestep.data.text.records import Record, prompt_turns, read_unanswered
from truestep.data.text.template import ANSWER, CALL, RESULT, TemplateRefusal
from truestep.data.text.tokens import end_token


class Prompt(NamedTuple):
    content: str | Conversation
    turns: Sequence[Message]  # a text as turns, for a chat template
    answer: str | None  # a conversation's own last answer


def read_row(row: Row, schema: Schema, tally: Tally) -> Prompt:
    content, answer = read_unanswered(row, schema, tally)
    return Prompt(content, prompt_turns(row, schema) if isinstance(content, str) else content.messages, answer)


def prompt_example(ids: list[int], prompt: str | list[Message], columns: dict[str, Any], number: int) -> Example:
    kept = np.frombuffer(json.dumps([prompt, columns], default=str).encode(), np.uint8)
    # An integer target would be taken for a class, by which rows are held out.
    return Example(np.asarray(ids), np.full(len(ids), IGNORED), target=float(number), extras={"row": kept})


def row_of(example: Example) -> tuple[str | list[Message], dict[str, Any]]:
    """The example's prompt, as a text or as turns, and its row's columns."""
    prompt, columns = json.loads(example.extras["row"].tobytes())
    return prompt, columns


class PromptEncoder(Encoder):
    def prompts_of(
        self, records: Iterable[Record], columns: Sequence[str], tools: list[Any] | None, room: int
    ) -> Iterator[Example]:
        """A prompt is never cut, as its end is what the model answers. `room` is wanted for the completion."""
        for record in records:
            row, (content, turns, answer) = record.row, record.content
            if tools:
                content = dataclasses.replace(content, tools=tools) if isinstance(content, Conversation) else None
                content = content or Conversation(self.prompts.as_turns(turns) or list(turns), tools)
            ids = self._ids(row, content, turns)
            if len(ids) >= self.max_length:
                raise row.error(
                    f"the prompt has {len(ids):,} tokens, which leaves no room for a completion within "
                    f"{self.max_length:,}. Shorten it, or raise --max_seq_length if the model has the positions."
                )
            if len(ids) + room > self.max_length:
                self.count(f"with room for fewer than {room:,} new tokens within {self.max_length:,}", row)
            self._measure(record, len(ids))
            check_vocabulary(row, max(ids), self._vocab_size)
            self.unknown.see(row, ids, " ".join(turn["content"] for turn in turns))
            values = dict.fromkeys(columns) | row.values
            if answer is not None:
                values.setdefault("answer", answer)
            yield prompt_example(ids, content if isinstance(content, str) else content.messages, values, record.target)

    def _ids(self, row: Row, content: str | Conversation, turns: Sequence[Message]) -> list[int]:
        if isinstance(content, str) and (as_turns := self.prompts.as_turns(turns)):
            content = Conversation(as_turns)
        if isinstance(content, str):
            self._has_bare_prompts = self._has_bare_prompts or not self.prompts.spells_template(turns)
            self._end_tokens[end_token(self.tokenizer)] = None
            return self.prompts.prompt_ids(content, self.tokenizer.init_kwargs.get(SEPARATOR, ""))
        chat, self.has_conversations = self.prompts.chat, True
        whole = [*content.messages, *([CALL, RESULT] if content.tools else []), ANSWER]
        self._adapts_template = self._adapts_template or chat.template.adapts(whole, content.tools)
        self._end_tokens |= dict.fromkeys(chat.end_tokens)
        try:
            return self.prompts.prompt_ids(content)
        except TemplateRefusal as refusal:
            raise row.error(str(refusal)) from None
