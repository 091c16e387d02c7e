"""How good a generated answer is, for `truestep compare`. A score is NaN on a row that it does not apply to."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from truestep.data.readers.names import CHOSEN
from truestep.data.readers.table import fold
from truestep.data.text.messages import Message
from truestep.loop.state import LoopState
from truestep.tasks.base import Task
from truestep.tasks.grpo import GrpoSettings
from truestep.tasks.grpo.exact_match import ANSWERS, final_answer
from truestep.tasks.grpo.rewards import Rewards
from truestep.tasks.kto import LABELS, VERDICTS, Kto
from truestep.tasks.rollouts.rollout import Rollout
from truestep.tasks.rollouts.tools import read_turn
from truestep.tasks.seq2seq.languages import set_languages, write_in_target_language

ANSWER_COLUMNS = (*ANSWERS, *CHOSEN)
SCORES_OF_CALLS = ("valid_tool_calls", "matching_tool_calls")


class Question(NamedTuple):
    prompt: str | list[Message]
    tools: list[Any] | None
    expected: Message | None  # the row's own answer
    columns: dict[str, Any]
    others: Sequence[str] = ()  # further right answers


class Answer(NamedTuple):
    text: str
    stops: bool  # by itself, and not at the limit on new tokens
    prompt_ids: list[int]
    ids: list[int]


def is_marked_bad(columns: Mapping[str, Any], task: Task | None) -> bool:
    """Whether the row's answer is one to avoid, so that matching it earns nothing. Only KTO reads a `label` so."""
    names = {*LABELS, task.settings.label_column or ""} if isinstance(task, Kto) else set(LABELS) - {"label"}
    marks = (str(value).strip().lower() for name, value in columns.items() if fold(name) in map(fold, names))
    return any(VERDICTS.get(mark) is False for mark in marks)


def prompt_as_trained(tokenizer: Any, trained: Any, generation_config: Any) -> None:
    """Gives a model that truestep has not trained the prompts' format and the languages of a `trained` tokenizer."""
    own, theirs = ({k: v for k, v in x.init_kwargs.items() if k.startswith("truestep")} for x in (tokenizer, trained))
    tokenizer.init_kwargs |= own or theirs
    if not own and getattr(trained, "tgt_lang", None) and set_languages(tokenizer, trained.src_lang, trained.tgt_lang):
        write_in_target_language(tokenizer, generation_config)


def scores_of(question: Question, answer: Answer) -> dict[str, float]:
    expected, wanted = question.expected, (question.expected or {}).get("tool_calls")
    calls = read_turn(answer.text).get("tool_calls", []) if wanted or question.tools else []
    is_text = expected is not None and not wanted
    return {
        "exact_match": final_answer(answer.text) in map(final_answer, [[expected], *question.others])
        if is_text
        else math.nan,
        "valid_tool_calls": bool(calls) and all(_is_valid(x, question.tools) for x in calls) if wanted else math.nan,
        # Where tools are offered and the row's answer calls none, a match is to call none.
        "matching_tool_calls": _spelt(calls) == _spelt(wanted or [])
        if wanted or (question.tools and is_text)
        else math.nan,
        "stops": answer.stops,
    }


def _spelt(calls: list[Any]) -> list[str]:
    return sorted(json.dumps(call["function"], sort_keys=True, default=str) for call in calls)


def _is_valid(call: Any, tools: list[Any] | None) -> bool:
    """Whether an offered tool has that name, takes all of the arguments, and needs no other."""
    schemas = {own.get("name"): own.get("parameters") or {} for own in (x.get("function", x) for x in tools or ())}
    if (schema := schemas.get(call["function"]["name"])) is None:
        return not tools
    return {*schema.get("required", ())} <= call["function"]["arguments"].keys() <= {*schema.get("properties", ())}


class AnswerRewards:
    """Reward functions and reward models, which get what they get in training."""

    def __init__(self, names: Sequence[str], state: LoopState) -> None:
        self._rewards = Rewards(GrpoSettings(reward_funcs=tuple(names)).resolved(), state)

    def __call__(self, questions: Sequence[Question], answers: Sequence[Answer]) -> dict[str, list[float]]:
        groups = []
        for row, (question, answer) in enumerate(zip(questions, answers, strict=True)):
            turn = read_turn(answer.text) if question.tools else {"role": "assistant", "content": answer.text}
            completion = answer.text if isinstance(question.prompt, str) else [turn]
            columns = ({"answer": question.expected["content"]} if question.expected else {}) | question.columns
            groups.append([Rollout(row, row, 0, question.prompt, columns, answer.prompt_ids, completion, answer.ids)])
        self._rewards.score(groups, None)
        return {name: [own.logged.get(name, math.nan) for (own,) in groups] for name in self._rewards.functions}
