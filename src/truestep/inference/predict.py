"""`truestep predict`, as one rank runs it."""

import dataclasses
import itertools
import math
import time
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from truestep.config.job import DataSettings
from truestep.data.columns import Schema, choose_label_column, choose_text_columns
from truestep.data.example import Example
from truestep.data.readers.files import open_table
from truestep.data.readers.table import Row, Table, Tally, empty, fold, listing, plural
from truestep.data.text.encode import Encoder
from truestep.data.text.records import read_records
from truestep.errors import UsageError
from truestep.inference.classifier import Classifier, Meaning
from truestep.inference.job import InferenceJob, open_job
from truestep.inference.output import Result
from truestep.inference.rendering import Renderer
from truestep.inference.settings import EngineSettings, FileSettings, PredictSettings
from truestep.models.loading import resolve_max_length
from truestep.tasks.classification.labels import LabelCensus, label_text, parse_number
from truestep.tasks.classification.scores import classification_scores, regression_scores

_WINDOW_ROWS = 1024  # sorted by length together


def predict(engine: EngineSettings, files: FileSettings, settings: PredictSettings, stderr: TextIO) -> dict[str, Any]:
    assert files.input_file is not None and files.output_file is not None
    with open_job(engine, "classifier", stderr) as job:
        config, tokenizer, notify = job.source.config, job.source.tokenizer(), job.display.notice
        if getattr(config.get_text_config(), "pad_token_id", None) is None:  # a decoder finds a row's end by it
            config.get_text_config().pad_token_id = tokenizer.pad_token_id or tokenizer.eos_token_id
        reading = files.reading(text_columns=settings.text_columns, label_column=settings.label_column)
        table, meaning = open_table(files.input_file, reading), Meaning(config)
        label = choose_label_column(table, reading)
        schema, tally = _schema(table, reading, label), table.new_tally()
        rows = sum(1 for _ in read_records(table, schema, table.new_tally()))  # finds a broken row before any work
        if not rows:
            raise empty(table.name)
        for notice in [*table.notices, f"{table.name}: predicting from {listing(schema.inputs)}."]:
            notify(notice)
        targets = _targets(job, table, label, meaning, asked=settings.label_column is not None)
        max_length = resolve_max_length(settings.max_seq_length, config, tokenizer)
        encoder = Encoder(tokenizer, max_length, config.get_text_config().vocab_size, tally)
        renderer = Renderer(Path(files.output_file), table.columns, meaning.columns, notify)
        model = job.load_engine()

        def work(own: Iterator[tuple[int, Row]]) -> Iterator[list[Result]]:
            while window := list(itertools.islice(own, _WINDOW_ROWS)):
                examples = _examples(
                    dataclasses.replace(table, read=lambda _: (row for _, row in window)), schema, encoder, tally
                )
                tokens_a_row = sum(len(example.input_ids) for example in examples) / len(examples)
                for batch in classifier.batches(examples):
                    started, tokens = time.perf_counter(), sum(len(examples[index].input_ids) for index in batch)
                    logits = classifier.logits([examples[index] for index in batch])
                    left = (rows - job.written) * tokens_a_row / (tokens * job.shares)
                    job.time_step(time.perf_counter() - started, tokens, left)
                    job.tokens += tokens
                    yield [
                        Result(window[index][0], renderer.line(window[index][1].values, cells), value)
                        for index, (cells, value) in zip(batch, meaning.read(logits), strict=True)
                    ]

        with model._compiled_blocks():
            classifier = Classifier(model, max_length, settings.batch_size, notify)
            predictions = job.write_rows(
                files, table, rows, renderer.header, {"input": [schema.inputs, max_length]}, work
            )
        for notes in job.ranks.allgather(tally.notes())[: job.shares]:
            for note in notes:
                notify(f"{table.name}: {note}")
        metrics = _metrics(targets, predictions, meaning) if targets and predictions else {}
        return {"output_file": files.output_file, "metrics": metrics} | job.summary(rows)


def _schema(table: Table, settings: DataSettings, label: str | None) -> Schema:
    """Without a target, so that a row without a label is predicted too."""
    named = {fold(column): column for column in table.columns}
    if "input_ids" in named and not settings.text_columns:
        extras = {name: named.get(name, name) for name in ("attention_mask", "token_type_ids")}
        return Schema("classification", "tokens", (named["input_ids"],), extras=extras)
    return Schema("classification", "labelled", choose_text_columns(table, settings, label))


def _examples(rows: Table, schema: Schema, encoder: Encoder, tally: Tally) -> list[Example]:
    encode = encoder.tokens if schema.kind == "tokens" else encoder.labelled
    return list(encode(read_records(rows, schema, tally), lambda _: 0))


def _targets(job: InferenceJob, table: Table, column: str | None, meaning: Meaning, *, asked: bool) -> Any:
    """Each row's class or number, with NaN for none. Labels that nobody `asked` for do not stop the job."""
    if column is None:
        return None
    census, declared = LabelCensus(table.name), table.class_names.get(column)
    try:
        if meaning.is_multi_label or (meaning.is_regression and len(meaning.names) > 1):
            raise UsageError("The model gives several values for a row, and metrics need one. Drop --label_column.")
        for row in table:
            if (text := label_text(row, column, declared)) is not None:
                census.add(text, row)
        labels = census.decide(meaning.is_regression, declared, meaning.names, training=False)
        census.check(labels)
    except UsageError as error:
        if asked:
            raise
        job.display.notice(f"No metrics: {error}")
        return None
    texts = (label_text(row, column, declared) for row in table)
    found = (
        text and (parse_number(text, census.decimal_comma) if meaning.is_regression else labels.index(text))
        for text in texts
    )
    targets = array("d", (math.nan if target is None else float(target) for target in found))
    unlabelled = sum(map(math.isnan, targets))
    for note in census.notes + [f"metrics leave out {plural(unlabelled, 'row')} without a label."] * bool(unlabelled):
        job.display.notice(f"{table.name}: {note}")
    return targets if unlabelled < len(targets) else None


def _metrics(targets: Any, predictions: Any, meaning: Meaning) -> dict[str, float]:
    labelled = ~np.isnan(targets)
    targets, predictions = np.asarray(targets)[labelled], np.asarray(predictions)[labelled]
    if meaning.is_regression:
        scores = regression_scores(targets, predictions)
    else:
        scores = classification_scores(targets.astype(int), predictions.astype(int), len(meaning.names))
    return scores | {"samples": len(targets)}
