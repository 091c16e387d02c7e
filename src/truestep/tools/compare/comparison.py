"""Scores each model in turn, and sets the runs against the first."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from truestep.config.job import Job, ReaderSettings
from truestep.data.columns import choose_prompt, holds_conversations, named
from truestep.data.readers.names import CHOSEN
from truestep.data.readers.sources import Source, find_sources
from truestep.data.readers.table import plural
from truestep.data.text.image_rows import image_stamps
from truestep.errors import UsageError
from truestep.inference.loading import ModelSource, open_model
from truestep.jobs.images import with_images
from truestep.jobs.policy import AbsentWeights
from truestep.jobs.run import open_job_context
from truestep.loop.context import state_of
from truestep.loop.record.display import Display
from truestep.models.kinds import LANGUAGE_MODEL
from truestep.models.loading import sees_images
from truestep.tasks.answer_scores import SCORES_OF_CALLS, Answer, AnswerRewards, Question, scores_of
from truestep.tasks.base import Task
from truestep.tasks.registry import Candidates
from truestep.tools.compare.answers import Asking
from truestep.tools.compare.intervals import LEAST_ROWS, Difference, difference, mean_score
from truestep.tools.compare.losses import TaskScores, task_scores
from truestep.tools.compare.runs import (
    OF_ANY_TASK,
    common_reference,
    job_of,
    overlap_notice,
    record_of,
    row_flags,
    trains_on_rollouts,
)
from truestep.tools.compare.settings import AnswerSettings, RowSettings

WIN_RATE = "win_rate"


@dataclasses.dataclass
class ModelResults:
    name: str
    folder: str
    task: TaskScores | None = None
    answers: list[Answer] = dataclasses.field(default_factory=list)
    by_row: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # the answers' scores. Higher is better
    differences: list[Difference] = dataclasses.field(default_factory=list)  # from the base


@dataclasses.dataclass(frozen=True)
class ComparedModels:
    models: list[ModelResults]  # the base first
    questions: list[Question]
    notices: list[str]


def compare(
    names: Sequence[str], rows: RowSettings, reader: ReaderSettings, settings: AnswerSettings, stream: TextIO
) -> ComparedModels:
    display, records = Display(stream), list(map(record_of, names))
    lead = next((index for index in (*range(1, len(names)), 0) if records[index]), 1)  # whose training sets the format
    stated = {name: value for name, value in (vars(rows) | vars(reader)).items() if value not in (None, ())}
    stated |= {"validation_file": stated.pop("test_file"), "do_train": False, "compile": "off", "report_to": "none"}
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="truestep-compare-")))
        sources = [stack.enter_context(open_model(name, rows.trust_remote_code, display.notice)) for name in names]
        models = [ModelResults(name, source.folder) for name, source in zip(names, sources, strict=True)]
        stated |= {"model_name_or_path": sources[0].folder, "output_dir": str(root / "rewards")}
        task, asking, flags = _how_to_score(records[lead], sources[lead], rows, stated, display)
        asking = asking if settings.generate else None
        changed = (name for name, value in vars(settings).items() if value != getattr(AnswerSettings, name))
        if not asking and (unused := next((name for name in changed if name != "generate"), None)):
            raise UsageError(f"--{unused} is for a language model's answers to prompts, and there are none.")
        if records[lead].get("data", {}).get("tools"):
            display.notice(f"Warning: {names[lead]} was trained with --tools, which are neither offered nor run here.")
        for name, own in zip(names, records, strict=True):
            if own and (notice := overlap_notice(name, own, _test_files(job_of(flags)))):
                display.notice(notice)
        if asking:
            if bad := asking.drop_bad_answers(task):
                display.notice(f"The answers of {plural(bad, 'row')} are marked as bad, and are nothing to match.")
            limits = (own.get("data", {}).get("max_completion_length") or 0 for own in records)
            asking.max_new_tokens = settings.max_new_tokens or max(asking.max_new_tokens, *limits)
            _score_answers(models, asking, job_of(flags), settings, display, stream)
        if task:
            if task.needs_reference(trains=False):
                flags["ref_model"] = common_reference(records) or sources[0].folder
            _score_task(models, flags, root, display, stream)
    _set_against_base(models, display)
    return ComparedModels(models, asking.questions if asking else [], display.notices)


def _how_to_score(
    record: Mapping[str, Any], trained: ModelSource, rows: RowSettings, stated: dict[str, Any], display: Display
) -> tuple[Task | None, Asking | None, dict[str, Any]]:
    """The task whose loss the rows have, their questions, and the flags that read them as the `trained` run did."""
    flags = (row_flags(record) if rows.task in (None, record.get("task")) else {}) | stated
    asking = _asking(job_of(flags), trained, rows, flags)
    if not (asking and asking.has_images):
        flags.pop("max_pixels", None)
    if trains_on_rollouts(record) and not rows.task:
        return None, asking, flags
    # Rows that do not suit the run's own task may suit another: conversations, after training on preferences.
    elsewhere = {name: flags[name] for name in OF_ANY_TASK if name in flags} | stated
    task, flags = _task_for([flags, elsewhere] if asking else [flags], trained, asking, display)
    return task, asking, flags


def _test_files(job: Job) -> list[Source]:
    return find_sources(job.data, Candidates(job.data, job.task_flags).reading, need_train=False).validation


def _asking(job: Job, trained: ModelSource, rows: RowSettings, flags: Mapping[str, Any]) -> Asking | None:
    """None unless the models write text, and the rows have prompts."""
    table, config, prompt = _test_files(job)[0].open(), trained.config, flags.get("prompt_column")
    if not (config.is_encoder_decoder and config.architectures and trained.kind is None):
        if table.documents or not (trained.kind == LANGUAGE_MODEL or (trained.kind is None and sees_images(config))):
            return None
        if not choose_prompt(table, prompt):  # pairs may be whole conversations
            prompt = flags.get("chosen_column") or named(table, CHOSEN)
            if not (prompt and holds_conversations(table, prompt)):
                return None
    answer = flags.get("completion_column") or (
        None if prompt == flags.get("chosen_column") else flags.get("chosen_column")
    )
    rows = dataclasses.replace(rows, prompt_column=prompt, completion_column=answer)
    has_images = sees_images(config) and bool(image_stamps(table))
    return Asking(table, rows, trained.tokenizer(), config, job.data.max_pixels, has_images=has_images)


def _task_for(
    choices: list[dict[str, Any]], trained: ModelSource, asking: Asking | None, display: Display
) -> tuple[Task | None, dict[str, Any]]:
    """The task whose loss the rows have, and the first of the `choices` of flags that reads them."""
    refusals = []
    for flags in choices:
        job = job_of(flags)
        candidates = Candidates(job.data, job.task_flags)
        for task in candidates.tasks:
            task.config = trained.config
        sources = find_sources(job.data, candidates.reading, need_train=False)
        try:
            task, schema = candidates.choose((with_images(candidates, sources) or sources).validation[0].open())
        except UsageError as refusal:
            refusals.append(refusal)
            continue
        if asking is None or schema.target or asking.has_answers:
            return task, flags
    if asking is None:
        raise refusals[0]
    display.notice(f"There is no loss to compare: {refusals[0] if refusals else 'the rows have no answers.'}")
    return None, choices[0]


def _score_task(
    models: list[ModelResults], flags: dict[str, Any], root: Path, display: Display, stream: TextIO
) -> None:
    for number, model in enumerate(models):
        own_flags = flags | {"model_name_or_path": model.folder, "output_dir": str(root / str(number))}
        display.line(f"Scoring {model.name}.")
        try:
            model.task = _scores(model.name, own_flags, display, None if number else stream)  # notices repeat
        except UsageError as refusal:
            if not model.answers:
                raise
            display.notice(f"The loss of {model.name} is left out: {refusal}")


def _scores(name: str, flags: dict[str, Any], display: Display, stream: TextIO | None) -> TaskScores:
    try:
        return task_scores(job_of(flags), stream)
    except AbsentWeights:
        display.notice(
            f"{name} has no head for this task, so it is scored with a new one, as at the start of training."
        )
        return task_scores(job_of(flags | {"do_train": True, "train_file": flags["validation_file"]}), None)


@contextlib.contextmanager
def _rewards(job: Job, settings: AnswerSettings, stream: TextIO) -> Iterator[list[AnswerRewards | None]]:
    """The reward functions and the reward model. They are loaded first, so that a wrong name costs no answers."""
    with open_job_context(job, stream=stream) as context:
        state_of(context).description["model"] = {"trust_remote_code": job.model.trust_remote_code}
        named = settings.reward_funcs, [settings.reward_model] if settings.reward_model else []
        yield [AnswerRewards(own, state_of(context)) if own else None for own in named]


def _score_answers(
    models: list[ModelResults], asking: Asking, job: Job, settings: AnswerSettings, display: Display, stream: TextIO
) -> None:
    questions, judged = asking.questions, list[np.ndarray]()
    if too_long := asking.too_long():
        display.notice(f"`stops` leaves out {plural(len(too_long), 'row')} with an answer past --max_new_tokens.")
    with _rewards(job, settings, stream) as (functions, judge):
        for model in models:
            model.answers = asking.answers(model.folder, settings, stream)
            scores = list(map(scores_of, questions, model.answers))
            columns = {name: [own[name] for own in scores] for name in scores[0]}
            columns |= functions(questions, model.answers) if functions else {}
            model.by_row = {name: np.array(values, float) for name, values in columns.items()}
            model.by_row["stops"][too_long] = np.nan
            if judge:
                judged += map(np.array, judge(questions, model.answers).values())
                model.by_row[WIN_RATE] = (1 + np.sign(judged[-1] - judged[0])) / 2  # a tie counts half
    if not asking.reads_calls:
        display.notice("Tool calls are not scored, as a model's chat template does not write them as JSON.")
        for model in models:
            model.by_row = {name: values for name, values in model.by_row.items() if name not in SCORES_OF_CALLS}


def _set_against_base(models: list[ModelResults], display: Display) -> None:
    for model in models[1:]:
        model.differences = list(_differences(models[0], model, display))
        if not model.differences:
            raise UsageError(
                f"There is nothing to compare {model.name} by. Give rows with answers, and let it generate."
            )
    if (most := max(each.rows for each in models[1].differences)) < LEAST_ROWS:
        display.notice(f"Warning: nothing can be told from {plural(most, 'row')}. Give {LEAST_ROWS} at the very least.")


def _differences(base: ModelResults, model: ModelResults, display: Display) -> Iterator[Difference]:
    if base.task and model.task and np.array_equal(base.task.weights, model.task.weights):
        for name in (name for name in base.task.scores if name in model.task.scores):
            yield difference(name, base.task.scores[name], model.task.scores[name])
    elif base.task and model.task:
        display.notice(f"{model.name} has other tokens for these rows than {base.name}, so its loss is left out.")
        model.task = None
    for name, values in base.by_row.items():
        if not (lacking := np.isnan(values + model.by_row[name])).all():
            yield difference(name, *(mean_score(own[~lacking]) for own in (values, model.by_row[name])))
