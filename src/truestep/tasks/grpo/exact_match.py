"""The built-in reward: whether a completion's final answer is the row's."""

import decimal
import itertools
import re
from typing import Any

from truestep.data.readers.table import fold

ANSWERS = ("answer", "ground_truth", "solution", "target", "reference", "completion", "output", "response", "label")
VERLS = "reward_model"  # the column in which data for verl keeps its `ground_truth`
_MARKED = re.compile(r"####(.*)|<answer>((?s:.*?))</answer>")
_STATED = re.compile(r"^[^\w\n]*(?:final )?answer[^\w\n:]*:[\s*]*([^\s*].*)", re.IGNORECASE | re.MULTILINE)
_THOUSANDS = re.compile(r",\\!|\{,\}|\\,")  # as LaTeX writes that comma
_NUMBER = re.compile(r"(?:\\?\$)?([-+]?(?:\d+|\d{1,3}(?:,\d{3})+)(?:\.\d*)?)(?:\\?%|\$)?")


def exact_match(completions: list[Any], **columns: Any) -> list[float | None]:
    """1 or 0 for each completion, or None where its row has no answer."""
    by_name = {fold(name): values for name, values in columns.items()}
    if (nested := by_name.get(VERLS)) and all(isinstance(each, dict) for each in nested):
        by_name.setdefault("ground_truth", [each.get("ground_truth") for each in nested])
    if (answers := next((by_name[name] for name in ANSWERS if name in by_name), None)) is None:
        raise ValueError("the row has no column named answer")
    return [
        None if answer in (None, "", []) else float(final_answer(completion) in map(final_answer, _choices(answer)))
        for completion, answer in zip(completions, answers, strict=True)
    ]


def _choices(answer: Any) -> list[Any]:
    """A list of texts names several right answers. Any other list is one: turns, or numbers in their order."""
    is_listed = isinstance(answer, list) and (len(answer) == 1 or all(isinstance(each, str) for each in answer))
    return [answer, *answer] if is_listed else [answer]


def final_answer(value: Any) -> str | decimal.Decimal:
    """The last boxed answer, else the last marked or stated one, else all after any reasoning, or its value."""
    is_turns = isinstance(value, list) and value and isinstance(value[-1], dict)
    text = str(value[-1].get("content") if is_turns else value).rpartition("</think>")[2]
    marked = _MARKED.findall(text)
    stated = [text, *(each.rstrip(" *") for each in _STATED.findall(text))][-1]
    text = (_last_boxed(text) or ("".join(marked[-1]) if marked else stated)).strip()
    number = _NUMBER.fullmatch(_THOUSANDS.sub(",", text))
    return decimal.Decimal(number[1].replace(",", "")) if number else text


def _last_boxed(text: str) -> str | None:
    _, found, rest = text.rpartition("\\boxed{")
    depths = itertools.accumulate((character == "{") - (character == "}") for character in rest if found)
    return next((rest[:end] for end, depth in enumerate(depths) if depth < 0), None)
