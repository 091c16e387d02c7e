"""Conversations, and tokenizers for the chat templates that the trl package ships."""

import importlib.util
import itertools
import re
from pathlib import Path

import tokenizers
import transformers

from truestep.data.example import IGNORED

_TRL = importlib.util.find_spec("trl")  # a GPU machine may lack it, and only collects these tests
TEMPLATES = Path(_TRL.origin if _TRL else "trl/__init__.py").with_name("chat_templates")
_TAGS = re.compile(
    r"<[|\uff5c][\w▁]+[|\uff5c]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?(?:think|assistant|tool_call)>"
)
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "where"}}, "required": ["city"]}
SCHEMA = {"name": "weather", "description": "FORECAST", "parameters": _CITY}
TOOLS = [{"type": "function", "function": SCHEMA}]


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def tokenizer_for(source, tags=None):
    """A token for each byte, and for each of the template's tags."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tags = sorted(set(_TAGS.findall(str(source)))) if tags is None else tags
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=source, bos_token="<s>", eos_token="</s>", extra_special_tokens=tags
    )


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(*cities, words="", **more):
    functions = {city: {"name": "weather", "arguments": {"city": city}} for city in cities}
    calls = [{"id": f"call0{city}", "type": "function", "function": function} for city, function in functions.items()]
    return assistant(words, tool_calls=calls, **more)


def result(city):
    return {"role": "tool", "name": "weather", "tool_call_id": f"call0{city}", "content": f"RESULT{city[0]}"}


def taught(tokenizer, example):
    assert all(label in (IGNORED, token) for label, token in zip(example.labels, example.input_ids, strict=True))
    runs = itertools.groupby(example.labels.tolist(), key=lambda label: label != IGNORED)
    return [tokenizer.decode(list(run)) for labelled, run in runs if labelled]
