"""`truestep predict`, as one rank runs it."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch
from torch import Tensor

from truestep.config.job import Reading
from truestep.data.example import Example
from truestep.data.readers.files import open_table
from truestep.data.readers.table import Row, empty, listing
from truestep.engines.hardware import to_device
from truestep.errors import UsageError
from truestep.inference.job import open_job
from truestep.inference.output import Result
from truestep.inference.predictor import Predictor
from truestep.inference.rendering import Renderer
from truestep.inference.settings import EngineSettings, FileSettings, PredictSettings
from truestep.inference.text import scores_turns
from truestep.models.forward.probe import choose_path
from truestep.models.positions import DEFAULT_MAX_LENGTH, resolve_max_length

_WINDOW_ROWS = 1024  # sorted by length together
_BATCH_TOKENS = {"cpu": 1024, "cuda": 32768}


def predict(
    engine: EngineSettings,
    files: FileSettings,
    settings: PredictSettings,
    predictor_for: Callable[..., type[Predictor]],
    stderr: TextIO,
) -> dict[str, Any]:
    assert files.input_file is not None and files.output_file is not None
    with open_job(engine, lambda config: predictor_for(config).model_kind, stderr) as job:
        config, tokenizer, notify = job.source.config, job.source.tokenizer(), job.display.notice
        if getattr(config.get_text_config(), "pad_token_id", None) is None:  # a decoder finds a row's end by it
            config.get_text_config().pad_token_id = tokenizer.pad_token_id or tokenizer.eos_token_id
        named = [*settings.text_columns, settings.label_column]
        kind, reading = predictor_for(config), Reading.of(files, named, bool(settings.label_column) or None)
        reading = dataclasses.replace(reading, has_word_lines=None if kind.reads_word_lines else False)
        table = open_table(files.input_file, reading)
        kind = predictor_for(config, table)
        predictor, tally, unseen = kind(config, table, settings, notify), table.new_tally(), table.new_tally()
        if settings.top_k and "scores" not in predictor.columns:
            raise UsageError(f"--top_k keeps the highest of a row's scores, and {job.source.name} gives none. Drop it.")
        rows = longest = 0
        for row in table:
            predictor.record(row, unseen)  # finds a broken row before any work
            rows, longest = rows + 1, max(longest, len(str(row.values).encode(errors="replace")))
        if not rows:
            raise empty(table.name)
        for notice in [*table.notices, f"{table.name}: predicting from {listing(predictor.schema.inputs)}."]:
            notify(notice)
        max_length = resolve_max_length(settings.max_seq_length or predictor.max_seq_length, config, tokenizer)
        if not settings.max_seq_length:
            # The start-up check costs as much as the longest row allowed, and a row has no more tokens than bytes.
            max_length = min(predictor.longest_row(config, tokenizer), DEFAULT_MAX_LENGTH + longest)
        vocab_size, as_turns = (
            config.get_text_config().vocab_size,
            scores_turns(tokenizer, is_own=kind.recognises(config)),
        )
        encoder = kind.encoder_class(tokenizer, max_length, vocab_size, tally, use_chat_template=as_turns)
        renderer = Renderer(Path(files.output_file), table.columns, predictor.columns, notify)
        model, device = job.load_model(writes_rows=True), job.ranks.device

        def work(own: Iterator[tuple[int, Row]]) -> Iterator[list[Result]]:
            while window := list(itertools.islice(own, _WINDOW_ROWS)):
                records = [predictor.record(row, tally) for _, row in window]
                by_row = list(predictor.examples_by_row(records, encoder))
                examples, owners = list(itertools.chain(*by_row)), [n for n, own in enumerate(by_row) for _ in own]
                firsts = [0, *itertools.accumulate(map(len, by_row))]
                tokens_a_row = sum(len(example.input_ids) for example in examples) / len(window)
                most_rows = path.most_examples or settings.batch_size
                outputs: dict[int, Tensor] = {}  # of the examples whose rows are unfinished
                for batch in _batches(examples, _BATCH_TOKENS[device.type], most_rows, path.shape.packed):
                    started, chosen = time.perf_counter(), [examples[index] for index in batch]
                    logits = path.logits(to_device(path.collate(chosen), device)).cpu()
                    outputs.update(zip(batch, logits.split(list(map(predictor.logit_rows, chosen))), strict=True))
                    if broken := [index for index in batch if not outputs[index].isfinite().all()]:
                        remedy = "Its training may have diverged, or --dtype may be too narrow."
                        raise records[owners[min(broken)]].row.error(f"the model's outputs are not finite. {remedy}")
                    tokens = sum(len(example.input_ids) for example in chosen)
                    left = (rows - job.written) * tokens_a_row / (tokens * job.shares)
                    job.time_step(time.perf_counter() - started, tokens, left)
                    job.tokens += tokens
                    parts = {owners[index]: range(*firsts[owners[index] : owners[index] + 2]) for index in batch}
                    done = [row for row, own in parts.items() if all(index in outputs for index in own)]
                    joined = [torch.cat([outputs.pop(index) for index in parts[row]]) for row in done]
                    results = predictor.read_rows([records[row] for row in done], joined) if done else ()
                    yield [
                        Result(window[row][0], renderer.line(window[row][1].values, cells), value)
                        for row, (cells, value) in zip(done, results, strict=True)
                    ]

        with model.compiled_blocks():
            path = predictor.path_class(model.module, max_length)
            choose_path(path, model.check, packing=True)
            choices: dict[str, Any] = {"input": [predictor.schema.inputs, max_length]}
            choices |= {"top_k": settings.top_k} if settings.top_k else {}
            values = job.write_rows(files, table, rows, renderer.header, choices, work)
        for notes in job.ranks.allgather(tally.notes())[: job.shares]:
            for note in notes:
                notify(f"{table.name}: {note}")
        metrics = predictor.metrics(np.array(values, kind.value_type)) if values else {}
        return {"output_file": files.output_file, "metrics": metrics} | job.summary(rows)


def _batches(examples: Sequence[Example], most_tokens: int, most_rows: int | None, packed: bool) -> Iterator[list[int]]:
    """Batches the examples' indices by length, as equal lengths share an attention call or need no padding."""
    batch: list[int] = []
    tokens = 0
    for index in sorted(range(len(examples)), key=lambda index: len(examples[index].input_ids)):
        length = len(examples[index].input_ids)
        tokens = tokens + length if packed else (len(batch) + 1) * length
        if batch and (tokens > most_tokens or len(batch) == most_rows):
            yield batch
            batch, tokens = [], length
        batch.append(index)
    yield batch
