"""Finds the answers in a rendered conversation. It needs no generation markers in the template."""

import collections
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from truestep.data.text.frame import MARK, MARKED, AnswerFrame, shared_start
from truestep.data.text.messages import Message, reasoning, without_reasoning
from truestep.data.text.template import QUESTION, ChatTemplate, Tools


class Passage(NamedTuple):
    start: int
    end: int
    is_evident: bool = True  # all the text around it was as expected


class Rendering:
    """An answer is what changes in the text when its turn is replaced by a mark."""

    def __init__(
        self, template: ChatTemplate, frame: AnswerFrame, messages: list[Message], tools: Tools, prompt: bool = False
    ) -> None:
        self._template, self._frame, self._tools, self._prompt = template, frame, tools, prompt
        self.messages, self.text = messages, template.render_whole(messages, tools, prompt)
        self._closer = re.compile(rf"\s*{re.escape(frame.end)}|{re.escape(frame.closer)}")

    def spans(self, turns: Iterable[int]) -> dict[int, Passage | None]:
        """Finds each turn's answer. Turns of one shape are found together, or this would take quadratic time."""
        asked = max((index for index, message in enumerate(self.messages) if message["role"] == "user"), default=0)
        shapes = collections.defaultdict(list)
        for turn in turns:
            message = self.messages[turn]
            content = message["content"]
            neighbours = [other["role"] for other in self.messages[max(turn - 1, 0) : turn + 2]]
            traits = "tool_calls" in message, bool(content.strip()), bool(reasoning(message)), "</think>" in content
            shapes[turn > asked, *neighbours, *traits].append(turn)
        return {turn: span for group in shapes.values() for turn, span in zip(group, self._alike(group), strict=True)}

    def _alike(self, turns: list[int]) -> list[Passage | None]:
        """Finds turns of one shape at once, by a way that agrees with `_one` on the first and the last."""
        if len(turns) <= 2:
            return list(map(self._one, turns))
        first, last = self._one(turns[0]), self._one(turns[-1])
        for step in (1, 2):  # answers with nothing between them are marked by turns
            marked = sorted(span for start in range(step) for span in self._by_marks(turns[start::step]))
            if len(marked) == len(turns) and (marked[0], marked[-1]) == (first, last):
                return list(marked)
        if all(turn in self.calls for turn in turns):
            is_evident = bool(first and first.is_evident and last and last.is_evident)
            # After a result, the model may write what a question's prompt would hold.
            early = self.calls[turns[0]].start - first.start if first and is_evident else 0
            calls = [Passage(self.calls[turn].start - early, self.calls[turn].end, is_evident) for turn in turns]
            if not is_evident or (calls[0], calls[-1]) == (first, last):
                return list(calls)
        return [first, *map(self._one, turns[1:-1]), last]

    def _one(self, turn: int) -> Passage | None:
        marked = next(iter(self._by_marks([turn])), None)
        if marked and marked.is_evident:
            return marked
        return self._by_prefix(turn) or marked or self.calls.get(turn)

    def _by_marks(self, turns: list[int]) -> list[Passage]:
        """Finds answers by marks in their place. Empty if the template refuses that, or changes other text."""
        chosen, frame, text = set(turns), self._frame, self.text
        marked = [MARKED if index in chosen else message for index, message in enumerate(self.messages)]
        first, *others = self._template.attempt(marked, self._tools, self._prompt).split(MARK)
        if len(others) != len(turns):
            return []
        *gaps, last = first, *(gap[closer.end() if (closer := self._closer.match(gap)) else 0 :] for gap in others)
        firm = [gap[: max(len(gap) - max(frame.loose, len(frame.lead)), 0)] for gap in gaps]
        if not (places := _places(text, [*firm, last])):
            return []
        spans = []
        for gap, known, place, end in zip(gaps, firm, places, places[1:], strict=False):
            if text.startswith(before := gap.removesuffix(frame.lead), place):
                spans.append(Passage(place + len(before), end))
            else:
                at = place + len(known)
                spans.append(Passage(at + _agreeing(gap[len(known) :], text[at : place + len(gap)]), end, False))
        return spans

    def _by_prefix(self, turn: int) -> Passage | None:
        before = self._template.attempt(self.messages[:turn], self._tools, prompt=True)
        through = self._template.attempt(self.messages[: turn + 1], self._tools)
        fits = before and through.startswith(before) and self.text.startswith(through)
        return Passage(len(before), len(through.rstrip())) if fits else None

    @functools.cached_property
    def calls(self) -> dict[int, Passage]:
        """Finds tool calls by their own text, as some templates refuse a mark there, or move what precedes it."""
        quoted = "\n".join(message["content"] for message in self.messages)
        tools, spans, position = self._tools and self._tools[:1], {}, 0
        prompt = self._template.attempt([QUESTION], tools, prompt=True)
        for turn, message in enumerate(self.messages):
            if message["role"] != "assistant" or "tool_calls" not in message:
                continue
            # An earlier turn may lose its reasoning, its words, and what opens its calls.
            forms = [message, without_reasoning(message), without_reasoning(message) | {"content": ""}]
            distinct = [form for index, form in enumerate(forms) if form not in forms[:index]]
            texts = [self._template.attempt([QUESTION, form], tools) for form in distinct]
            *fuller, bare = (text[_agreeing(prompt, text) :].rstrip() for text in texts)
            opening = bare.partition(message["tool_calls"][0]["function"]["name"])[0]
            found = []
            for form in filter(None, [*fuller, bare, *(bare[tag.start() :] for tag in re.finditer("<", opening))]):
                if (start := self.text.find(form, position)) >= 0:
                    found.append((start + len(form), start))
            if not found or self.text[min(found)[1] : min(found)[0]] in quoted:
                break
            position, start = min(found)
            spans[turn] = Passage(start, position, False)
        return spans

    def around_results(self, turn: int, found: Passage | None) -> list[Passage]:
        """The passages of a turn that has its tool results written inside it: its calls, and then its words."""
        if not (call := self.calls.get(turn)):
            return []
        words, joint = self.messages[turn]["content"].strip(), str(self._frame.after_inner_result)
        limit = min((span.start for span in self.calls.values() if span.start > call.start), default=len(self.text))
        call = Passage(found.start, call.end) if found else call
        if not words or (at := self.text.find(joint + words, call.end, limit)) < 0:
            return [call]
        closer = self._closer.match(self.text, end := at + len(joint + words))
        return [call, Passage(at + len(joint), closer.end() if closer else end, False)]


def _agreeing(first: str, second: str) -> int:
    """How far two texts agree, in whole words and tags."""
    shared = shared_start(first, second)
    if shared == first:
        return len(shared)
    return max(map(shared.rfind, " \n>]")) + 1


def _places(text: str, pieces: list[str]) -> list[int]:
    """Where each piece starts, if the first starts the text, the last ends it, and the others fit in one way only."""
    first, *inner, last = pieces
    low, high = len(first), len(text) - len(last)
    if not text.startswith(first) or not text.endswith(last):
        return []
    places = []
    for piece in inner:
        if (place := text.find(piece, low, high)) < 0:
            return []
        places.append(place)
        low = place + len(piece)
    for piece, place in zip(reversed(inner), reversed(places), strict=True):
        if (high := text.rfind(piece, 0, high)) != place:
            return []
    return [0, *places, len(text) - len(last)]
