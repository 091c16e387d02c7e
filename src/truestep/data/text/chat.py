"""A conversation as text, in segments that are learned or not."""

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from truestep.data.text.answers import Passage, Rendering
from truestep.data.text.frame import AnswerFrame
from truestep.data.text.messages import Conversation, Message, reasoning
from truestep.data.text.preamble import Need
from truestep.data.text.template import ANSWER, CALL, QUESTION, RESULT, TOOLS, ChatTemplate, TemplateRefusal
from truestep.data.text.tokens import Segment

_REWRITTEN = "with an answer that the chat template shortens or rewrites"


@dataclass
class LabelledText:
    segments: list[Segment]
    remarks: list[str] = field(default_factory=list)  # for the tally
    losses: dict[int, str] = field(default_factory=dict)  # by turn, what the template drops of an answer


class ChatFormat:
    def __init__(self, tokenizer: Any) -> None:
        self.template = ChatTemplate(tokenizer)
        self.frame = AnswerFrame(tokenizer, self.template)

    @functools.cached_property
    def end_tokens(self) -> list[str]:
        """The tokens that end an answer or a tool call, at which generation has to stop."""
        if not self.frame.last_token(self.frame.closer) and not self.frame.before_question:
            return [self.frame.end]
        tokens: list[str] = []
        for conversation in (
            Conversation([QUESTION, ANSWER], None, (1,)),
            Conversation([QUESTION, ANSWER, QUESTION, ANSWER], None, (1,)),
            Conversation([QUESTION, CALL, RESULT, ANSWER], TOOLS, (1,)),
        ):
            with contextlib.suppress(TemplateRefusal):  # nothing of that shape is trained on either
                answers = (segment.text for segment in self.labelled(conversation).segments if segment.labelled)
                tokens += map(self.frame.last_token, answers)
        return list(dict.fromkeys(filter(None, tokens)))

    @property
    def end_text(self) -> str:
        """The text that ends a turn, if the template has no token for that."""
        return "" if self.frame.last_token(self.frame.closer) else self.frame.closer.strip()

    def prompt(self, conversation: Conversation) -> list[Segment]:
        """The text up to where the next answer starts, cut where training cuts it."""
        rendering = Rendering(self.template, self.frame, conversation.messages, conversation.tools, prompt=True)
        answers = self._answers(rendering, conversation.taught)
        return segments_of(rendering.text, (span for spans in answers.values() for span in spans))

    def labelled(self, conversation: Conversation) -> LabelledText:
        """The text in order, with each taught answer and its end token as a labelled segment."""
        messages, taught = conversation.messages, conversation.taught
        rendering = Rendering(self.template, self.frame, messages, conversation.tools)
        answers = self._answers(rendering, taught)
        segments = segments_of(rendering.text, (span for spans in answers.values() for span in spans))
        labelled = LabelledText(self.with_ending(segments, conversation, self.frame.ending(messages[-1])))
        if self.template.needs_for(messages, conversation.tools) & {Need.CALLS_AS_TEXT, Need.TOOLS_AS_TEXT}:
            labelled.remarks.append("with tool use written as text, as the chat template has none")
        for turn, spans in answers.items():
            written = "".join(rendering.text[span.start : span.end] for span in spans)
            if loss := _loss(messages[turn], written):
                labelled.losses[turn] = loss
            elif _lacks(written, messages[turn]["content"]) and _REWRITTEN not in labelled.remarks:
                labelled.remarks.append(_REWRITTEN)
        return labelled

    def _answers(self, rendering: Rendering, taught: tuple[int, ...]) -> dict[int, list[Passage]]:
        answers, position, messages, found = {}, 0, rendering.messages, rendering.spans(taught)
        for turn in taught:
            spans = [span] if (span := found[turn]) else []
            has_result = turn + 1 < len(messages) and messages[turn + 1]["role"] == "tool"
            if has_result and "tool_calls" in messages[turn] and self.frame.after_inner_result is not None:
                spans = rendering.around_results(turn, span)
            if not spans or not position <= spans[0].start <= spans[0].end:
                raise TemplateRefusal(
                    f"turn {turn + 1} cannot be told from its surroundings in what the tokenizer's chat template "
                    "writes. Give the row as a prompt and a completion, or as input_ids and labels."
                )
            answers[turn] = [Passage(span.start, self.frame.closed(rendering.text, span.end)) for span in spans]
            position = answers[turn][-1].end
        return answers

    def with_ending(self, segments: list[Segment], conversation: Conversation, ending: str) -> list[Segment]:
        if self.frame.closer or conversation.taught[-1:] != (len(conversation.messages) - 1,):
            return segments
        return [*segments[:-2], Segment(segments[-2].text + ending, True)]


def segments_of(text: str, spans: Iterable[Passage]) -> list[Segment]:
    segments, position = [], 0
    for span in spans:
        segments += [Segment(text[position : span.start], False), Segment(text[span.start : span.end], True)]
        position = span.end
    return [*segments, Segment(text[position:], False)]


def _lacks(written: str, text: str) -> bool:
    return text.strip() not in written and "".join(text.split()) not in "".join(written.split())


def _loss(message: Message, written: str) -> str | None:
    """Names what the template has dropped of an answer, if anything: its reasoning, or a tool call."""
    thoughts = message["content"].rpartition("</think>")[0].rpartition("<think>")[2]
    if _lacks(written, reasoning(message)) or _lacks(written, thoughts):
        return "the reasoning"
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    return "a tool call" if any(written.count(name) < names.count(name) for name in names) else None
