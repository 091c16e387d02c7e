"""`truestep generate`, as one rank runs it."""

import collections
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from truestep.config.job import Reading
from truestep.data.columns import Schema
from truestep.data.readers.files import open_table
from truestep.data.readers.table import Row, Table, Tally, empty
from truestep.data.text.image_rows import image_stamps
from truestep.errors import UsageError
from truestep.inference.completer import Completer
from truestep.inference.decoding.sampling import Request
from truestep.inference.job import InferenceJob, open_job
from truestep.inference.output import Result
from truestep.inference.rendering import Renderer
from truestep.inference.settings import EngineSettings, FileSettings, GenerateSettings
from truestep.inference.text import TextFormat, row_named
from truestep.loop.record.display import visible
from truestep.models.kinds import ENCODER_DECODER, LANGUAGE_MODEL, ModelKind
from truestep.models.loading import sees_images


def generate(
    engine: EngineSettings, files: FileSettings, settings: GenerateSettings, stdout: TextIO | None, stderr: TextIO
) -> dict[str, Any]:
    with open_job(engine, kind_for, stderr) as job:
        if not job.source.config.is_encoder_decoder and (settings.num_beams or 1) > 1:
            raise UsageError(f"--num_beams is for an encoder-decoder, and {job.source.name} is none. Drop it.")
        if job.source.config.is_encoder_decoder and (settings.chat or settings.system is not None):
            raise UsageError(f"--chat and --system are not for an encoder-decoder, as {job.source.name} is. Drop them.")
        options: dict[str, Any] = {"chat": settings.chat, "system": settings.system, "stop": settings.stop}
        tokenizer, config = job.source.tokenizer(), job.source.config
        reading = Reading.of(files, [settings.prompt_column], bool(settings.prompt_column) or None)
        table = None if files.input_file is None else open_table(files.input_file, reading)
        stamps = image_stamps(table) if table is not None and sees_images(config) else None
        images = job.source.image_format(tokenizer, settings.max_pixels) if stamps or settings.image else None
        if settings.max_pixels and images is None:
            raise UsageError("--max_pixels is for images, and no prompt has one. Drop it.")
        text = TextFormat(tokenizer, config, settings.max_new_tokens, **options, images=images)
        if table is not None:
            return _complete_file(job, text, table, files, settings, stamps and [stamps, images and images.settings])
        return _complete_prompt(job, text, settings, stdout if job.ranks.is_chief else None)


def kind_for(config: Any) -> ModelKind:
    return ENCODER_DECODER if config.is_encoder_decoder else LANGUAGE_MODEL


def _complete_file(
    job: InferenceJob, text: TextFormat, table: Table, files: FileSettings, settings: GenerateSettings, images: Any
) -> dict[str, Any]:
    """`images` changes with the rows' images, which a resume must find as they were."""
    assert files.output_file is not None
    schema, tally, rows, capacity = text.schema(table, settings.prompt_column), table.new_tally(), 0, 0
    for rows, row in enumerate(table, 1):
        request = text.request(rows, row, schema, tally)
        capacity = max(capacity, request.length + request.limit)
    if not rows:
        raise empty(table.name)
    for notice in table.notices + [f"{table.name}: {note}" for note in tally.notes()]:
        job.display.notice(notice)
    count = settings.num_return_sequences
    renderer = Renderer(Path(files.output_file), table.columns, ["completion" + "s" * (count > 1)], job.display.notice)

    with job.load_model(writes_rows=True).decoding() as generator:
        sizes = capacity, rows * count, settings.batch_size
        completer = Completer(job, generator, text, settings, *sizes, settings.num_beams)

        def work(own: Iterator[tuple[int, Row]]) -> Iterator[list[Result]]:
            prompts = (text.request(number, row, schema, tally) for number, row in own)
            unfinished: dict[int, dict[int, str]] = collections.defaultdict(dict)  # by row, and by sample
            for finished in completer.steps(sample for prompt in prompts for sample in _samples(prompt, count)):
                results = []
                for request in finished:
                    row, sample = divmod(request.index, count)
                    unfinished[row][sample] = completer.completion(request)[0]
                    if len(unfinished[row]) == count:
                        texts = [own for _, own in sorted(unfinished.pop(row).items())]
                        results.append(
                            Result(row, renderer.line(request.source.values, [texts] if count > 1 else texts))
                        )
                yield results

        choices = vars(settings) | {"batch_size": None}  # a resume may change it, as the rows do not depend on it
        choices["image"] = images
        job.write_rows(files, table, rows, renderer.header, choices, work)
    return {"output_file": files.output_file} | job.summary(rows)


def _samples(prompt: Request, count: int) -> list[Request]:
    """The decoder's cache gives the later ones the first one's prompt."""
    return [dataclasses.replace(prompt, index=prompt.index * count + n, tokens=[], draws=[]) for n in range(count)]


def _complete_prompt(
    job: InferenceJob, text: TextFormat, settings: GenerateSettings, stdout: TextIO | None
) -> dict[str, Any]:
    tally = Tally()
    with row_named("--prompt") as row:
        row.values |= {"prompt": settings.prompt, "images": list(settings.image)}
        request = text.request(0, row, Schema("completions", ("prompt",)), tally)
    for note in tally.counts:
        job.display.notice(f"A prompt {note}.")

    samples = _samples(request, settings.num_return_sequences)
    with job.load_model().decoding() as generator:
        sizes = request.length + request.limit, len(samples), settings.batch_size
        completer = Completer(job, generator, text, settings, *sizes, settings.num_beams)
        with job.timed():
            if len(samples) == 1:
                completer.stream(samples[0], stdout)
            else:
                collections.deque(completer.steps(samples), maxlen=0)
    texts = [completer.completion(sample)[0] for sample in samples]
    if len(texts) == 1:
        return {"completion": texts[0]} | job.summary(1)
    for number, completion in enumerate(texts, 1) if stdout else ():
        print(f"--- {number} of {len(texts)}\n{visible(completion)}", file=stdout, flush=True)
    return {"completions": texts} | job.summary(1)
