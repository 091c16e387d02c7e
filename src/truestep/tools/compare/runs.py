"""What the compared runs' records tell: how their rows were read, and whether they trained on the test rows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from truestep.config.job import Job, ReaderSettings, TaskSettings
from truestep.config.resolve import resolve_job
from truestep.config.stated import Stated
from truestep.data.readers.sources import Source
from truestep.errors import UsageError
from truestep.jobs.flags import job_flags
from truestep.jobs.summary import summarize_rows
from truestep.loop.record.own_files import read_models_record
from truestep.tasks.registry import Candidates, task_classes
from truestep.tasks.rollouts import PromptTask

OF_ANY_TASK = ("max_seq_length", "max_pixels", "use_chat_template")
_OF_THE_ROWS = ("text_columns", "max_seq_length", "max_pixels", "task_name")


def record_of(name: str) -> dict[str, Any]:
    """Empty unless one of the tasks has trained the model."""
    record = read_models_record(Path(name))
    return record if record.get("task") in task_classes() and record.get("status") != "evaluated" else {}


def trains_on_rollouts(record: Mapping[str, Any]) -> bool:
    return bool(record) and issubclass(task_classes()[record["task"]], PromptTask)


def row_flags(record: Mapping[str, Any]) -> dict[str, Any]:
    """The flags by which a run read its rows. None of them names code to run, as a record may be anyone's."""
    homes, stated = Stated(job_flags()).homes, record.get("data", {})
    if trains_on_rollouts(record):
        return {"prompt_column": stated["prompt_column"]} if stated.get("prompt_column") else {}
    own = vars(task_classes()[record["task"]].settings_class()) if record else {}
    names = [name for name in stated if name in _OF_THE_ROWS or (name in own and issubclass(homes[name], TaskSettings))]
    flags = {name: stated[name] for name in names if stated[name] not in (None, []) and name != "ref_model"}
    if "use_chat_template" in own and "use_chat_template" not in stated:  # a release without that flag used none
        flags["use_chat_template"] = False
    return flags | ({"task": record["task"]} if record else {})


def common_reference(records: Sequence[Mapping[str, Any]]) -> str | None:
    """The reference that all of these runs were trained against. As the reference, one of them would always win."""
    names = {(own and (own["data"].get("ref_model") or own["model"]["model_name_or_path"])) or None for own in records}
    return names.pop() if len(names) == 1 and len({own.get("task") for own in records}) == 1 else None


def job_of(flags: Mapping[str, Any]) -> Job:
    stated = Stated(job_flags())
    for name, value in flags.items():
        stated.state(name, value, f"--{name}")
    return resolve_job(stated, None)


def overlap_notice(name: str, record: Mapping[str, Any], tested: Sequence[Source]) -> str | None:
    data = record.get("data", {})
    flags = {
        flag: data[flag]
        for flag in ("train_file", "max_train_samples", *vars(ReaderSettings()))
        if data.get(flag) is not None
    }
    flags |= row_flags(record) | {"task": record["task"]}
    try:
        if "train_file" not in flags:
            raise UsageError("it had no --train_file.")
        job = job_of(flags)
        summary = summarize_rows(Candidates(job.data, job.task_flags), tested=tested)
        if "test" not in summary:
            raise UsageError(summary["notices"][-1])
    except UsageError as error:
        return f"The test rows could not be looked for in the training data of {name}: {error}"
    if not (count := summary["test"].get("also_in_training")):
        return None
    share = f"{count:,} of the {summary['test']['rows']:,} test rows"
    return f"Warning: {share} are also in the training data of {name}, which flatters its scores."
