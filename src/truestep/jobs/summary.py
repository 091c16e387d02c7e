"""What training would see of the data, as plain values for `truestep data` to print."""

import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from truestep.data.batching.tree import saved_share
from truestep.data.columns import UnclearTask
from truestep.data.readers.sources import Source, Sources, find_sources
from truestep.data.readers.table import Table, about, excerpt
from truestep.jobs.images import with_images
from truestep.jobs.prepare import SplitBuilder, also_in, overlap_note
from truestep.jobs.splits import Split
from truestep.tasks.base import Task
from truestep.tasks.registry import Candidates
from truestep.tasks.survey import OnProgress, Scan, Survey

Summary = dict[str, Any]
_BATCHES = (8, 64)
_SHOWN_MARK = re.compile(r"(\\ue002|\ue002)\d*(\\ue003|\ue003)")  # an image's mark, also as `repr` spells it


def summarize_rows(
    candidates: Candidates, progress: OnProgress | None = None, *, tested: Sequence[Source] = ()
) -> Summary:
    """Summarizes the data as far as that is possible without a tokenizer.

    `tested` are test files that the run did not know of, so they stay among its training files if they are there.
    """
    settings, sources = candidates.data, find_sources(candidates.data, candidates.reading, need_train=True)
    sources = Sources(sources.train, sources.validation, [*sources.test, *tested])
    sources = with_images(candidates, sources) or sources
    others = [source.open() for source in sources.train]
    first = others.pop(candidates.lead(sources.train))
    try:
        task, schema = candidates.choose(first)
        limit = settings.max_train_samples
        scans = [Scan(each, candidates.follow(task, each, schema, first.columns), limit, True) for each in others]
        found = task.checked_survey(Scan(first, schema, limit, training=True, progress=progress, others=scans))
    except UnclearTask as unclear:  # the columns are what the user needs to see, to settle it
        outline = Survey(sum(1 for _ in first), []).outline(first)
        return {"name": first.name, **outline, "task": None, "notices": [*first.notices, str(unclear)]}
    notices = [about(first.name, note) for note in (schema.describe(task.name, first), *found.notes)]
    summary = {"name": first.name, "task": task.name, "regression": False, **found.outline(first), "notices": notices}
    if not first.documents:
        values = next(iter(first)).values
        summary["first_row"] = {column: _short(values[column]) for column in schema.columns if column in values}

    def surveyed(table: Table, limit: int | None, training: bool) -> tuple[Survey, Summary]:
        own = candidates.follow(task, table, schema, first.columns, training=False)
        survey = task.checked_survey(Scan(table, own, limit, training, found.facts, progress=progress))
        notices.extend(about(table.name, note) for note in survey.notes)
        return survey, {"name": table.name, **survey.outline(table)}

    train = [surveyed(table, settings.max_train_samples, True) for table in others]
    validation = [surveyed(source.open(), settings.max_eval_samples, False) for source in sources.validation]
    test = [surveyed(source.open(), None, False) for source in sources.test]
    trained_on = [found, *(each for each, _ in train)] if validation + test else []
    seen = {digest for survey in trained_on for digest in _digests(survey)}
    for survey, outline in validation + test if seen else ():
        outline["also_in_training"] = count = sum(digest in seen for digest in _digests(survey))
        notices += [about(outline["name"], overlap_note(count, survey.rows, "row"))] if count else []
    return _with_others(summary, *([outline for _, outline in each] for each in (train, validation, test)))


def summarize_tokens(builder: SplitBuilder, seed: int) -> Summary:
    """Tokenizes into the cache, where training then finds the result."""
    builder.only_reports = True
    data, outlines = builder.prepare(seed=seed), list[Summary]()
    first, train = data.splits[0], data.splits[: len(data.held_out)]
    for split, held in itertools.zip_longest(data.splits, data.held_out):
        own = {"also_in_training": also_in(split, train)} if held is None else {"held_out": held} if held else {}
        outlines.append(_tokens(split, data.task) | own)
    shown = first.store[int((first.store.weights > 0).argmax())]
    stretches = data.task.shown_text(shown, data.facts, builder.tokenizer)
    segments = [{"text": text, "labelled": labelled} for text, labelled in stretches]
    example = {"segments": segments, "label": data.task.shown_target(shown, data.facts)}
    summary = {"task": data.task.name, "regression": False, **outlines[0], "max_seq_length": data.max_length}
    summary |= {"example": example, "notices": data.notices}
    summary["errors"] = [split.report["refusal"] for split in data.splits if split.report["refusal"]]
    if data.task.shares_prefixes and data.train is not None:
        summary["shared_prefixes"] = {str(size): saved_share(data.train, size, seed) for size in _BATCHES}
    tests = len(outlines) - data.test_splits
    return _with_others(summary, outlines[1 : len(train)], outlines[len(train) : tests], outlines[tests:])


def _with_others(summary: Summary, train: list[Summary], validation: list[Summary], test: list[Summary]) -> Summary:
    named = {name: own[0] for name, own in (("validation", validation), ("test", test)) if own}
    return summary | named | ({"other_files": others} if (others := train + validation[1:] + test[1:]) else {})


def _digests(survey: Survey) -> Iterator[int]:
    with np.printoptions(threshold=sys.maxsize):
        for record in survey.records():
            images = record.row.images and record.row.images.values
            yield xxhash.xxh3_64_intdigest(repr((record.content, images)).encode())


def _short(value: Any) -> Any:
    value = value if isinstance(value, int | float | str) and len(str(value)) <= 2000 else excerpt(value, 2000)
    return _SHOWN_MARK.sub("<image>", value) if isinstance(value, str) else value


def _tokens(split: Split, task: Task) -> Summary:
    return {
        "name": split.name,
        **split.report["outline"],
        "examples": len(split.store),
        "tokens": split.store.total_tokens,
        "labelled_tokens": task.labelled_tokens(split.store),
        "fingerprint": split.store.fingerprint,
    }
