"""From a resolved job to a trial and the arguments of `fit`."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from truestep.api import open_context
from truestep.config.as_json import as_json, finite_or_null
from truestep.config.job import Job, RunSettings
from truestep.config.units import Batch, Epoch, TrainUnit
from truestep.errors import UsageError
from truestep.inference.text import remember_separator
from truestep.loop.context import Context
from truestep.loop.record.folder import EVAL_RESULTS
from truestep.loop.trainer import Trainer
from truestep.models import loading
from truestep.tasks.causal_lm.trial import LanguageModelTrial
from truestep.tasks.classification.trial import ClassificationTrial, describe_labels
from truestep.tasks.prepare import PreparedData, prepare
from truestep.tasks.samples import Samples
from truestep.tasks.trial import ModelTrial


def open_job_context(
    job: Job, notices: Sequence[str] = (), stream: TextIO | None = None
) -> contextlib.AbstractContextManager[Context]:
    run = job.run
    if run.do_train and _is_models_folder(job):
        raise UsageError("--output_dir is the model's own folder, and the run would replace it. Choose another.")
    overwrite = run.overwrite_output_dir or not run.do_train  # evaluating replaces only eval_results.json
    return open_context(
        job.recipe,
        job.layout,
        run.output_dir,
        overwrite=overwrite,
        report_to=run.report_to,
        notices=notices,
        stream=stream,
    )


def run_job(job: Job, context: Context) -> dict[str, Any]:
    if not job.run.do_train and context._folder.record and not _is_models_folder(job):
        raise UsageError(f"{context.output_dir} holds another model's run and results. Choose another --output_dir.")
    trial = build_trial(job, context)
    samples = [Samples(job.run.sample_prompts, trial, context)] if job.run.sample_prompts else []
    trainer = Trainer(trial, context, samples)
    if job.run.do_train:
        results = trainer.fit(**fit_options(job.run, trial))
        context.notice(f"The model is in {context.output_dir}.")
    else:
        results = trainer.evaluate()
        context._display.evaluation(0, results)
        context._folder.on_chief(lambda: context._folder.write(EVAL_RESULTS, finite_or_null(results)))
    summary = {"output_dir": str(context.output_dir), "step": context.step, "notices": context._display.notices}
    return summary | finite_or_null(results)


def build_trial(job: Job, context: Context) -> ModelTrial:
    name, trust = job.model.model_name_or_path, job.model.trust_remote_code
    assert name is not None
    with context._display.waiting(f"loading the tokenizer of {name}"):
        config, tokenizer = loading.load_config(name, trust), loading.load_tokenizer(name, trust)
    data = _prepare(job, context, config, tokenizer)
    if data.chat_template:
        tokenizer.chat_template = data.chat_template
    if data.task == "sft" and data.train is not None:
        remember_separator(tokenizer, data.train)
    context._description |= {
        "task": data.task,
        **{group: as_json(getattr(job, group)) for group in ("model", "data", "run")},
    }
    kind: type[ModelTrial] = LanguageModelTrial
    if data.task == "classification":
        kind = ClassificationTrial
        describe_labels(config, tokenizer, data)
    with context._display.waiting(f"loading {name}"):
        trial = kind(context, job.model, config, tokenizer, data, trains=job.run.do_train)
    context.notice(_headline(context, trial))
    return trial


def fit_options(run: RunSettings, trial: ModelTrial) -> dict[str, Any]:
    evaluation = _period(
        run.eval_strategy or ("steps" if run.eval_steps else "no"), run.eval_steps or run.logging_steps
    )
    keeps_best = bool(run.metric_for_best_model or run.load_best_model_at_end)
    saving = _period(run.save_strategy, run.save_steps)
    if run.metric_for_best_model and trial.data.eval is not None:
        known = trial.metric_names()
        if run.metric_for_best_model.removeprefix("eval_") not in known:
            raise UsageError(
                f"--metric_for_best_model cannot be {run.metric_for_best_model}. Choose: {', '.join(known)}."
            )
    return {
        "reporting_period": Batch(run.logging_steps),
        "validation_period": evaluation or (saving if keeps_best else None),
        "checkpoint_period": saving,
        "checkpoint_policy": "best" if keeps_best else "none",
        "latest_checkpoint": run.resume_from_checkpoint,
        "step_zero_validation": run.eval_on_start,
        "profiling_enabled": run.profile,
        "save_total_limit": run.save_total_limit,
        "metric_for_best_model": run.metric_for_best_model,
        "greater_is_better": run.greater_is_better,
        "load_best_model_at_end": run.load_best_model_at_end,
    }


def _is_models_folder(job: Job) -> bool:
    assert job.run.output_dir is not None and job.model.model_name_or_path is not None
    return Path(job.run.output_dir).resolve() == Path(job.model.model_name_or_path).resolve()


def _period(strategy: str, steps: int) -> TrainUnit | None:
    return {"no": None, "epoch": Epoch(1), "steps": Batch(steps)}[strategy]


def _prepare(job: Job, context: Context, config: Any, tokenizer: Any) -> PreparedData:
    run = job.run
    with context._display.stages("data") as progress:
        data = prepare(
            job.data,
            tokenizer,
            max_length=loading.resolve_max_length(job.data.max_seq_length, config, tokenizer),
            vocab_size=config.get_text_config().vocab_size,
            known_labels=loading.known_labels(config),
            need_train=run.do_train,
            progress=progress,
        )
    for notice in data.notices:
        context.notice(notice)
    evaluates_in_training = run.eval_steps or run.eval_strategy not in (None, "no") or run.eval_on_start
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
    return f"{data.task} with {type(trial.path.model).__name__}: {' and '.join(counts)} examples; {', '.join(how)}."
