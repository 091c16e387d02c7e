"""What a run that an earlier release began needs in order to resume. Only a resume comes here."""

import contextlib
import dataclasses
import itertools
import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from typing_extensions import override

from truestep.checkpoint.codec import decode
from truestep.config.job import Job
from truestep.data.readers.table import Row
from truestep.data.store.token_store import TokenStore, write_store
from truestep.data.text.answers import Rendering
from truestep.data.text.chat import ChatFormat, LabelledText, segments_of
from truestep.data.text.encode import Encoder
from truestep.data.text.messages import WEIGHTS, Conversation, role_of
from truestep.data.text.records import read_cell
from truestep.data.text.template import ChatTemplate, TemplateRefusal
from truestep.errors import UsageError
from truestep.jobs.prepare import PreparedData
from truestep.loop.state import LoopState
from truestep.tasks.trial import CONTENT, ModelTrial

DEFAULTS = "the edition of the defaults"  # in a run's identity, unless it began with c76a528 or earlier
DAY = "the date in the chat template"  # likewise, unless it began with the first release


def resumed_data(
    prepare: Callable[..., PreparedData], job: Job, identity: Mapping[str, Any], notify: Callable[[str], None]
) -> PreparedData:
    """A run keeps its task and its defaults, also where its data is now refused, or would be taken for another's."""
    flags, task = {} if DEFAULTS in identity else {"former_defaults": True}, identity.get("task")
    for named in ({}, {"task": task}) if task and job.task_flags.get("task") in (None, task) else ():
        with contextlib.suppress(UsageError):
            if (data := prepare(**flags, **named)).task.name == task:
                break
    else:
        data = prepare(**flags)
    if "multi_label" in data.facts and "multi_label" not in identity and not data.task.settings.asks_for_sets:
        notify(
            "Warning: the run resumes as it began, with --multi_label false. A new run would read its labels as sets."
        )
        return prepare(**flags, task=task, multi_label=False)
    return data


def migrate_first_release(stored: Mapping[str, Any], data: PreparedData, trial: ModelTrial, state: LoopState) -> None:
    """Release 8272a20 labelled some conversations otherwise, and knows its data only by a digest of those labels."""
    if decode(stored["loop"]).get("judged_by") is not None:  # every later release stores this
        return
    if trial.path.masks.is_random:
        state.notice("An earlier truestep drew this run's dropout masks. From here on they are other ones.")
    then, now = stored["identity"].get(CONTENT), trial.identity()[CONTENT]
    if data.day:  # that release did not store its day, so its tokens cannot be made again
        state.notice(
            f"The chat template's date stays {data.day}, and the data cannot be compared with the earlier one."
        )
        state.migrated_identity = {CONTENT: now, DAY: data.day}
    elif then != now and then == first_fingerprint(data, trial.tokenizer):
        state.notice("An earlier truestep read this data otherwise. From here on it is learned as the manual says.")
        state.migrated_identity = {CONTENT: now}


def first_fingerprint(data: PreparedData, tokenizer: Any) -> str | None:
    """Returns the training data's digest as the first release computed it, or None if it refused such data."""
    split = data.splits[0]
    if data.train is not split.store or split.schema.kind not in ("conversations", "completions"):
        return None
    table = split.source.open()
    as_read = dataclasses.replace(table, read=lambda tally: map(_as_first_read, table.read(tally)))
    encoder = Encoder(tokenizer, data.max_length, None, table.new_tally())
    with contextlib.suppress(UsageError), tempfile.TemporaryDirectory(prefix="truestep-") as folder:
        encoder.prompts.chat = _FirstChatFormat(tokenizer)
        examples = encoder.exchanges(data.task.records(as_read, split.schema, table.new_tally()))
        write_store(Path(folder), itertools.islice(examples, len(split.store)), data.task.weight)
        return TokenStore(folder).fingerprint
    return None


def _as_first_read(row: Row) -> Row:
    """That release knew no mark on a turn but `weight`, and of a result's parts only those spelt "text"."""

    def read(turn: Any) -> Any:
        if role_of(turn) is None:
            return turn
        content = turn.get("value") if turn.get("content") is None else turn["content"]
        parts = content if role_of(turn) == "tool" and isinstance(content, list) else []
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            turn = turn | {"content": json.dumps(content, ensure_ascii=False, default=str)}
        return {key: value for key, value in turn.items() if key not in (*WEIGHTS, "masked")}

    turns = {column: list(map(read, cell)) for column in row.values if isinstance(cell := read_cell(row, column), list)}
    return dataclasses.replace(row, values=row.values | turns)


class _FirstChatFormat(ChatFormat):
    """That release took answers only where they were evident, and adapted a template only to its evident needs."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self._first_template = ChatTemplate(tokenizer, self.template.evident_needs)

    @override
    def labelled(self, conversation: Conversation) -> LabelledText:
        rendering = Rendering(self._first_template, self.frame, conversation.messages, conversation.tools)
        found = rendering.spans(conversation.taught)
        spans = [span for turn in conversation.taught if (span := found[turn]) and span.is_evident]
        if len(spans) < len(conversation.taught):
            raise TemplateRefusal("an answer is not evident.")
        return LabelledText(self.with_ending(segments_of(rendering.text, spans), conversation, self.frame.end))
