"""What training would see of the data, as plain values for `truestep data` to print."""

import itertools
from typing import Any

from truestep.config.job import DataSettings
from truestep.data.columns import Schema, UnclearTask, choose_schema
from truestep.data.example import IGNORED, Example
from truestep.data.readers.sources import Source
from truestep.data.readers.table import excerpt
from truestep.tasks.classification.labels import Labels
from truestep.tasks.prepare import Split, SplitBuilder
from truestep.tasks.survey import Progress, Survey, survey

Summary = dict[str, Any]


def summarize_rows(
    train: Source, evaluation: Source | None, settings: DataSettings, progress: Progress | None = None
) -> Summary:
    """What can be said without a tokenizer."""
    table = train.open()
    try:
        schema = choose_schema(table, settings)
    except UnclearTask as unclear:  # the columns are what the user needs to see, to settle it
        outline = Survey(sum(1 for _ in table), []).outline(table)
        return {"name": table.name, **outline, "task": None, "notices": [*table.notices, str(unclear)]}
    found = survey(table, schema, settings, limit=settings.max_train_samples, progress=progress)
    notices = [f"{table.name}: {note}" for note in (schema.describe(table), *found.notes)]
    summary = {"name": table.name, **found.outline(table), **_task(schema, found.labels), "notices": notices}
    if not table.documents:
        values = next(iter(table)).values
        summary["first_row"] = {column: _short(values[column]) for column in schema.columns if column in values}
    if evaluation is not None:
        table = evaluation.open()
        schema, limit = choose_schema(table, settings, like=schema), settings.max_eval_samples
        found = survey(table, schema, settings, limit=limit, labels=found.labels, training=False, progress=progress)
        summary["validation"] = {"name": table.name, **found.outline(table)}
        notices += [f"{table.name}: {note}" for note in found.notes]
    return summary


def summarize_tokens(train: Source, evaluation: Source | None, builder: SplitBuilder) -> Summary:
    """Tokenizes into the cache, where training then finds the result."""
    split = builder.build(train, training=True)
    shown = split.store[int((split.store.weights > 0).argmax())]
    summary: Summary = _tokens(split) | _task(split.schema, split.labels) | {"max_seq_length": builder.max_length}
    summary |= {"example": _example(shown, builder.tokenizer, split.labels), "notices": split.notices}
    if evaluation is not None:
        validation = builder.build(evaluation, training=False, like=split)
        summary["validation"] = _tokens(validation)
        summary["notices"] += validation.notices
    return summary


def _short(value: Any) -> Any:
    return value if isinstance(value, int | float | str) and len(str(value)) <= 2000 else excerpt(value, 2000)


def _task(schema: Schema, labels: Labels | None) -> Summary:
    return {"task": schema.task, "regression": labels is not None and labels.names is None}


def _tokens(split: Split) -> Summary:
    reported = ("format", "rows", "columns", "label_counts", "lengths", "truncated", "without_labelled_tokens")
    return {
        "name": split.name,
        **{key: split.report[key] for key in reported},
        "examples": len(split.store),
        "tokens": split.store.total_tokens,
        "labelled_tokens": None if split.labels else split.store.total_weight,
        "fingerprint": split.store.fingerprint,
    }


def _example(example: Example, tokenizer: Any, labels: Labels | None) -> Summary:
    ids = example.input_ids.tolist()
    # Nothing predicts the first token, so it is never learned.
    learned = [False] * len(ids) if example.labels is None else [False, *(example.labels[1:] != IGNORED).tolist()]
    segments = [
        {"text": tokenizer.decode([token for token, _ in run]), "labelled": labelled}
        for labelled, run in itertools.groupby(zip(ids, learned, strict=True), key=lambda pair: pair[1])
    ]
    label = labels.names[int(example.target or 0)] if labels and labels.names else example.target
    return {"segments": segments, "label": label}
