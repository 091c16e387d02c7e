"""What training would see of the data, as plain values for `truestep data` to print."""

import itertools
from typing import Any

from truestep.data.columns import UnclearTask
from truestep.data.example import IGNORED, Example
from truestep.data.readers.sources import Source
from truestep.data.readers.table import excerpt
from truestep.tasks.prepare import Split, SplitBuilder
from truestep.tasks.registry import Candidates, checked_schema
from truestep.tasks.survey import OnProgress, Scan, Survey

Summary = dict[str, Any]


def summarize_rows(
    train: Source, evaluation: Source | None, candidates: Candidates, progress: OnProgress | None = None
) -> Summary:
    """What can be said without a tokenizer."""
    table, settings = train.open(), candidates.data
    try:
        task, schema = candidates.choose(table)
        found = task.survey(Scan(table, schema, settings.max_train_samples, training=True, progress=progress))
    except UnclearTask as unclear:  # the columns are what the user needs to see, to settle it
        outline = Survey(sum(1 for _ in table), []).outline(table)
        return {"name": table.name, **outline, "task": None, "notices": [*table.notices, str(unclear)]}
    notices = [f"{table.name}: {note}" for note in (schema.describe(task.name, table), *found.notes)]
    summary = {"name": table.name, "task": task.name, "regression": False, **found.outline(table), "notices": notices}
    if not table.documents:
        values = next(iter(table)).values
        summary["first_row"] = {column: _short(values[column]) for column in schema.columns if column in values}
    if evaluation is not None:
        schema = checked_schema(task, table := evaluation.open(), schema)
        found = task.survey(Scan(table, schema, settings.max_eval_samples, False, found.facts, progress=progress))
        summary["validation"] = {"name": table.name, **found.outline(table)}
        notices += [f"{table.name}: {note}" for note in found.notes]
    return summary


def summarize_tokens(train: Source, evaluation: Source | None, builder: SplitBuilder) -> Summary:
    """Tokenizes into the cache, where training then finds the result."""
    split = builder.build(train, training=True)
    task, shown = builder.candidates[split.report["task"]], split.store[int((split.store.weights > 0).argmax())]
    example = {
        "segments": _segments(shown, builder.tokenizer),
        "label": task.shown_target(shown, split.report["facts"]),
    }
    summary = {"task": task.name, "regression": False, **_tokens(split), "max_seq_length": builder.max_length}
    summary |= {"example": example, "notices": split.notices}
    if evaluation is not None:
        validation = builder.build(evaluation, training=False, like=split)
        summary |= {"validation": _tokens(validation), "notices": split.notices + validation.notices}
    return summary


def _short(value: Any) -> Any:
    return value if isinstance(value, int | float | str) and len(str(value)) <= 2000 else excerpt(value, 2000)


def _tokens(split: Split) -> Summary:
    return {
        "name": split.name,
        **split.report["outline"],
        "examples": len(split.store),
        "tokens": split.store.total_tokens,
        "labelled_tokens": None if split.store[0].labels is None else split.store.total_weight,
        "fingerprint": split.store.fingerprint,
    }


def _segments(example: Example, tokenizer: Any) -> list[Summary]:
    ids = example.input_ids.tolist()
    # Nothing predicts the first token, so it is never learned.
    learned = [False] * len(ids) if example.labels is None else [False, *(example.labels[1:] != IGNORED).tolist()]
    return [
        {"text": tokenizer.decode([token for token, _ in run]), "labelled": labelled}
        for labelled, run in itertools.groupby(zip(ids, learned, strict=True), key=lambda pair: pair[1])
    ]
