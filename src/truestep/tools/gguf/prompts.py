"""The prompts that an export is checked on: a run's own, as a client would send them."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from truestep.config.job import ReaderSettings, Reading
from truestep.data.columns import choose_prompt, named
from truestep.data.readers import names
from truestep.data.readers.files import open_table
from truestep.data.readers.table import Tally
from truestep.data.text.messages import Conversation, Message
from truestep.data.text.prompts import SEPARATOR, PromptFormat
from truestep.data.text.records import prompt_turns, read_unanswered
from truestep.errors import UsageError
from truestep.inference.text import prefers_turns, prompt_schema

_ROWS = 2000  # so many are searched for those with tools
_DOCUMENTS_START = 300  # characters
_USUAL = ("What is the capital of France?", "Write one sentence about 3 cafés.", "Count from one to five:\n1, 2,")


class CheckedPrompt(NamedTuple):
    request: dict[str, Any]  # `messages` and any `tools`, as a server gets them, or else a `prompt`
    text: str  # this and the next are what transformers makes of it
    ids: list[int]


def check_prompts(
    tokenizer: Any, record: Mapping[str, Any], file: str | None, count: int, longest: int, notify: Callable[[str], None]
) -> list[CheckedPrompt]:
    """A prompt with tools is also checked without them."""
    data, is_chat = record.get("data", {}), prefers_turns(tokenizer)
    files = [file] if file else [own for name in ("validation_file", "train_file") for own in _listed(data.get(name))]
    found: list[str | Conversation] = []
    for name in files:
        with contextlib.nullcontext() if file else contextlib.suppress(UsageError):  # a run's files may have moved
            found += itertools.islice(_read(name, {} if file else data, tokenizer, is_chat), _ROWS)
    with_tools = [each for each in found if isinstance(each, Conversation) and each.tools]
    # Half of them have tools if any has, and those with a tool's result come first.
    with_tools.sort(key=lambda each: not any(turn["role"] == "tool" for turn in each.messages))
    others = [each for each in found if not getattr(each, "tools", None)] + [
        Conversation(x.messages) for x in with_tools
    ]
    if any(each.tools != list(map(_as_served, each.tools or ())) for each in with_tools):
        notify(
            "Warning: llama.cpp rewrites tools as {type, function: {name, description, parameters}}, unlike the data."
        )
    if is_chat and others and all(isinstance(each, str) for each in others):  # the file has the template all the same
        others.insert(0, Conversation([{"role": "user", "content": _USUAL[0]}]))
    prompts: dict[str, CheckedPrompt] = {}
    for each in filter(None, itertools.chain(*itertools.zip_longest(with_tools, others))):
        with contextlib.suppress(Exception):  # a template is a program, and may refuse a row in any way
            if len(prompts) < count and len((own := _prompt(each, tokenizer)).ids) <= longest:
                prompts[own.text] = own
    if not prompts:
        notify("None of the run's own prompts can be used, so the check takes general ones. --check_file names others.")
        turns = ([{"role": "user", "content": text}] for text in _USUAL)
        return [_prompt(each, tokenizer) for each in (map(Conversation, turns) if is_chat else _USUAL)][:count]
    return list(prompts.values())


def _listed(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def _read(name: str, flags: Mapping[str, Any], tokenizer: Any, is_chat: bool) -> Iterator[str | Conversation]:
    reader = ReaderSettings(**{name: flags.get(name) for name in vars(ReaderSettings())})
    table, stated = open_table(name, Reading.of(reader, [flags.get("prompt_column")])), flags.get("prompt_column")
    if table.documents:
        yield from (text[:_DOCUMENTS_START] for text in next(table.documents[0](), "").split("\n\n") if text.strip())
        return
    asks = choose_prompt(table, stated) is not None
    chosen = None if asks else named(table, names.CHOSEN)  # whole conversations, in a file of preferences
    schema, text = prompt_schema(table, stated or chosen), PromptFormat(tokenizer, is_chat)
    for row in table:
        prompt, _ = read_unanswered(row, schema, Tally())
        if isinstance(prompt, str) and not asks:
            yield prompt[:_DOCUMENTS_START]
        elif isinstance(prompt, str) and not (turns := text.as_turns(prompt_turns(row, schema))):
            yield prompt if prompt[-1].isspace() else prompt + tokenizer.init_kwargs.get(SEPARATOR, "")
        else:
            yield Conversation(turns or []) if isinstance(prompt, str) else prompt


def _prompt(given: str | Conversation, tokenizer: Any) -> CheckedPrompt:
    if isinstance(given, str):
        return CheckedPrompt({"prompt": given}, given, PromptFormat(tokenizer).prompt_ids(given, ""))
    tools = list(map(_as_served, given.tools)) if given.tools else None
    text = tokenizer.apply_chat_template(given.messages, tools=tools, add_generation_prompt=True, tokenize=False)
    request = {"messages": list(map(_as_sent, given.messages))} | ({"tools": tools} if tools else {})
    return CheckedPrompt(request, text, tokenizer(text, add_special_tokens=False)["input_ids"])


def _as_served(tool: Any) -> Any:
    own = tool.get("function", tool)
    function = {
        "name": own.get("name"),
        "description": own.get("description", ""),
        "parameters": own.get("parameters", {}),
    }
    return {"type": "function", "function": function}


def _as_sent(turn: Message) -> Message:
    """In OpenAI's protocol, a call's arguments are JSON text."""

    def sent(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return turn | ({"tool_calls": list(map(sent, turn["tool_calls"]))} if "tool_calls" in turn else {})
