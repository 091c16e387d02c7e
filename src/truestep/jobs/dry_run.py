"""What a job's open settings come to, for `--dry_run`. It prepares the data, and loads no weights."""

import math
from pathlib import Path
from typing import Any

from truestep.config.job import Job
from truestep.errors import UsageError
from truestep.loop.record.display import Display
from truestep.tasks.registry import Candidates


def derived_settings(job: Job, display: Display) -> tuple[dict[str, Any], list[str]]:
    """Returns the values that the settings which were left open come to, and the notices for the user."""
    model, run, data = job.model, job.run, job.data
    values: dict[str, Any] = {"global_batch_size": job.recipe.global_batch_size or job.layout.implied_batch_size}
    values["eval_strategy"], values["eval_steps"] = run.evaluation_timing
    if model.lora_r:
        values |= {"lora_alpha": 2 * model.lora_r, "lora_target_modules": ["all-linear"]}
    if model.model_name_or_path is None or not (data.train_file or data.names_datasets):
        return values, []

    from truestep.engines.ranks import own_device
    from truestep.jobs.data import split_builder
    from truestep.loop.options import is_greater_better
    from truestep.loop.steps.examples import epoch_size
    from truestep.loop.steps.planned import default_micro_batch_tokens
    from truestep.models.starting_point import starting_point

    try:
        start = starting_point(model)
    except UsageError as error:
        if model.model_name_or_path.startswith(("/", ".")) or Path(model.model_name_or_path).exists():
            raise
        return values, [f"Warning: the data was not prepared. {error}"]  # the Hub may be out of reach only from here
    with display.stages("data") as progress:
        builder = split_builder(Candidates(data, job.task_flags, is_trls=job.is_trls), start, progress)
        prepared = builder.prepare(run.do_train, job.recipe.seed)
    first = prepared.splits[0]
    values |= {"task": prepared.task.name, "max_seq_length": prepared.max_length, "do_eval": prepared.eval is not None}
    values |= {} if job.states_rate else {"learning_rate": prepared.task.learning_rate}
    values |= {"file_format": first.report["outline"]["format"], "tokenizer_name": model.model_name_or_path}
    values |= prepared.task.column_flags(first.schema)
    if job.layout.per_device_train_batch_size is None:
        values["micro_batch_tokens"] = default_micro_batch_tokens(job.layout, own_device().type)
    if run.keeps_best:
        metric = run.metric_for_best_model or "loss"
        values |= {"metric_for_best_model": metric, "greater_is_better": is_greater_better(metric) is not False}
    if prepared.train is not None:
        per_epoch = (
            math.ceil(epoch_size(prepared.train) / values["global_batch_size"]) * prepared.task.steps_per_batch()
        )
        values["max_steps"] = job.recipe.max_steps or math.ceil(
            round((job.recipe.num_train_epochs or 0) * per_epoch, 6)
        )
        values["num_train_epochs"] = round(values["max_steps"] / per_epoch, 3)
    return values, prepared.notices
