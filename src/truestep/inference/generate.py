"""`truestep generate`, as one rank runs it."""

import dataclasses
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from truestep.config.job import Reading
from truestep.data.columns import Schema
from truestep.data.readers.files import open_table
from truestep.data.readers.table import Row, Tally, empty
from truestep.errors import UsageError
from truestep.inference.decoding.generator import Generator
from truestep.inference.decoding.sampling import Request, Sampler
from truestep.inference.job import InferenceJob, open_job
from truestep.inference.output import Result
from truestep.inference.rendering import Renderer
from truestep.inference.settings import EngineSettings, FileSettings, GenerateSettings
from truestep.inference.text import TextFormat, prompt_schema
from truestep.loop.record.display import visible
from truestep.models.kinds import LANGUAGE_MODEL


def generate(
    engine: EngineSettings, files: FileSettings, settings: GenerateSettings, stdout: TextIO | None, stderr: TextIO
) -> dict[str, Any]:
    with open_job(engine, lambda _: LANGUAGE_MODEL, stderr) as job:
        options: dict[str, Any] = {"chat": settings.chat, "stop": settings.stop}
        text = TextFormat(job.source.tokenizer(), job.source.config, settings.max_new_tokens, **options)
        if settings.prompt is None:
            return _complete_file(job, text, files, settings)
        return _complete_prompt(job, text, settings, stdout if job.ranks.is_chief else None)


class _Completer:
    """Made once the prompts are known to be valid: `capacity` is the longest with its completion."""

    def __init__(
        self,
        job: InferenceJob,
        generator: Generator,
        text: TextFormat,
        settings: GenerateSettings,
        rows: int,
        capacity: int,
    ) -> None:
        self._job, self._generator, self._text, self._rows, self._capacity = job, generator, text, rows, capacity
        self._slots, self._max_new_tokens = min(settings.batch_size, rows), settings.max_new_tokens
        stored = generator.decoder.model.generation_config
        self.sampler = Sampler(
            text.end_tokens(stored),
            temperature=settings.temperature,
            top_p=settings.top_p,
            repetition_penalty=stored.repetition_penalty or 1.0,
            min_new_tokens=stored.min_new_tokens or 0,
            seed=settings.seed,
            watch=(lambda request, _: self.completion(request)[1]) if text.stop_texts else None,
        )
        self._uses_slots = generator.prepare(capacity, job.compiler)

    def completion(self, request: Request) -> tuple[str, bool]:
        return self._text.completion(request, self.sampler.end_tokens)

    def steps(self, requests: Iterable[Request]) -> Iterator[list[Request]]:
        job, started = self._job, time.perf_counter()
        if self._uses_slots:
            steps = self._generator.decoder.steps(requests, self.sampler, self._slots, self._capacity)
        else:
            steps = self._generator.padded_steps(requests, self.sampler, self._slots, job.compiler)
        for finished, only_decoded in steps:
            if only_decoded and self._rows > 1:  # one row never repays compiling, and may be streaming
                # At a guess, a completion takes half of its limit.
                left = (self._rows - job.written) * self._max_new_tokens / (2 * self._slots * job.shares)
                job.time_step(time.perf_counter() - started, 1, left)
            job.tokens += sum(len(request.tokens) for request in finished)
            yield finished
            started = time.perf_counter()


def _complete_file(
    job: InferenceJob, text: TextFormat, files: FileSettings, settings: GenerateSettings
) -> dict[str, Any]:
    assert files.input_file is not None and files.output_file is not None
    reading = Reading.of(files, [settings.prompt_column], bool(settings.prompt_column) or None)
    table = open_table(files.input_file, reading)
    schema, tally, rows, capacity = prompt_schema(table, settings.prompt_column), table.new_tally(), 0, 0
    for rows, row in enumerate(table, 1):
        request = text.request(rows, row, schema, tally)
        capacity = max(capacity, request.length + request.limit)
    if not rows:
        raise empty(table.name)
    for notice in table.notices + [f"{table.name}: {note}" for note in tally.notes()]:
        job.display.notice(notice)
    renderer = Renderer(Path(files.output_file), table.columns, ["completion"], job.display.notice)

    with job.load_model().decoding() as generator:
        completer = _Completer(job, generator, text, settings, rows, capacity)

        def work(own: Iterator[tuple[int, Row]]) -> Iterator[list[Result]]:
            for finished in completer.steps(text.request(number, row, schema, tally) for number, row in own):
                yield [
                    Result(request.index, renderer.line(request.source.values, completer.completion(request)[:1]))
                    for request in finished
                ]

        job.write_rows(files, table, rows, renderer.header, vars(settings) | {"batch_size": None}, work)
    return {"output_file": files.output_file} | job.summary(rows)


def _complete_prompt(
    job: InferenceJob, text: TextFormat, settings: GenerateSettings, stdout: TextIO | None
) -> dict[str, Any]:
    row, tally, shown = Row({"prompt": settings.prompt}, "--prompt", 1), Tally(), ""
    try:
        request = text.request(0, row, Schema("completions", ("prompt",)), tally)
    except UsageError as error:
        raise UsageError(str(error).replace(row.where, "--prompt", 1)) from None
    for note in tally.counts:
        job.display.notice(f"A prompt {note}.")

    def show(request: Request, _: Any) -> bool:
        nonlocal shown
        completion, stopped = completer.completion(request)
        settled = completion + "\n" if stopped or request.finished else text.settled(completion)
        if stdout is not None and len(settled) > len(shown):
            print(visible(settled[len(shown) :]), end="", file=stdout, flush=True)
            shown = settled
        return stopped

    with job.load_model().decoding() as generator:
        completer = _Completer(job, generator, text, settings, 1, request.length + request.limit)
        completer.sampler = dataclasses.replace(completer.sampler, watch=show)
        with job.timed():
            for _ in completer.steps([request]):
                pass
    return {"completion": completer.completion(request)[0]} | job.summary(1)
