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
class Lesson:
    segments: list[Segment]
    remarks: list[str] = field(default_factory=list)  # for the tally
    losses: dict[int, str] = field(default_factory=dict)  # by turn, what the template drops of an answer
    # Runs that the first release stored know their data by its labels, so those are kept where they were corrected.
    former: list[Segment] | None = None  # None if it refused the row
    corrections: list[str] = field(default_factory=list)


class ChatFormat:
    def __init__(self, tokenizer: Any) -> None:
        self.template = ChatTemplate(tokenizer)
        self.frame = AnswerFrame(tokenizer, self.template)
        self._former_template = ChatTemplate(tokenizer, self.template.evident_needs)

    @functools.cached_property
    def end_tokens(self) -> list[str]:
        """Those that end an answer or a call, where generation has to stop."""
        if not self.frame.last_token(self.frame.closer) and not self.frame.before_question:
            return [self.frame.end]
        tokens: list[str] = []
        for conversation in (
            Conversation([QUESTION, ANSWER], None, (1,)),
            Conversation([QUESTION, ANSWER, QUESTION, ANSWER], None, (1,)),
            Conversation([QUESTION, CALL, RESULT, ANSWER], TOOLS, (1,)),
        ):
            with contextlib.suppress(TemplateRefusal):  # nothing of that shape is trained on either
                answers = (segment.text for segment in self.lesson(conversation).segments if segment.labelled)
                tokens += map(self.frame.last_token, answers)
        return list(dict.fromkeys(filter(None, tokens)))

    @property
    def end_text(self) -> str:
        """What ends a turn, where that is no token of its own."""
        return "" if self.frame.last_token(self.frame.closer) else self.frame.closer.strip()

    def prompt(self, conversation: Conversation) -> list[Segment]:
        """The text up to where the next answer starts, cut where training cuts it."""
        rendering = Rendering(self.template, self.frame, conversation.messages, conversation.tools, prompt=True)
        answers = self._answers(rendering, conversation.taught, rendering.spans(conversation.taught))
        return _cut(rendering.text, (span for spans in answers.values() for span in spans))

    def lesson(self, conversation: Conversation, with_former: bool = False) -> Lesson:
        """The text in order, with each taught answer and its end token as a labelled segment."""
        messages, taught = conversation.messages, conversation.taught
        rendering = Rendering(self.template, self.frame, messages, conversation.tools)
        found = rendering.spans((conversation.former or conversation).taught)
        answers = self._answers(rendering, taught, found)
        segments = _cut(rendering.text, (span for spans in answers.values() for span in spans))
        lesson = Lesson(self._ended(segments, conversation, self.frame.ending(messages[-1])))
        if self.template.needs_for(messages, conversation.tools) & {Need.CALLS_AS_TEXT, Need.TOOLS_AS_TEXT}:
            lesson.remarks.append("with tool use written as text, as the chat template has none")
        for turn, spans in answers.items():
            written = "".join(rendering.text[span.start : span.end] for span in spans)
            if loss := _loss(messages[turn], written):
                lesson.losses[turn] = loss
            elif _lacks(written, messages[turn]["content"]) and _REWRITTEN not in lesson.remarks:
                lesson.remarks.append(_REWRITTEN)
        if with_former:
            with contextlib.suppress(TemplateRefusal):
                self._add_former(lesson, conversation, rendering, found, answers)
        return lesson

    def _answers(
        self, rendering: Rendering, taught: Iterable[int], found: dict[int, Passage | None]
    ) -> dict[int, list[Passage]]:
        answers, position, messages = {}, 0, rendering.messages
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

    def _ended(self, segments: list[Segment], conversation: Conversation, ending: str) -> list[Segment]:
        if self.frame.closer or conversation.taught[-1:] != (len(conversation.messages) - 1,):
            return segments
        return [*segments[:-2], Segment(segments[-2].text + ending, True)]

    def _add_former(
        self,
        lesson: Lesson,
        conversation: Conversation,
        rendering: Rendering,
        found: dict[int, Passage | None],
        answers: dict[int, list[Passage]],
    ) -> None:
        """The first release took only evident spans, as they were found, and only the template's evident needs."""
        former, template = conversation.former or conversation, self._former_template
        content, text = (former.messages, former.tools), rendering.text
        needs_differ = template.needs_for(*content) != self.template.needs_for(*content)
        if needs_differ or former.messages != conversation.messages:
            rendering = Rendering(template, self.frame, *content)
            found = found if rendering.text == text else rendering.spans(former.taught)
        spans = {turn: span for turn in former.taught if (span := found[turn]) and span.is_evident}
        if len(spans) < len(former.taught):
            return
        lesson.former = self._ended(_cut(rendering.text, spans.values()), former, self.frame.end)
        ends = [(answers[turn][0].end, spans[turn].end) for turn in answers] if rendering.text == text else []
        changes = {
            "turns marked as not to be learned are left out": former.taught != conversation.taught,
            "tools, calls and results are written in full, in the form that the template takes": rendering.text != text,
            "tools' results are not learned": any(now < then for now, then in ends),
            "the token that ends an answer is learned": any(now > then for now, then in ends)
            or (len(former.messages) - 1 in answers and not self.frame.closer and bool(self.frame.before_question)),
        }
        lesson.corrections = [change for change, is_made in changes.items() if is_made]


def _cut(text: str, spans: Iterable[Passage]) -> list[Segment]:
    segments, position = [], 0
    for span in spans:
        segments += [Segment(text[position : span.start], False), Segment(text[span.start : span.end], True)]
        position = span.end
    return [*segments, Segment(text[position:], False)]


def _lacks(written: str, text: str) -> bool:
    return text.strip() not in written and "".join(text.split()) not in "".join(written.split())


def _loss(message: Message, written: str) -> str | None:
    """Some templates drop the reasoning from earlier answers or from all, and some keep only a turn's first call."""
    thoughts = message["content"].rpartition("</think>")[0].rpartition("<think>")[2]
    if _lacks(written, reasoning(message)) or _lacks(written, thoughts):
        return "the reasoning"
    names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    return "a tool call" if any(written.count(name) < names.count(name) for name in names) else None
