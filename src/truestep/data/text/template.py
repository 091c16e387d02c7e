"""A tokenizer's chat template: what it needs of a conversation, as trying it shows, and the text that it writes."""

import datetime
import functools
import json
import re
from typing import Any

from truestep.data.text.messages import Message, with_image_parts
from truestep.data.text.preamble import PREAMBLE, Need, with_preamble, without_preamble
from truestep.errors import UsageError

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ (eos_token if message['role'] == 'assistant' else '') + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
Tools = list[Any] | None
Source = str | dict[str, str]  # some tokenizers have several templates, by name

# What a template is tried on.
_SYSTEM: Message = {"role": "system", "content": "TriedSystem"}
QUESTION: Message = {"role": "user", "content": "TriedQuestion"}
ANSWER: Message = {"role": "assistant", "content": "TriedAnswer"}
RESULT: Message = {"role": "tool", "content": "TriedResult", "name": "TriedTool", "tool_call_id": "call_1"}
_FUNCTION = {"name": "TriedCall", "arguments": {"key": "TriedValue"}}
CALL: Message = ANSWER | {"content": "", "tool_calls": [{"id": "call_1", "type": "function", "function": _FUNCTION}]}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A"}}, "required": ["key"]}
_UNDESCRIBED = {"name": "TriedTool", "parameters": _PARAMETERS}
_SCHEMA = _UNDESCRIBED | {"description": "TriedPurpose"}
TOOLS = [{"type": "function", "function": _SCHEMA}]

_OF_CALLS = {Need.CALLS_AS_TEXT, Need.JOINED_RESULTS, Need.JSON_ARGUMENTS, Need.SHORT_IDS}
_OF_TOOLS = {Need.TOOLS_AS_TEXT, Need.NO_SYSTEM_TURN, Need.WRAPPED_TOOLS, Need.DESCRIBED_TOOLS}
_DAY = "truestep_day"  # an attribute of the tokenizer, which is not saved with it


def fix_day(tokenizer: Any, day: str) -> str | None:
    """Fixes the date that a template writes, or a run would get other tokens tomorrow. Returns it, if used."""
    if "strftime_now" not in str(tokenizer.chat_template):
        return None
    setattr(tokenizer, _DAY, datetime.datetime.fromisoformat(day))
    return day


