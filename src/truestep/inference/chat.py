"""`truestep chat`: the turns of a conversation, and what of them the model reads."""

import functools
from pathlib import Path
from typing import Any, TextIO

from truestep.data.example import StoredImage
from truestep.data.readers.table import Tally, plural
from truestep.data.text.image_rows import RowImages, mark, numbers_in
from truestep.data.text.messages import IMAGE_MARK, Conversation, Message
from truestep.errors import UsageError
from truestep.inference.completer import Completer
from truestep.inference.decoding.generator import Generator
from truestep.inference.decoding.sampling import Request
from truestep.inference.job import InferenceJob, open_job
from truestep.inference.keyboard import Keyboard
from truestep.inference.settings import ChatSettings, EngineSettings
from truestep.inference.text import TextFormat, row_named
from truestep.models.kinds import LANGUAGE_MODEL
from truestep.models.loading import sees_images
from truestep.models.positions import position_limit


def chat(
    engine: EngineSettings, settings: ChatSettings, keyboard: Keyboard, stdout: TextIO | None, stderr: TextIO
) -> dict[str, Any]:
    with open_job(engine, lambda _: LANGUAGE_MODEL, stderr, "Lower --max_new_tokens, or use a smaller --dtype.") as job:
        dialogue = Dialogue(job, settings)
        with job.load_model().decoding() as generator:
            if keyboard.is_terminal:
                job.display.line(keyboard.HELP + " /image PATH attaches an image." * sees_images(job.source.config))
            for message in keyboard.messages():
                if message.strip() == "/clear":
                    dialogue.clear()
                    continue
                try:
                    if message.split()[0] == "/image":
                        dialogue.attach(message.strip().removeprefix("/image").strip().strip("'\""))
                    else:
                        dialogue.answer(message, generator, stdout)
                except UsageError as error:
                    if not keyboard.is_terminal:  # the lines that follow may build on this one
                        raise
                    job.display.line(f"Warning: {error}")
                except KeyboardInterrupt:
                    if not keyboard.is_terminal:
                        raise
                    job.display.line("")
        return {"messages": dialogue.transcript, "notices": job.display.notices}


class Dialogue:
    def __init__(self, job: InferenceJob, settings: ChatSettings) -> None:
        self._job, self._settings, self._notify = job, settings, job.display.notice
        config, tokenizer = job.source.config, job.source.tokenizer()
        options: dict[str, Any] = {"stop": settings.stop, "continues": False}
        self._text_format = functools.partial(TextFormat, tokenizer, config, settings.max_new_tokens, **options)
        self._tokenizer, self._text = tokenizer, self._text_format()
        self._images, self._attached = RowImages([], 0, Path()), list[int]()  # all so far, and the next message's
        if settings.max_pixels:  # which a model that reads only text refuses
            self._text = self._text_format(images=job.source.image_format(tokenizer, settings.max_pixels))
        for path in settings.image:
            self.attach(path)
        self._positions = position_limit(config)
        self._opening = [] if settings.system is None else [{"role": "system", "content": settings.system}]
        self.messages: list[Message] = list(self._opening)
        self._first = len(self._opening)  # the earliest turn that the model still reads
        self._count = 0  # of the user's messages
        if not tokenizer.chat_template:
            self._notify(f"Warning: {job.source.name} has no chat template, so a plain one is used.")
        # Before the weights are read.
        subject = "--system" if self._opening else job.source.name
        self._limit(self._encode([{"role": "user", "content": "Hi"}], subject)[0], subject)

    def attach(self, path: str) -> None:
        """Adds an image to the next message."""
        if self._text.images is None:
            self._text = self._text_format(images=self._job.source.image_format(self._tokenizer))
        assert self._text.images is not None
        self._images.values.append(path)
        self._images.measure(len(self._images.values) - 1, self._text.images)
        self._attached.append(len(self._images.values) - 1)

    @property
    def transcript(self) -> list[Message]:
        """The turns, each with its images' paths."""
        paths = [[self._images.values[n] for n in numbers_in(turn["content"])] for turn in self.messages]
        return [
            turn | ({"content": IMAGE_MARK.sub("<image>", turn["content"]), "images": own} if own else {})
            for turn, own in zip(self.messages, paths, strict=True)
        ]

    def clear(self) -> None:
        self.messages, self._first, self._attached = list(self._opening), len(self._opening), []
        self._job.display.line("This is a new conversation.")

    def answer(self, message: str, generator: Generator, stdout: TextIO | None) -> None:
        self._count += 1
        question = {"role": "user", "content": "".join(map(mark, self._attached)) + IMAGE_MARK.sub("", message)}
        self._attached = []
        request = self._request(question)
        completer = Completer(self._job, generator, self._text, self._settings, request.length + request.limit)
        try:
            completer.stream(request, stdout)
        finally:
            if request.tokens:  # after Ctrl-C too, as the next message may refer to what was shown
                self.messages += [question, {"role": "assistant", "content": completer.completion(request)[0]}]
        if completer.is_cut(request):
            at_limit = request.limit == self._settings.max_new_tokens
            cause = f"--max_new_tokens {request.limit}" if at_limit else "the model's last position"
            self._notify(f"Answer {self._count} was cut at {cause}.")

    def _request(self, question: Message) -> Request:
        """Leaves out the oldest exchanges until an answer has room."""
        subject, first, positions = f"Message {self._count}", self._first, self._positions
        ids, images = self._encode([*self.messages[first:], question], subject)
        # Most answers are far shorter than their limit, so not all of it is kept free.
        longest = positions - min(self._settings.max_new_tokens, positions // 4) if positions else len(ids)
        while len(ids) > longest and first < len(self.messages):
            first += 2
            ids, images = self._encode([*self.messages[first:], question], subject)
        request = Request(self._count - 1, ids, self._limit(ids, subject), images=images)
        if first > self._first:
            self._first, lost = first, plural((first - len(self._opening)) // 2, "exchange")
            self._notify(
                f"{subject}: the conversation has outgrown the model's {positions:,} positions, "
                f"so it no longer reads the first {lost}."
            )
        return request

    def _encode(self, turns: list[Message], subject: str) -> tuple[list[int], list[StoredImage]]:
        messages = [*self._opening, *turns]
        try:
            "".join(message["content"] for message in messages).encode()
        except UnicodeEncodeError:
            raise UsageError(f"{subject} is not text in this terminal's encoding. Convert it, as with iconv.") from None
        with row_named(subject) as row:
            row.images = self._images
            return self._text.encode(Conversation(messages), row, Tally())

    def _limit(self, ids: list[int], subject: str) -> int:
        with row_named(subject) as row:
            return self._text.limit(ids, row, Tally())
