"""The tasks, and which of them the flags and a table mean."""

import collections
import contextlib
import dataclasses
import functools
import operator
import pkgutil
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from truestep.config.fields import choices, setting
from truestep.config.job import DataSettings, Reading, TaskSettings
from truestep.data.columns import AbsentColumn, Schema, UnclearTask, holds_documents
from truestep.data.readers import names
from truestep.data.readers.sources import Source
from truestep.data.readers.table import Table, fold, listing
from truestep.errors import UsageError
from truestep.tasks.base import Task
from truestep.tasks.mismatches import mismatch_of_rows

TASKS = [
    "truestep.tasks.classification:Classification",
    "truestep.tasks.causal_lm:CausalLm",
    "truestep.tasks.sft:Sft",
    "truestep.tasks.token_classification:TokenClassification",
    "truestep.tasks.seq2seq:Seq2Seq",
    "truestep.tasks.dpo:Dpo",
    "truestep.tasks.reward:Reward",
    "truestep.tasks.embedding:Embedding",
    "truestep.tasks.grpo:Grpo",
    "truestep.tasks.distill:Distill",
    "truestep.tasks.kto:Kto",
]


def task_classes() -> dict[str, type[Task]]:
    return {kind.name: kind for kind in map(pkgutil.resolve_name, TASKS)}


def settings_groups() -> list[type[TaskSettings]]:
    """The settings classes that hold --task and each task's own flags."""
    kinds = tuple(task_classes().values())
    return [_choice(kinds), *dict.fromkeys(kind.settings_class for kind in kinds)]


@functools.cache
def _choice(kinds: tuple[type[Task], ...]) -> type[TaskSettings]:
    """--task, and the flags whose values differ by task. Here they take any task's, and the task checks them again."""
    tasks = Literal[tuple(kind.name for kind in kinds)]  # type: ignore[valid-type]
    fields = [("task", tasks | None, setting(None, "Default: inferred, where the columns leave no doubt."))]
    uses: dict[str, list[tuple[Any, str]]] = collections.defaultdict(list)
    for kind in kinds:
        hints = typing.get_type_hints(kind.settings_class, include_extras=True)
        for field in dataclasses.fields(kind.settings_class):
            uses[field.name].append((hints[field.name], f"In {kind.name}: {field.metadata['help']}"))
    for name, own in uses.items():
        types, texts = zip(*own, strict=True)
        if any(each != types[0] for each in types):
            words = tuple(dict.fromkeys(word for each in types for word in choices(each)))
            hint: Any = Literal[words] if words else functools.reduce(operator.or_, types)
            takes_several = any(
                typing.get_origin(member) is tuple for each in types for member in typing.get_args(each)
            )
            hint = (tuple[hint, ...] if takes_several else hint) | None
            fields.append((name, hint, setting(None, " ".join(texts))))
    options: dict[str, Any] = {"namespace": {"__doc__": "The task."}, "frozen": True, "kw_only": True}
    return dataclasses.make_dataclass("TaskChoice", fields, bases=(TaskSettings,), **options)


