"""From a resolved job to a trial and the arguments of `fit`."""

import contextlib
import dataclasses
import datetime
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from truestep.api import open_context
from truestep.config.as_json import finite_or_null
from truestep.config.job import Job, RunSettings
from truestep.config.units import Batch
from truestep.data.readers.files import find_files
from truestep.errors import UsageError
from truestep.loop.context import Context, state_of
from truestep.loop.resume import stored_identity
from truestep.loop.trainer import Trainer
from truestep.models import loading
from truestep.models.origin import commit_of
from truestep.tasks.misfits import AnotherJob
from truestep.tasks.prepare import PreparedData, SplitBuilder
from truestep.tasks.registry import Candidates
from truestep.tasks.samples import Samples
from truestep.tasks.trial import DAY, ModelTrial


def open_job_context(
    job: Job, notices: Sequence[str] = (), stream: TextIO | None = None
) -> contextlib.AbstractContextManager[Context]:
    run = job.run
    if run.do_train and _is_models_folder(job):
        raise UsageError("--output_dir is the model's own folder, and the run would replace it. Choose another.")
    return open_context(
        job.recipe,
        job.layout,
        run.output_dir,
        overwrite=run.overwrite_output_dir,
        report_to=run.report_to,
        notices=notices,
        stream=stream,
    )


def run_job(job: Job, context: Context) -> dict[str, Any]:
    state = state_of(context)
    state.folder.inputs += _inputs(job)
    if not job.run.do_train:
        if "recipe" in state.folder.record and not _is_models_folder(job):
            raise UsageError(f"{context.output_dir} holds another model's run. Choose another --output_dir.")
        state.folder.check_evaluation()
    trial = build_trial(job, context)
    samples = [Samples(job.run.sample_prompts, trial, context)] if job.run.sample_prompts else []
    trainer = Trainer(trial, context, samples)
    if job.run.do_train:
        results = trainer.fit(**fit_options(job.run, trial))
        context.notice(f"The model is in {context.output_dir}.")
    else:
        results = trainer.evaluate()
        state.display.evaluation(0, results)
        state.folder.keep_evaluation(finite_or_null(results))
    summary = {"output_dir": str(context.output_dir), "step": context.step, "notices": state.display.notices}
    return summary | finite_or_null(results)


def build_trial(job: Job, context: Context) -> ModelTrial:
    name, trust, state = job.model.model_name_or_path, job.model.trust_remote_code, state_of(context)
    assert name is not None
    loading.check_revision(name, job.model.model_revision)
    groups, resumed = (
        job.as_dicts(),
        stored_identity(state, job.run.resume_from_checkpoint) if job.run.do_train else None,
    )
    job = _at_the_runs_commit(job, state.folder.record) if resumed else job
    revision = job.model.model_revision
    with state.display.waiting(f"loading the tokenizer of {name}"):
        config, tokenizer = loading.load_config(name, trust, revision), loading.load_tokenizer(name, trust, revision)
    day = (resumed or {}).get(DAY) or context.distributed.broadcast(datetime.date.today().isoformat())
    try:
        data = _prepare(job, context, config, tokenizer, day)
    except AnotherJob:
        if not resumed:
            raise
        named = dataclasses.replace(job, task_flags=job.task_flags | {"task": resumed.get("task")})
        data = _prepare(named, context, config, tokenizer, day)  # it began before such data was refused
    if data.chat_template:
        tokenizer.chat_template = data.chat_template
    state.description |= {"task": data.task.name, "model_commit": commit_of(name, revision)}
    state.description |= {**{name: groups[name] for name in ("model", "data", "run")}}
    with state.display.waiting(f"loading {name}"):
        trial = pkgutil.resolve_name(data.task.trial)(context, job, config, tokenizer, data, resumed)
    context.notice(_headline(context, trial))
    return trial


def fit_options(run: RunSettings, trial: ModelTrial) -> dict[str, Any]:
    if run.metric_for_best_model and trial.data.eval is not None:
        known = trial.metric_names()
        if run.metric_for_best_model.removeprefix("eval_") not in known:
            raise UsageError(
                f"--metric_for_best_model cannot be {run.metric_for_best_model}. Choose: {', '.join(known)}."
            )
    return {
        "reporting_period": Batch(run.logging_steps),
        "validation_period": run.validation_period,
        "checkpoint_period": run.checkpoint_period,
        "checkpoint_policy": "best" if run.keeps_best else "none",
        "latest_checkpoint": run.resume_from_checkpoint,
        "step_zero_validation": run.eval_on_start,
        "profiling_enabled": run.profile,
        "save_total_limit": run.save_total_limit,
        "metric_for_best_model": run.metric_for_best_model,
        "greater_is_better": run.greater_is_better,
        "load_best_model_at_end": run.load_best_model_at_end,
    }


def _at_the_runs_commit(job: Job, record: dict[str, Any]) -> Job:
    """A resume is not refused because the model's branch on the Hub has moved on."""
    is_same_model = record.get("model", {}).get("model_name_or_path") == job.model.model_name_or_path
    revision = job.model.model_revision or (record.get("model_commit") if is_same_model else None)
    return dataclasses.replace(job, model=dataclasses.replace(job.model, model_revision=revision))


def _inputs(job: Job) -> list[Path]:
    named = filter(None, (job.data.train_file, job.data.validation_file, job.run.sample_prompts))
    files = [file for name in named for file in find_files(name)[0]]
    others = filter(None, (job.model.model_name_or_path, job.data.dataset_name, *job.settings_files))
    return [Path(path) for path in (*files, *others)]


def _is_models_folder(job: Job) -> bool:
    assert job.run.output_dir is not None and job.model.model_name_or_path is not None
    return Path(job.run.output_dir).resolve() == Path(job.model.model_name_or_path).resolve()


def _prepare(job: Job, context: Context, config: Any, tokenizer: Any, day: str) -> PreparedData:
    run, candidates = job.run, Candidates(job.data, job.task_flags)
    max_length = loading.resolve_max_length(job.data.max_seq_length, config, tokenizer)
    with state_of(context).display.stages("data") as progress:
        data = SplitBuilder(candidates, tokenizer, config, max_length, progress, day).prepare(need_train=run.do_train)
    for notice in data.notices:
        context.notice(notice)
    evaluates_in_training = run.asked_validation_period or run.eval_on_start
    if data.eval is None and (run.do_eval or not run.do_train or evaluates_in_training):
        raise UsageError("Evaluation is asked for, but there is no evaluation data. Give --validation_file.")
    return dataclasses.replace(data, eval=None) if run.do_eval is False and not evaluates_in_training else data


def _headline(context: Context, trial: ModelTrial) -> str:
    layout, data, size = context.layout, trial.data, context.distributed.size
    engine = (
        f"ZeRO-{layout.zero_stage}" if layout.engine == "deepspeed" else "FSDP" if layout.engine == "fsdp" else "DDP"
    )
    counts = [f"{len(store):,} {use}" for use, store in (("training", data.train), ("evaluation", data.eval)) if store]
    how = [
        f"{size} rank{'s' * (size > 1)} on {context.device.type}",
        *([engine] if engine != "DDP" or size > 1 else []),
        layout.mixed_precision.replace("no", "fp32"),
        "packed" if trial.path.shape.packed else "padded",
        f"compile {layout.compile}",
    ]
    return (
        f"{data.task.name} with {type(trial.path.model).__name__}: {' and '.join(counts)} examples; {', '.join(how)}."
    )
