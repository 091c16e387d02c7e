"""What the commands that take `train`'s flags share."""

import dataclasses
import glob
import os
import sys
from collections.abc import Container
from pathlib import Path

from truestep.config.fields import Settings, setting
from truestep.config.job import NO_EVALUATION_DATA, DataSettings, HubSettings, Job, ModelSettings, RunSettings
from truestep.config.layout import Layout
from truestep.config.recipe import Recipe
from truestep.config.resolve import resolve_job
from truestep.config.stated import Stated
from truestep.errors import UsageError
from truestep.launch.environment import read_placement
from truestep.tasks.registry import settings_groups


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceSettings(Settings):
    """The devices."""

    use_cpu: bool = setting(False, "Leave the GPUs unused.")


def job_flags() -> list[type[Settings]]:
    return [ModelSettings, DataSettings, *settings_groups(), Recipe, Layout, RunSettings, HubSettings, DeviceSettings]


def set_environment(stated: Stated) -> None:
    """Exports the Hub's and the devices' settings. Call this before torch is imported, also in a rank."""
    stated.build(HubSettings).export()
    if stated["use_cpu"]:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def resolve_for_tool(stated: Stated, *, needs_task: bool) -> Job:
    """Resolves the job for a command that takes `train`'s flags, and starts short runs of its own."""
    if read_placement() is not None:
        raise UsageError("This command starts its own ranks. Run it without a launcher, and give --num_processes.")
    job = resolve_job(stated, None)
    if needs_task:
        refuse_missing(dataclasses.replace(job, run=RunSettings(do_train=job.run.do_train)), stated)
    if unused := [name for name in stated.origins if stated.homes[name] is RunSettings]:
        stated.notices.append(f"Ignored, since no run is kept: {', '.join(unused)}.")
    for notice in stated.notices:
        print(notice, file=sys.stderr)
    set_environment(stated)
    return job


def require_output_dir(job: Job, stated: Stated) -> None:
    if job.run.output_dir is None:
        stated.problems.append("--output_dir is missing. Name a folder for the run.")
    elif Path(job.run.output_dir).is_file():
        stated.problems.append(f"--output_dir {job.run.output_dir} is a file. Name a folder.")


def note_launchers_restarts(job: Job, stated: Stated) -> None:
    if job.run.max_restarts > int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        stated.notices.append("--max_restarts is ignored: under a launcher, give it to the launcher.")


def refuse_missing(job: Job, stated: Stated) -> None:
    """Refuses a job that lacks its model or its data, which can be seen without starting a rank."""
    data = job.data
    if job.model.model_name_or_path is None:
        stated.problems.append("--model_name_or_path is missing. Give a Hugging Face model's name, or its folder.")
    if not (data.train_file or data.names_datasets) and job.run.do_train:
        stated.problems.append("There is no training data. Give --train_file, --dataset_name or --task_name.")
    may_have_split = data.names_datasets and not data.train_file
    if not (data.validation_file or data.validation_split_percentage or may_have_split) and job.run.needs_evaluation:
        stated.problems.append(NO_EVALUATION_DATA)
    refuse_missing_files(stated, job.sources)


def refuse_missing_files(stated: Stated, in_memory: Container[str] = ()) -> None:
    for name in ("train_file", "validation_file", "test_file", "sample_prompts"):
        for path in [stated[name]] if isinstance(stated[name], str) else stated[name] or ():
            if not (path in in_memory or Path(path).exists() or glob.glob(path, recursive=True)):  # noqa: PTH207
                stated.problems.append(f"{stated.origins[name]}: {path} does not exist. Check the path.")
    stated.raise_problems()
