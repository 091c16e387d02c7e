"""`truestep train`: resolves the job, then starts its ranks or is one."""

import dataclasses
import os
import sys
from typing import Any

from truestep.cli.flags import FlagParser
from truestep.cli.output import labelled, print_json, stdout_reserved
from truestep.config.fields import Settings, setting
from truestep.config.job import Job
from truestep.config.resolve import resolve_job
from truestep.config.stated import Stated
from truestep.config.urls import without_secrets
from truestep.errors import RestartNeeded
from truestep.jobs.flags import (
    job_flags,
    note_launchers_restarts,
    refuse_missing,
    refuse_missing_files,
    require_output_dir,
    set_environment,
)
from truestep.launch.environment import put_scripts_on_path, read_placement
from truestep.launch.failures import reporting_failures


@dataclasses.dataclass(frozen=True, kw_only=True)
class CommandSettings(Settings):
    """This command."""

    dry_run: bool = setting(False, "Show every resolved setting and where it came from, and stop.")


def build_parser() -> FlagParser:
    description = "Fine-tune a Hugging Face model. The same command again resumes. Trainer's spellings work too."
    return FlagParser("train", description, [*job_flags(), CommandSettings], usage="[FILE.yaml] [flags]")


def run(argv: list[str]) -> int:
    placement = read_placement()
    stated, options = build_parser().parse(argv)
    is_chief = placement is None or placement.rank == 0
    job = resolve_job(stated, placement.world_size if placement else None, options.config)
    command = stated.build(CommandSettings)
    job = dataclasses.replace(job, command=("truestep", "train", *without_secrets(argv)))
    set_environment(stated)
    if command.dry_run:
        refuse_missing_files(stated)
        if is_chief:
            _show(job, stated, options.json)
        return 0
    require_output_dir(job, stated)
    refuse_missing(job, stated)
    put_scripts_on_path()

    rank_command = [sys.executable, "-m", "truestep", "train", *argv]
    if placement is None and (job.layout.num_processes != 1 or job.run.max_restarts):
        from truestep.launch.ranks import run_ranks

        return run_ranks(rank_command, job.layout.num_processes or 1, max_restarts=job.run.max_restarts)
    note_launchers_restarts(job, stated)

    environment = dict(os.environ)
    try:
        summary = _train(job, stated.notices, quiet=options.json)
    except RestartNeeded as error:
        if placement is not None:
            raise
        print(f"{error}\nRestarting.", file=sys.stderr, flush=True)
        # A lone process has no launcher, and only a new program gets all of its memory back.
        os.execve(sys.executable, rank_command, environment | {"TORCHELASTIC_RESTART_COUNT": "1"})
    if options.json and is_chief:
        print_json(summary)
    return 0


def _train(job: Job, notices: list[str], *, quiet: bool) -> dict[str, Any]:
    with reporting_failures(), stdout_reserved(quiet):
        from truestep.loop import signals

        signals.install()  # before the slow imports, so that a signal during them only asks for a stop
        from truestep.jobs.train import train

        return train(job, notices, quiet=quiet)


def _show(job: Job, stated: Stated, as_json: bool) -> None:
    with stdout_reserved():
        from truestep.jobs.dry_run import derived_settings
        from truestep.loop.record.display import Display

        derived, notices = derived_settings(job, Display(sys.stderr))
    stated.notices += notices
    groups = job.as_dicts()
    origins = {name: stated.origins.get(name, "the default") for values in groups.values() for name in values}
    for values in groups.values():
        for name in (name for name in values if derived.get(name) not in (None, values[name])):
            if values[name] in (None, (), []) or name == "learning_rate":
                values[name], origins[name] = derived[name], "the job"
    if as_json:
        print_json({**groups, "origins": origins, "notices": stated.notices})
        return
    for group, values in groups.items():
        print(group)
        for name, value in values.items():
            print(f"  {name:<30}{'none' if value in (None, (), []) else value!s:<24} {origins[name]}")
    for notice in stated.notices:
        print(labelled(notice))