@functools.lru_cache(8)
def _on_its_day(source: str, day: datetime.datetime | None) -> str:
    """Writes the fixed date into the template's source, as transformers passes no function to a template."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda match: json.dumps(day.strftime(match[2])), source) if day else source


class TemplateRefusal(UsageError):
    """The template cannot render this conversation faithfully. The caller knows the row."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, needs: frozenset[Need] | None = None) -> None:
        self._tokenizer = tokenizer
        self.plain: str | None = None  # the stand-in, where the tokenizer has no template
        if not tokenizer.chat_template:
            starts = tokenizer.bos_token and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
            self.plain = ("{{ bos_token }}" if starts else "") + PLAIN_TEMPLATE
        source = self.plain or tokenizer.chat_template
        named = source if isinstance(source, dict) else {"default": source}
        self._sources = {name: without_preamble(text) for name, text in named.items()}
        text = "\n".join(self._sources.values())
        mentions = {Need.CALLS_AS_TEXT: "tool_calls" in text, Need.TOOLS_AS_TEXT: re.search(r"\btools\b", text)}
        self.evident_needs = frozenset(need for need, is_mentioned in mentions.items() if not is_mentioned)
        self.needs = self._find_needs() if needs is None else needs

    @property
    def adapted(self) -> Source:
        """The template with its preamble, to be saved. It writes the same text without truestep."""
        named = {name: with_preamble(text, self.needs) for name, text in self._sources.items()}
        return named["default"] if list(named) == ["default"] else named

    @functools.cached_property
    def has_system_turns(self) -> bool:
        return _SYSTEM["content"] in self.attempt([_SYSTEM, QUESTION, ANSWER])

    def needs_for(self, messages: list[Message], tools: Tools) -> frozenset[Need]:
        calls = any("tool_calls" in message or message["role"] == "tool" for message in messages)
        return self.needs - (set() if calls else _OF_CALLS) - (set() if tools else _OF_TOOLS)

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        return self._render(self.needs_for(messages, tools), messages, tools, prompt)

    def attempt(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """Renders the turns, or returns an empty text if the template refuses them."""
        return self._attempt(self.needs_for(messages, tools), messages, tools, prompt)

    def adapts(self, messages: list[Message], tools: Tools) -> bool:
        """Whether the template alone would write another text."""
        needs = self.needs_for(messages, tools)
        return bool(needs) and self._attempt(needs, messages, tools) != self._attempt(frozenset(), messages, tools)

    def render_whole(self, messages: list[Message], tools: Tools, prompt: bool = False) -> str:
        """Renders the turns, and refuses a template that drops one of those that the model is told."""
        text, marks, position = self.render(messages, tools, prompt), {}, 0
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                continue
            if (found := text.find(content := message["content"].strip(), position)) >= 0:
                position = found
            elif content not in text:  # either reworded, as by tojson, or dropped
                marks[index] = f"MARKED-{index}-TURN"
        if marks:
            marked = [turn | {"content": marks.get(index, turn["content"])} for index, turn in enumerate(messages)]
            shown = set(re.findall(r"MARKED-\d+-TURN", self.render(marked, tools, prompt)))
            if dropped := [index for index, mark in marks.items() if mark not in shown]:
                raise TemplateRefusal(
                    f"the tokenizer's chat template would drop turn {dropped[0] + 1} ({messages[dropped[0]]['role']}). "
                    "Move its text into a user's turn, or use a model with another template."
                )
        return text

    def _render(self, needs: frozenset[Need], messages: list[Message], tools: Tools, prompt: bool) -> str:
        if Need.CALLS_AS_TEXT in needs:
            messages = list(map(_with_json_arguments, messages))
        if Need.TOOLS_AS_TEXT in needs:
            tools = json.loads(_json(tools))  # Parquet has types that JSON lacks
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise TemplateRefusal("none of the tokenizer's chat templates is named default. Give one that name.")
        try:
            text: str = self._tokenizer.apply_chat_template(
                list(map(with_image_parts, messages)),
                tools=tools,
                chat_template=(PREAMBLE if needs else "")
                + _on_its_day(self._sources[name], getattr(self._tokenizer, _DAY, None)),
                add_generation_prompt=prompt,
                tokenize=False,
                truestep_needs=sorted(map(str, needs)),
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateRefusal(
                f"the tokenizer's chat template refuses the conversation ({error}). "
                "Change the turns to suit it, or use a model with another template."
            ) from None
        return text

    def _attempt(self, needs: frozenset[Need], messages: list[Message], tools: Tools, prompt: bool = False) -> str:
        try:
            return self._render(needs, messages, tools, prompt)
        except TemplateRefusal:
            return ""

    def _find_needs(self) -> frozenset[Need]:
        needs, exchange = set(self.evident_needs), [QUESTION, ANSWER]

        def shows(word: str, messages: list[Message], tools: Tools = None, *more: Need) -> bool:
            text = self._attempt(frozenset({*needs, *more}), messages, tools)
            return word in text and repr(_FUNCTION["arguments"]) not in text  # Python's spelling is not JSON

        if not shows("TriedQuestion", exchange) and shows("TriedQuestion", exchange, None, Need.PARTS):
            needs.add(Need.PARTS)

        if not any(shows("TriedTool", exchange, tools) for tools in (TOOLS, [_SCHEMA])):
            needs.add(Need.TOOLS_AS_TEXT)
        if Need.TOOLS_AS_TEXT in needs:
            if not shows("TriedSystem", [_SYSTEM, *exchange]):
                needs.add(Need.NO_SYSTEM_TURN)
        elif shows("TriedPurpose", exchange, TOOLS):
            if not shows("TriedPurpose", exchange, [_SCHEMA]):
                needs.add(Need.WRAPPED_TOOLS)
            if not shows("TriedTool", exchange, [TOOLS[0] | {"function": _UNDESCRIBED}]):
                needs.add(Need.DESCRIBED_TOOLS)

        calls = [QUESTION, CALL], [QUESTION, CALL, RESULT, ANSWER]
        ways = (), (Need.JSON_ARGUMENTS,), (Need.SHORT_IDS,), (Need.JSON_ARGUMENTS, Need.SHORT_IDS)
        working = (way for way in ways for turns in calls if shows("TriedCall", turns, TOOLS, *way))
        needs.update(next(working, [Need.CALLS_AS_TEXT]))
        if Need.CALLS_AS_TEXT in needs and not shows("TriedAnswer", [QUESTION, *exchange]):
            needs.add(Need.JOINED_RESULTS)
        return frozenset(needs)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _with_json_arguments(message: Message) -> Message:
    """The preamble takes text for JSON, and arguments that are still text here are not JSON."""
    if "tool_calls" not in message:
        return message
    functions = (call["function"] for call in message["tool_calls"])
    return message | {"tool_calls": [function | {"arguments": _json(function["arguments"])} for function in functions]}
