"""Conversations in OpenAI's and ShareGPT's spellings, brought to the one that chat templates read."""

import json
import re
from dataclasses import dataclass
from typing import Any

from truestep.data.readers.json_rows import parse_json
from truestep.data.readers.table import Row, excerpt

MAX_TURNS = 1000
Message = dict[str, Any]
IMAGE_MARK = re.compile("\ue002([0-9]{0,6})\ue003")  # stands for an image in a text, and may have its number
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bing", "bard", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_READ_HERE = ("role", "from", "content", "value", "weight", "tool_calls", "function_call")
# How other trainers' data marks a turn that is not to be learned: false or 0 under one of these, or a true "masked".
WEIGHTS = ("loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "train", "training", "trainable")
_REASONING = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    taught: tuple[int, ...] = ()  # the turns to learn


def read_conversation(
    row: Row, turns: Any, system: str | None = None, tools: Any = None, taught_from: int = 0
) -> Conversation:
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise row.error(f'{excerpt(turns)} is not a conversation. Write [{{"role": "user", "content": "..."}}, ...].')
    if len(turns) > MAX_TURNS:
        raise row.error(f"the conversation has {len(turns):,} turns, over the limit of {MAX_TURNS:,}. Split it.")
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise row.error(f"the tools are {excerpt(tools)}. Write them as a list of JSON schemas.")
    messages = [_message(row, number, turn) for number, turn in enumerate(turns, 1)]
    opening = [{"role": "system", "content": system}] if system and system != messages[0]["content"] else []
    taught = tuple(
        index + len(opening)
        for index, (turn, message) in enumerate(zip(turns, messages, strict=True))
        if index >= taught_from and message["role"] == "assistant"
        if 0 not in (turn.get("weight"), *stated_weights(message))
    )
    return Conversation(opening + messages, _without_nulls(tools) or None, taught)


def role_of(turn: Any) -> str | None:
    """A turn's role, from any of its spellings. None for what is no turn."""
    return _ROLES.get(str(turn.get("role") or turn.get("from")).strip().lower()) if isinstance(turn, dict) else None


def stated_weights(message: Message) -> list[Any]:
    """The weights that a turn states under other keys than "weight"."""
    words = {"false": 0, "no": 0, "0": 0, "0.0": 0, "true": 1, "yes": 1, "1": 1, "1.0": 1}
    stated = {key: words.get(str(message[key]).lower(), message[key]) for key in (*WEIGHTS, "masked") if key in message}
    return [value != 1 if key == "masked" else value for key, value in stated.items()]


def reasoning(message: Message) -> str:
    return next((message[key] for key in _REASONING if isinstance(message.get(key), str)), "")


def without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in _REASONING}


def with_image_parts(message: Message) -> Message:
    """A turn that has marks for images, in the form that a chat template takes."""
    if not isinstance(message["content"], str) or len(texts := IMAGE_MARK.split(message["content"])[::2]) == 1:
        return message
    parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})][1:]
    return message | {"content": [part for part in parts if part.get("text") != ""]}


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _message(row: Row, number: int, turn: Message) -> Message:
    turn = {key: value for key, value in turn.items() if value is not None}
    speaker = str(turn.get("role", turn.get("from"))).strip().lower()
    if speaker not in _ROLES:
        raise row.error(f"turn {number} has the role {excerpt(speaker)}. Use system, user, assistant or tool.")
    if turn.get("weight", 1) not in (0, 1):
        raise row.error(f"turn {number} has the weight {excerpt(turn['weight'])}. Use 1 to learn it, or 0 not to.")
    content = turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        content, calls = "", _json_or_text(content)
    if content is None and not calls:
        raise row.error(f"turn {number} has no content. Fill it in, or remove the turn.")
    message: Message = {"role": _ROLES[speaker], "content": _content(row, number, content, _ROLES[speaker])}
    if calls:
        message["tool_calls"] = [_call(row, number, call) for call in (calls if isinstance(calls, list) else [calls])]
    return message | {key: value for key, value in turn.items() if key not in _READ_HERE}


def _content(row: Row, number: int, content: Any, role: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and (text := _joined(content)) is not None:
        return text
    if role == "tool" or isinstance(content, int | float):
        return json.dumps(content, ensure_ascii=False, default=str)
    raise row.error(
        f"turn {number} holds {excerpt(content)}. Only text can be read here: remove the other parts. "
        "Images need a vision-language model. For audio or video, use `truestep.hf.Trainer`."
    )


def _joined(parts: list[Any]) -> str | None:
    """The parts' text, unless one is something else. An image's part may have a "value" too."""
    texts, keys = [], ("text", "value", "content")
    for part in parts:
        own = [key for key in keys if key == "text" or part.get("type") == "text"] if isinstance(part, dict) else []
        if not (found := [part[key] for key in own if isinstance(part.get(key), str)]):
            return None
        texts.append(found[0])
    return "".join(texts)


def _json_or_text(value: Any) -> Any:
    try:
        return parse_json(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _call(row: Row, number: int, call: Any) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise row.error(f"turn {number} has the tool call {excerpt(call)}. Give it a name and arguments.")
    # OpenAI's arguments are JSON text, which a template would encode a second time.
    arguments = _json_or_text(function.get("arguments") or {})
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
