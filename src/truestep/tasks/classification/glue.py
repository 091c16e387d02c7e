"""GLUE's columns and classes, for --task_name."""

from dataclasses import dataclass

from truestep.data.columns import all_named
from truestep.data.readers.sources import glue_config
from truestep.data.readers.table import Table
from truestep.errors import UsageError


@dataclass(frozen=True)
class GlueTask:
    layouts: tuple[tuple[str, ...], ...]  # text columns, then the label's: on the Hub, and in the original files
    classes: tuple[str, ...] | None  # None for regression


_PAIR = ("sentence1", "sentence2", "label")
_ENTAILMENT = ("entailment", "not_entailment")
GLUE = {
    "cola": GlueTask((("sentence", "label"), ("3", "1")), ("unacceptable", "acceptable")),
    "sst2": GlueTask((("sentence", "label"),), ("negative", "positive")),
    "mrpc": GlueTask((_PAIR, ("#1 string", "#2 string", "quality")), ("not_equivalent", "equivalent")),
    "qqp": GlueTask(
        (("question1", "question2", "label"), ("question1", "question2", "is_duplicate")),
        ("not_duplicate", "duplicate"),
    ),
    "stsb": GlueTask((_PAIR, ("sentence1", "sentence2", "score")), None),
    "mnli": GlueTask(
        (("premise", "hypothesis", "label"), ("sentence1", "sentence2", "gold_label")),
        ("entailment", "neutral", "contradiction"),
    ),
    "qnli": GlueTask((("question", "sentence", "label"),), _ENTAILMENT),
    "rte": GlueTask((_PAIR,), _ENTAILMENT),
    "wnli": GlueTask((_PAIR,), ("not_entailment", "entailment")),
}


def glue_task(name: str | None) -> GlueTask | None:
    if name is not None and glue_config(name) not in GLUE:
        raise UsageError(f"--task_name {name!r} is not a GLUE task. Give one of {', '.join(GLUE)}.")
    return GLUE.get(glue_config(name or ""))


def glue_layout(table: Table, name: str | None) -> list[str]:
    """The table's columns for that task, with the label's last."""
    layouts = task.layouts if (task := glue_task(name)) else ()
    return next((found for layout in layouts if len(found := all_named(table, layout)) == len(layout)), [])