class Candidates:
    """The tasks that the flags allow."""

    def __init__(self, data: DataSettings, flags: Mapping[str, Any], *, is_trls: bool = False) -> None:
        self.data, self.flags, self.is_trls = data, flags, is_trls
        stated = {kind: kind.stated_flags(data, flags) for kind in task_classes().values()}
        kinds = [kind for kind in stated if flags.get("task") in (None, kind.name)]
        because = flags.get("task") and f"--task {flags['task']}"
        for flag in dict.fromkeys(flag for own in stated.values() for flag in own):
            owners = [kind for kind in stated if flag in stated[kind]]
            if not set(owners) & set(kinds):
                tasks = " and ".join(kind.name for kind in owners).replace(" and ", ", ", max(len(owners) - 2, 0))
                raise UsageError(f"--{flag} is for {tasks}, and does not go with {because}. Drop one of them.")
            kinds, because = [kind for kind in kinds if kind in owners], because or f"--{flag}"
        self.tasks = [kinds[0](data, flags)]
        for kind in kinds[1:]:
            with contextlib.suppress(UsageError):  # it has the same flags as the first, and takes other values
                self.tasks.append(kind(data, flags))

    def __getitem__(self, name: str) -> Task:
        return next(task for task in self.tasks if task.name == name)

    @property
    def reading(self) -> Reading:
        named = [value for name, value in self.flags.items() if name.endswith("_column")]
        is_table = None
        if not any(task.reads_plain_text for task in self.tasks):
            may_mix = len(self.data.train_file or ()) > 1 and any(task.takes_texts_too for task in self.tasks)
            is_table = None if may_mix and not self.tasks[0].has_former_defaults else True
        elif len(self.tasks) == 1 and not self.data.text_columns:
            is_table = False
        reading = Reading.of(self.data, [*self.data.text_columns, *named], is_table)
        wanted = {task.reads_word_lines for task in self.tasks}
        has_word_lines, is_former = wanted.pop() if len(wanted) == 1 else None, self.tasks[0].has_former_defaults
        return dataclasses.replace(reading, has_word_lines=has_word_lines, has_former_defaults=is_former)

    def lead(self, sources: Sequence[Source]) -> int:
        """Which of the training files settles the task: the first, unless it is plain text beside answers."""
        mixing = [task for task in self.tasks if task.takes_texts_too]
        for number, source in enumerate(sources if mixing and len(sources) > 1 else ()):
            if not holds_documents(table := source.open()):
                return number if number and (len(self.tasks) == 1 or mixing[0].match(table).certainty) else 0
        return 0

    def choose(self, table: Table) -> tuple[Task, Schema]:
        try:
            task = self.tasks[0] if len(self.tasks) == 1 else self._infer(table)
            schema = checked_schema(task, table)
        except UnclearTask as unclear:
            if mismatch := mismatch_of_rows(table, None, ()):
                raise UnclearTask(f"{table.name}: {mismatch.cause}. {mismatch.remedy}.\n{unclear}") from None
            raise UnclearTask(str(unclear).removesuffix(table.hint) + table.hint) from None
        self._check_fit(task, table, schema)
        if self.is_trls and schema.kind == "pairs" and len(self.tasks) == len(TASKS):
            raise UnclearTask(f"TRL's command names the task, and {table.name} suits two. Give --task dpo or reward.")
        return task, schema

    def follow(self, task: Task, table: Table, like: Schema, first: Sequence[str], training: bool = True) -> Schema:
        """The schema of a further file. `like` is the first file's schema, and `first` are its columns."""
        try:
            schema = checked_schema(task, table, like)
        except AbsentColumn as absent:
            # The flags name the first file's columns, so this file's own are found by their usual names.
            passed_over = set(map(fold, first)) - set(map(fold, like.columns))
            refusal = UsageError(f"{absent} The flags hold for every file, so rename its columns, or give positions.")
            try:
                schema = checked_schema(self._without_absent_columns(task, table), table, like)
            except UsageError:
                raise refusal from None
            if not passed_over.isdisjoint(map(fold, schema.columns)):
                raise refusal from None
        if training:
            self._check_fit(task, table, schema)
        return schema

    def _without_absent_columns(self, task: Task, table: Table) -> Task:
        own = {*map(fold, table.columns), *map(str, range(len(table.columns)))}
        absent = [flag for flag, name in self.flags.items() if flag.endswith("_column") and fold(name or "") not in own]
        texts = self.data.text_columns if own.issuperset(map(fold, self.data.text_columns)) else ()
        other = type(task)(dataclasses.replace(self.data, text_columns=texts), {**self.flags, **dict.fromkeys(absent)})
        other.config = task.config
        return other

    def _check_fit(self, task: Task, table: Table, schema: Schema) -> None:
        flagged = set(map(fold, self.reading.named_columns))
        asked = [column for index, column in enumerate(table.columns) if flagged & {fold(column), str(index)}]
        table.notes += task.refuse_unless_named(table, mismatch_of_rows(table, schema, asked))

    def _infer(self, table: Table) -> Task:
        matches = {task: task.match(table) for task in self.tasks}
        best = max(match.certainty for match in matches.values())
        surest = [task for task, match in matches.items() if match.certainty == best]
        if best and len(surest) == 1:
            return surest[0]
        if not best and len(self.tasks) < len(TASKS):  # flags that several tasks share mean the first of them
            return self.tasks[0]
        remedy = f"Give {'; or '.join(task.needs for task in self.tasks)}."
        if not best:
            raise UnclearTask(f"{table.name}: the columns {listing(table.columns)} do not settle the task. {remedy}")
        evidence = " and ".join(matches[task].evidence for task in surest[:2])
        raise UnclearTask(f"{table.name} has both {evidence}. Give --task. {remedy}")


def checked_schema(task: Task, table: Table, like: Schema | None = None) -> Schema:
    schema = task.schema(table, like)
    if len(set(schema.columns)) < len(schema.columns):
        raise UsageError(
            f"{table.name}: one column has two roles among {listing(schema.columns)}. Name different ones."
        )
    if schema.kind not in ("texts", "documents"):
        schema = dataclasses.replace(schema, extras={r: c for r, c in schema.extras.items() if c not in schema.columns})
    return _as_formerly_chosen(task, schema) if task.has_former_defaults else schema


def _as_formerly_chosen(task: Task, schema: Schema) -> Schema:
    """The schema without the columns that the releases up to c76a528 did not read."""
    is_stated = getattr(task.settings, "prompt_column", None) is not None
    unread = {"history", "template_options", "verdict", "media", "seq_lengths", "position_ids", *names.LOSS_MASKS}
    unread |= {role for role in ("system", "tools") if fold(schema.extras.get(role, role)) != role}
    unread |= {"context"} if is_stated or fold(schema.inputs[0]) != "instruction" else set()
    unread |= {"system", "tools"} if is_stated and schema.kind == "completions" else set()
    return dataclasses.replace(
        schema, extras={role: name for role, name in schema.extras.items() if role not in unread}
    )


def predictor_for(config: Any, table: Table | None = None) -> Any:
    """The predictor for a model. If several recognise it, the last in TASKS is the most particular."""
    kinds = [pkgutil.resolve_name(kind.predictor) for kind in task_classes().values() if kind.predictor]
    own = [kind for kind in kinds if kind.recognises(config) or (table and kind.recognises_rows(config, table))]
    return own[-1] if own else kinds[0]
