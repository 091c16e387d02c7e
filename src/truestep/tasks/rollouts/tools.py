"""Python functions that the model calls: their schemas, the calls in its text, and the tokens of their results."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from truestep.data.text.chat import ChatFormat
from truestep.data.text.messages import Conversation, Message
from truestep.data.text.template import CALL, QUESTION, RESULT, TOOLS, TemplateRefusal
from truestep.data.text.tokens import continuations
from truestep.errors import TrialError, UsageError, first_line
from truestep.tasks.rollouts.functions import CallFailed, results_of


def schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema  # which is slow to import

    try:
        return get_json_schema(function)
    except Exception as error:  # transformers' own have no common base
        raise UsageError(
            f"A tool cannot be described to the model: {first_line(error)}. "
            "Give it type hints, and a docstring with an Args section."
        ) from None


def read_turn(text: str) -> Message:
    """An assistant's turn, in which each JSON object with a name and arguments is a call. Its reasoning makes none."""
    calls: list[Any] = []
    position, content = len("".join(text.rpartition("</think>")[:2])), text
    while (start := text.find("{", position)) >= 0:
        position = start + 1
        with contextlib.suppress(ValueError, RecursionError):
            found, position = json.JSONDecoder().raw_decode(text, start)
            arguments = found.get("arguments", found.get("parameters"))
            if isinstance(found.get("name"), str) and isinstance(arguments, dict):
                content = content if calls else re.sub(r"(<tool_call>|\[)?\s*$", "", text[:start]).strip()
                function = {"name": found["name"], "arguments": arguments}
                calls.append({"id": f"call_{len(calls) + 1}", "type": "function", "function": function})
    return {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {})


def writes_json_calls(chat: ChatFormat) -> bool:
    """Whether `read_turn` finds the calls that the template writes."""
    segments = chat.prompt(Conversation([QUESTION, CALL, RESULT], TOOLS, (1,)))
    return "tool_calls" in read_turn("".join(segment.text for segment in segments if segment.labelled))


class Toolbox:
    def __init__(self, functions: Sequence[Callable[..., Any]], tokenizer: Any, seconds: float) -> None:
        self._functions = {function.__name__: function for function in functions}
        self._schemas, self._chat = list(map(schema_of, functions)), ChatFormat(tokenizer)
        self._tokenizer, self._seconds = tokenizer, seconds
        if len(self._functions) < len(functions):
            raise UsageError("Two of --tools have the same name, so the model could not choose. Rename one.")
        if not writes_json_calls(self._chat):
            raise UsageError(
                "--tools reads calls that are written as JSON, and the chat template writes them in another way. "
                "Give another --chat_template, or run the tools in a --rollout_func."
            )

    def results(self, turns: Sequence[Message]) -> list[list[Message]]:
        """For each turn, its calls' results. What a tool raises is its result, as the model can learn from that."""
        calls = [call for turn in turns for call in turn["tool_calls"]]
        try:
            runs = [functools.partial(self._run, **call["function"]) for call in calls]
            found = iter(results_of(runs, self._seconds, lambda error: {"error": str(error)}))
        except CallFailed as failure:
            function = calls[failure.index]["function"]
            raise TrialError(f"The tool {function['name']} {failure.cause}, on {function['arguments']}.") from None
        return [
            [
                {
                    "role": "tool",
                    "name": each["function"]["name"],
                    "tool_call_id": each["id"],
                    "content": str(next(found)),
                }
                for each in turn["tool_calls"]
            ]
            for turn in turns
        ]

    def ids_after(self, turn: Message, results: list[Message]) -> list[int] | None:
        """The tokens from the end of the turn to the start of the next, or None if the template cannot write them."""
        try:
            segments = self._chat.prompt(Conversation([QUESTION, turn, *results], self._schemas, (1,)))
        except TemplateRefusal:
            return None
        return continuations(self._tokenizer, [(segments[-2].text, segments[-1].text)])[0]

    def _run(self, name: str, arguments: dict[str, Any]) -> Any:
        if name not in self._functions:
            raise ValueError(f"There is no tool named {name}.")
        return self._functions[name](**arguments)
