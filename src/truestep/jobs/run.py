"""From a resolved job to a trial and the arguments of `fit`."""

import contextlib
import dataclasses
import datetime
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from truestep.api import open_context
from truestep.config.as_json import finite_or_null
from truestep.config.job import Job, RunSettings
from truestep.data.readers.files import find_files
from truestep.errors import UsageError
from truestep.jobs.data import prepare_data
from truestep.jobs.memory.start import fit_memory
from truestep.jobs.migrations import DAY, migrate_first_release
from truestep.jobs.models import models_for
from truestep.jobs.publishing.publisher import Publisher
from truestep.jobs.samples import Samples
from truestep.jobs.scoring import keep_details, score_test
from truestep.loop.callbacks import Callback, EarlyStopping
from truestep.loop.context import Context, state_of
from truestep.loop.final_model import refuse_outdated_model
from truestep.loop.record.own_files import EVAL_DETAILS, EVAL_RESULTS, TEST_DETAILS, TEST_RESULTS
from truestep.loop.resume import stored_state
from truestep.loop.trainer import Trainer
from truestep.models.starting_point import is_template_text, starting_point
from truestep.tasks.trial import ModelTrial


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
        checkpoint_url=run.checkpoint_url,
    )


def run_job(job: Job, context: Context, callbacks: Sequence[Callback] = ()) -> dict[str, Any]:
    state, run = state_of(context), job.run
    state.folder.inputs += _inputs(job)
    if not run.do_train and "recipe" in state.folder.record and not _is_models_folder(job):
        raise UsageError(f"{context.output_dir} holds another model's run. Choose another --output_dir.")
    trial = build_trial(job, context)
    publisher = Publisher(run, state)
    names = [EVAL_RESULTS, *[EVAL_DETAILS] * trial.has_details] if trial.data.eval else []
    names += [TEST_RESULTS, *[TEST_DETAILS] * trial.has_details] if trial.data.test else []
    if run.do_train:
        state.folder.will_write += names
        callbacks = [*_callbacks(run, trial, context), *callbacks]
        results = Trainer(trial, context, callbacks).fit(**fit_options(run, trial))
    else:
        _callbacks(run, trial, context)  # to refuse what needs training
        state.folder.check_room(names)
        results = Trainer(trial, context).evaluate() if trial.data.eval else {}
        state.folder.keep({}, renames=names)
        if results:
            state.display.evaluation(0, results)
            state.folder.keep({EVAL_RESULTS: finite_or_null(results)})
    keep_details(trial, context, results, again=not run.do_train)
    results |= score_test(trial, context, again=not run.do_train)
    if run.do_train:
        context.notice(f"The model is in {context.output_dir}.")
        publisher.publish(results)
    summary = {"output_dir": str(context.output_dir), "step": context.step, "notices": state.display.notices}
    return summary | finite_or_null(results)


def build_trial(job: Job, context: Context) -> ModelTrial:
    name, state, groups = job.model.model_name_or_path, state_of(context), job.as_dicts()
    stored = stored_state(state, job.run.resume_from_checkpoint) if job.run.do_train else None
    resumed = stored["identity"] if stored else None
    job = _at_the_runs_commit(job, state.folder.record) if resumed else job
    others = [own for flag, own in job.task_flags.items() if flag.endswith(("_model", "_model_name_or_path"))]
    models = [None if job.loaded else name, *others]
    for folder in filter(None, models) if resumed is None else ():  # A stored run needs the models that it began with.
        state.folder.on_chief(functools.partial(refuse_outdated_model, Path(folder)))
    with state.display.waiting(f"loading the tokenizer of {name}"):
        start = starting_point(job.model, job.loaded, job.tokenizer)
    day = (resumed or {}).get(DAY) or context.distributed.broadcast(datetime.date.today().isoformat())
    data = prepare_data(job, start, day, resumed, state.display)
    if not (job.states_rate or data.task.has_former_defaults):
        state.recipe = dataclasses.replace(state.recipe, learning_rate=data.task.learning_rate)
    if data.chat_template:
        start.tokenizer.chat_template = data.chat_template
    state.description |= {"task": data.task.name, "command": job.command}
    state.description["base_model"], state.description["model_commit"] = start.origin
    state.description |= {group: groups[group] for group in ("model", "data", "run")}
    with state.display.waiting(f"loading {name}"):
        if job.run.do_train:
            fit_memory(job, start, data, state, resumes=resumed is not None)
        trial = data.trial_class(context, models_for(job, start, data, state, resumed), data)
        state.description["shares_prefixes"] = trial.shares_prefixes
    if stored:
        migrate_first_release(stored, data, trial, state)
    context.notice(_headline(context, trial))
    return trial


def _callbacks(run: RunSettings, trial: ModelTrial, context: Context) -> list[Callback]:
    callbacks: list[Callback] = [Samples(run.sample_prompts, trial, context)] if run.sample_prompts else []
    if patience := run.early_stopping_patience:
        metric = run.metric_for_best_model or "loss"
        callbacks.append(EarlyStopping(metric, patience=patience, greater_is_better=run.greater_is_better))
    return callbacks


def fit_options(run: RunSettings, trial: ModelTrial) -> dict[str, Any]:
    if run.metric_for_best_model and trial.data.eval is not None:
        known = trial.metric_names()
        if run.metric_for_best_model.removeprefix("eval_") not in known:
            raise UsageError(
                f"--metric_for_best_model cannot be {run.metric_for_best_model}. Choose: {', '.join(known)}."
            )
    return {
        "reporting_period": run.reporting_period,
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
    is_same_model = record.get("base_model") == job.model.model_name_or_path
    revision = job.model.model_revision or (record.get("model_commit") if is_same_model else None)
    return dataclasses.replace(job, model=dataclasses.replace(job.model, model_revision=revision))


def _inputs(job: Job) -> list[Path]:
    model, named = job.model, filter(None, (*job.data.files, job.run.sample_prompts))
    files = [file for name in named if name not in job.sources for file in find_files(name)[0]]
    template = None if is_template_text(model.chat_template or "") else model.chat_template
    folders = [job.data.dataset_name, *(part["path"] for part in job.data.datasets or ())]
    others = (model.model_name_or_path, model.tokenizer_name, template, *folders)
    return [Path(path) for path in (*files, *others, *job.settings_files) if path]


def _is_models_folder(job: Job) -> bool:
    assert job.run.output_dir is not None and job.model.model_name_or_path is not None
    return Path(job.run.output_dir).resolve() == Path(job.model.model_name_or_path).resolve()


def _headline(context: Context, trial: ModelTrial) -> str:
    layout, data, size = context.layout, trial.data, context.distributed.size
    engine = (
        f"ZeRO-{layout.zero_stage}" if layout.engine == "deepspeed" else "FSDP" if layout.engine == "fsdp" else "DDP"
    )
    uses = {"training": data.train, "evaluation": data.eval, "test": data.test}
    counts = [f"{len(own):,} {use}" for use, own in uses.items() if own]
    examples = " and ".join(filter(None, [", ".join(counts[:-1]), counts[-1]]))
    how = [
        f"{size} rank{'s' * (size > 1)} on {context.device.type}",
        *([engine] if engine != "DDP" or size > 1 else []),
        layout.mixed_precision.replace("no", "fp32") + ("" if layout.master_weights else " without master weights"),
        "packed" if trial.path.shape.packed else "padded",
        f"compile {layout.compile}",
    ]
    return f"{data.task.name} with {type(trial.path.model).__name__}: {examples} examples; {', '.join(how)}."
