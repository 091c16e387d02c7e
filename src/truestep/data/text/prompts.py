"""Prompts and conversations as tokens: one definition for training and for generation."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from truestep.data.example import IGNORED
from truestep.data.text.chat import ChatFormat, LabelledText
from truestep.data.text.messages import Conversation, Message
from truestep.data.text.records import Completion
from truestep.data.text.tokens import Segment, end_token, start_ids, tokenize_segments

SEPARATOR = "truestep_prompt_separator"  # in the tokenizer's config: what training put after a prompt that is a text


def separator_of(prompt: str, answers: Sequence[str]) -> str:
    """What comes between a prompt and each of its answers."""
    is_parted = not prompt or prompt[-1].isspace() or (answers and all(answer[:1].isspace() for answer in answers))
    return "" if is_parted else "\n"


class PromptFormat:
    def __init__(self, tokenizer: Any, use_chat_template: bool | None = False) -> None:
        """`use_chat_template` is for prompts that are texts. None uses it if the tokenizer has one."""
        self._tokenizer = tokenizer
        self.uses_template = bool(tokenizer.chat_template) if use_chat_template is None else use_chat_template
        self._start = start_ids(tokenizer)
        self.always_starts = (
            False  # a processor adds the start token that its chat template leaves out, as LLaVA's does
        )

    @functools.cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self._tokenizer)

    def as_turns(self, turns: Sequence[Message]) -> list[Message] | None:
        """What the chat template gets for a prompt that is a text. None if the text is used as it is written."""
        if not (self.uses_template and turns and turns[-1]["content"].strip()) or self.spells_template(turns):
            return None
        if len(turns) > 1 and not self.chat.template.has_system_turns:
            return [turns[-1] | {"content": "\n\n".join(turn["content"] for turn in turns)}]
        return list(turns)

    def spells_template(self, turns: Sequence[Message]) -> bool:
        return self.uses_template and any(self.chat.frame.is_spelt_in(turn["content"]) for turn in turns)

    def exchange(self, content: Completion | Conversation) -> Completion | Conversation:
        """A completion becomes a conversation if its prompt goes through the chat template."""
        if isinstance(content, Conversation) or (turns := self.as_turns(content.turns)) is None:
            return content
        answer = {"role": "assistant", "content": content.answer.removesuffix(end_token(self._tokenizer))}
        return Conversation([*turns, answer], taught=(len(turns),))

    def prompt_ids(self, prompt: str | Conversation, separator: str = "\n") -> list[int]:
        """The tokens that training puts before an answer.

        `separator` follows a prompt that does not end in white space. Pass "" to continue a text, or where the
        training data's completions began with white space.
        """
        return next(self.encode([self.prompt_text(prompt, separator)], [isinstance(prompt, str)]))[0]

    def prompt_text(self, prompt: str | Conversation, separator: str) -> list[Segment]:
        if isinstance(prompt, Conversation):
            return self.chat.prompt(prompt)
        return [Segment(prompt if not prompt or prompt[-1].isspace() else prompt + separator, False)]

    def labelled(self, content: Completion | Conversation) -> LabelledText:
        if isinstance(content, Conversation):
            return self.chat.labelled(content)
        prompt, answer, end = content.prompt, content.answer, end_token(self._tokenizer)
        prompt += separator_of(prompt, [answer]) if content.separator is None else content.separator
        segments = [Segment(prompt, False), Segment(answer.removesuffix(end) + end, True)]
        return LabelledText(segments)

    def encode(
        self, texts: Sequence[Sequence[Segment]], needs_start: Sequence[bool]
    ) -> Iterator[tuple[list[int], list[int]]]:
        """Each text's ids and labels. A chat template writes its own start token."""
        for segments, pieces, start in zip(texts, tokenize_segments(self._tokenizer, texts), needs_start, strict=True):
            ids = list(itertools.chain.from_iterable(pieces))
            labels: list[int] = []
            for segment, piece in zip(segments, pieces, strict=True):
                labels += piece if segment.labelled else [IGNORED] * len(piece)
            opening = self._start if (start or self.always_starts) and ids[: len(self._start)] != self._start else []
            yield opening + ids, [IGNORED] * len(opening) + labels
