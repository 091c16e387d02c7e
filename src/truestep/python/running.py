"""Runs a call of `truestep.train`, in this process or in ranks of its own."""

import contextlib
import dataclasses
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from truestep.config.job import HubSettings, Job
from truestep.engines.agreement import on_chief
from truestep.engines.ranks import join_ranks
from truestep.errors import UsageError, Wording, in_wording
from truestep.jobs.flags import note_launchers_restarts
from truestep.jobs.run import open_job_context, run_job
from truestep.launch.environment import Placement, put_scripts_on_path
from truestep.loop.callbacks import Callback
from truestep.loop.record.own_files import read_record
from truestep.python import loaded
from truestep.python.arguments import Call, resolve_call, wording
from truestep.python.internals import borrowing_process
from truestep.python.result import TrainResult, result_of


def run_call(arguments: dict[str, Any], callbacks: Sequence[Callback], placement: Placement | None) -> TrainResult:
    with in_wording(words := wording(arguments)):
        call = resolve_call(arguments, placement.world_size if placement else None)
        callbacks = _checked(callbacks, call.job)
        with (
            borrowing_process(call.stated.build(HubSettings), is_rank=bool(placement)),
            _with_model_written(call, is_rank=bool(placement)) as (job, phrases),
            in_wording(words := Wording(words.arguments, {**words.phrases, **phrases})),
        ):
            return result_of(job, _run(job, call, callbacks, words, is_rank=bool(placement)), call.model)


def _run(job: Job, call: Call, callbacks: Sequence[Callback], words: Wording, *, is_rank: bool) -> dict[str, Any]:
    layout, hides_gpus = job.layout, call.stated["use_cpu"] and torch.cuda.is_available()
    # DeepSpeed and FSDP keep state for the life of a process, so they too get one of their own.
    if not is_rank and (layout.num_processes != 1 or layout.engine != "torch" or job.run.max_restarts or hides_gpus):
        from truestep.python.ranks import run_on_ranks

        variables = {"CUDA_VISIBLE_DEVICES": ""} if hides_gpus else {}
        return run_on_ranks(job, call.stated.notices, callbacks, words, variables)
    if hides_gpus:
        raise UsageError("--use_cpu comes too late under a launcher. Use `truestep launch --cpu`.")
    note_launchers_restarts(job, call.stated)
    put_scripts_on_path()
    with open_job_context(job, call.stated.notices, sys.stdout) as context:
        return run_job(job, context, callbacks)


def _checked(callbacks: Any, job: Job) -> list[Callback]:
    callbacks = list(callbacks or ()) if isinstance(callbacks, Sequence | None) else [callbacks]
    for each in callbacks:
        if not isinstance(each, Callback):
            remedy = "For transformers' callbacks, use `truestep.hf.Trainer`." * hasattr(each, "on_step_end")
            raise UsageError(f"callbacks has {each!r}. Give instances of truestep.Callback. {remedy}".strip())
    if callbacks and not job.run.do_train:
        raise UsageError("callbacks are called in training, and there is none with --do_train false. Drop them.")
    return callbacks


@contextlib.contextmanager
def _with_model_written(call: Call, *, is_rank: bool) -> Iterator[tuple[Job, dict[str, str]]]:
    """Yields the job, and what messages call the files. Under a launcher, all ranks start from the chief's model."""
    if call.model is None:
        yield call.job, {}
        return
    job, run = call.job, Path(str(call.job.run.output_dir)).absolute()
    with contextlib.ExitStack() as stack:

        def write() -> tuple[Any, str]:
            if is_rank:  # the run's folder is the one that all hosts see
                run.mkdir(parents=True, exist_ok=True)
            folder = tempfile.TemporaryDirectory(prefix=".truestep-model-", dir=run if is_rank else None)
            scratch, before = stack.enter_context(folder), set(run.glob("base-model-*"))
            stack.callback(_remove_unused_bases, run, before)
            return loaded.write_out(call.model, job, Path(scratch)), scratch

        if is_rank:
            with join_ranks(job.layout.ddp_timeout) as ranks:
                written, scratch = ranks.broadcast(on_chief(ranks, write))  # type: ignore[misc]
        else:
            written, scratch = write()
        call.stated.notices += written.notices
        phrases = {f"{scratch}/{part}": "the given model" for part in ("model", "adapter")}
        yield dataclasses.replace(job, loaded=written), phrases


def _remove_unused_bases(run: Path, before: set[Path]) -> None:
    """That of a call which was refused."""
    for folder in set(run.glob("base-model-*")) - before:
        if read_record(run).get("base_model") != str(folder):
            shutil.rmtree(folder)
