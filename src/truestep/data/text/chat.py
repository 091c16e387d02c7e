"""Renders a conversation with the tokenizer's chat template, and finds the answers in the result."""

import json
import re
from typing import Any

from truestep.data.text.messages import Conversation, Message
from truestep.data.text.tokens import Segment, end_token
from truestep.errors import UsageError

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ (eos_token if message['role'] == 'assistant' else '') + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
_MARK = "\ue000answer\ue001"  # private-use characters, which no template treats specially
_QUESTION = {"role": "user", "content": "?"}
_MARKED = {"role": "assistant", "content": _MARK}


class TemplateRefusal(UsageError):
    """The template cannot render this conversation faithfully. The caller knows the row."""


class ChatFormat:
    """Needs no generation markers: an answer is what changes in the text when its turn is replaced by a mark."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._end = end_token(tokenizer)
        self.supplied_template: str | None = None
        if not tokenizer.chat_template:
            starts = tokenizer.bos_token and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
            self.supplied_template = ("{{ bos_token }}" if starts else "") + PLAIN_TEMPLATE
        source = str(self.supplied_template or tokenizer.chat_template)
        self._knows_calls, self._knows_tools = "tool_calls" in source, bool(re.search(r"\btools\b", source))

        before, found, after = self._render([_QUESTION, _MARKED]).partition(_MARK)
        if not found:
            raise TemplateRefusal("the tokenizer's chat template leaves out the answers. Use another template.")
        # What the model has to write before an answer, such as a space, and after it, to end its turn.
        prompt = self._render([_QUESTION], prompt=True)
        lead = before.removeprefix(prompt) if before.startswith(prompt) else ""
        self._lead = lead if lead.isspace() or prompt != self._render([_QUESTION]) else ""
        markers = [token for token in (*tokenizer.get_added_vocab(), self._end) if token.strip() and token in after]
        self.closer = after[: min((after.index(t) + len(t) for t in markers), default=len(after.rstrip()))]

    @property
    def ends_turns(self) -> bool:
        return bool(self.closer)

    def _render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self.supplied_template,
                add_generation_prompt=prompt,
                tokenize=False,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateRefusal(
                f"the tokenizer's chat template refuses the conversation ({error}). "
                "Change the turns to suit it, or use a model with another template."
            ) from None
        return text

    def rewrites(self, conversation: Conversation) -> bool:
        """Whether the conversation has tool use that the template would drop."""
        calls = any("tool_calls" in message or message["role"] == "tool" for message in conversation.messages)
        return (calls and not self._knows_calls) or (bool(conversation.tools) and not self._knows_tools)

    def _adapt(self, conversation: Conversation) -> tuple[list[Message], list[Any] | None, list[int]]:
        messages, tools, taught = conversation.messages, conversation.tools, list(conversation.taught)
        if not self._knows_calls:
            messages = list(map(_with_calls_as_text, messages))
        if tools and not self._knows_tools:
            offer = "\n".join(["<tools>", *map(_json, tools), "</tools>"])
            if messages[0]["role"] == "system":
                messages = [messages[0] | {"content": f"{messages[0]['content']}\n{offer}"}, *messages[1:]]
            else:
                messages, taught = [{"role": "system", "content": offer}, *messages], [turn + 1 for turn in taught]
            tools = None
        return messages, tools, taught

    def _render_whole(self, messages: list[Message], tools: list[Any] | None, prompt: bool = False) -> str:
        text = self._render(messages, tools, prompt)
        for index, message in enumerate(messages):
            if message["role"] != "assistant" and message["content"].strip() not in text:
                # Either reworded, as by tojson, or dropped.
                marked = [*messages[:index], message | {"content": "MARKED-TURN"}, *messages[index + 1 :]]
                if "MARKED-TURN" not in self._render(marked, tools, prompt):
                    raise TemplateRefusal(
                        f"the tokenizer's chat template would drop turn {index + 1} ({message['role']}). "
                        "Move its text into a user's turn, or use a model with another template."
                    )
        return text

    def prompt(self, conversation: Conversation) -> list[Segment]:
        """The text up to where the next answer starts, cut where training cuts it."""
        messages, tools, taught = self._adapt(conversation)
        return self._cut(self._render_whole(messages, tools, prompt=True), messages, tools, taught, prompt=True)

    def segments(self, conversation: Conversation) -> list[Segment]:
        """The text in order, with each taught answer and its end token as a labelled segment."""
        messages, tools, taught = self._adapt(conversation)
        segments = self._cut(self._render_whole(messages, tools), messages, tools, taught, prompt=False)
        if not self.ends_turns and taught[-1:] == [len(messages) - 1]:
            segments[-2:] = [Segment(segments[-2].text + self._end, True)]
        return segments

    def _cut(
        self, text: str, messages: list[Message], tools: list[Any] | None, taught: list[int], prompt: bool
    ) -> list[Segment]:
        segments, position = [], 0
        for turn in taught:
            span = self._by_mark(text, messages, tools, turn, prompt) or self._by_prefix(text, messages, tools, turn)
            if span is None or not position <= span[0] <= span[1]:
                raise TemplateRefusal(
                    f"turn {turn + 1} cannot be told from its surroundings in what the tokenizer's chat template "
                    "writes. Give the row as a prompt and a completion, or as input_ids and labels."
                )
            segments += [Segment(text[position : span[0]], False), Segment(text[span[0] : span[1]], True)]
            position = span[1]
        return [*segments, Segment(text[position:], False)]

    def _by_mark(
        self, text: str, messages: list[Message], tools: list[Any] | None, turn: int, prompt: bool
    ) -> tuple[int, int] | None:
        try:
            parts = self._render([*messages[:turn], _MARKED, *messages[turn + 1 :]], tools, prompt).split(_MARK)
        except TemplateRefusal:  # some insist on a call before a tool's result
            return None
        if len(parts) != 2:
            return None
        before = parts[0].removesuffix(self._lead)
        closer = re.match(rf"\s*{re.escape(self._end)}|{re.escape(self.closer)}", parts[1])
        after = parts[1][closer.end() if closer else 0 :]
        return (len(before), len(text) - len(after)) if text.startswith(before) and text.endswith(after) else None

    def _by_prefix(
        self, text: str, messages: list[Message], tools: list[Any] | None, turn: int
    ) -> tuple[int, int] | None:
        before, through = self._render(messages[:turn], tools, prompt=True), self._render(messages[: turn + 1], tools)
        return (len(before), len(through.rstrip())) if through.startswith(before) and text.startswith(through) else None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _with_calls_as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if "tool_calls" not in message:
        return message
    calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
    return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], *calls]))}
