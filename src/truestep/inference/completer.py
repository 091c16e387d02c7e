"""Completes prompts under a command's settings, many side by side or one as a stream."""

import dataclasses
import time
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from truestep.inference.decoding.generator import Generator
from truestep.inference.decoding.sampling import Request, Sampler
from truestep.inference.job import InferenceJob
from truestep.inference.settings import SamplingSettings
from truestep.inference.text import TextFormat
from truestep.loop.record.display import visible


class Completer:
    """Completes prompts that are known to be valid. `capacity` is the longest one with its completion."""

    def __init__(
        self,
        job: InferenceJob,
        generator: Generator,
        text: TextFormat,
        settings: SamplingSettings,
        capacity: int,
        rows: int = 1,
        batch_size: int = 1,
        beams: int | None = None,
    ) -> None:
        self._job, self._generator, self._text, self._rows, self._capacity = job, generator, text, rows, capacity
        self._slots, self._max_new_tokens = min(batch_size, rows), settings.max_new_tokens
        stored = generator.decoder.model.generation_config
        self._sampler = Sampler(
            text.end_tokens(stored),
            temperature=settings.temperature,
            top_p=settings.top_p,
            repetition_penalty=stored.repetition_penalty or 1.0,
            min_new_tokens=stored.min_new_tokens or 0,
            seed=settings.seed,
            beams=beams or (stored.num_beams or 1 if text.source and not settings.temperature else 1),
            watch=(lambda request, _: self.completion(request)[1]) if text.stop_texts else None,
        )
        self._uses_slots = not text.images and generator.prepare(capacity, job.compiler)

    def completion(self, request: Request) -> tuple[str, bool]:
        return self._text.completion(request, self._sampler.end_tokens)

    def is_cut(self, request: Request) -> bool:
        """Whether a finished row was ended by its limit on new tokens."""
        return request.tokens[-1] not in self._sampler.end_tokens and not self.completion(request)[1]

    def steps(self, requests: Iterable[Request], sampler: Sampler | None = None) -> Iterator[list[Request]]:
        job, sampler, started = self._job, sampler or self._sampler, time.perf_counter()
        if self._uses_slots:
            steps = self._generator.decoder.steps(requests, sampler, self._slots, self._capacity)
        else:
            steps = self._generator.padded_steps(requests, sampler, self._slots, job.compiler, images=self._text.images)
        for finished, only_decoded in steps:
            if only_decoded and self._rows > 1:  # one row never repays compiling, and may be streaming
                # At a guess, a completion takes half of its limit.
                left = (self._rows - job.written) * self._max_new_tokens / (2 * self._slots * job.shares)
                job.time_step(time.perf_counter() - started, 1, left, by_halves=False)  # a CUDA graph is a whole step
            job.tokens += sum(len(request.tokens) for request in finished)
            yield finished
            started = time.perf_counter()

    def stream(self, request: Request, stdout: TextIO | None) -> None:
        """Prints the completion as it comes, and then a newline."""
        shown = ""

        def show(request: Request, _: Any) -> bool:
            nonlocal shown
            completion, stopped = self.completion(request)
            settled = completion + "\n" if stopped or request.finished else self._text.settled(completion)
            if stdout is not None and len(settled) > len(shown):
                print(visible(settled[len(shown) :]), end="", file=stdout, flush=True)
                shown = settled
            return stopped

        for _ in self.steps([request], dataclasses.replace(self._sampler, watch=show)):
            pass
