"""Turns a text's marks for images into the tokens that the model's processor gives them."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from typing_extensions import override

from truestep.data.example import Example, StoredImage
from truestep.data.images.format import ImageFormat, writes_images
from truestep.data.readers.table import Row, plural
from truestep.data.text.chat import LabelledText
from truestep.data.text.encode import Encoder
from truestep.data.text.image_rows import Exchange, mark, numbered, numbers_in, texts_of, with_texts
from truestep.data.text.messages import IMAGE_MARK, Conversation
from truestep.data.text.records import Completion, Record
from truestep.data.text.template import PLAIN_TEMPLATE, Source
from truestep.data.text.tokens import Segment
from truestep.errors import UsageError

_ROWS_AT_ONCE = 32
_PLAIN_WITH_MACRO = PLAIN_TEMPLATE.replace("message['content']", "text(message['content'])")


def images_of(content: Exchange, row: Row, images: ImageFormat) -> list[StoredImage]:
    """The images that the numbered marks stand for, in their order."""
    try:
        return [images.stored(*row.images.measure(number, images)) for number in numbers_in(content)]
    except UsageError as error:
        raise row.error(str(error)) from None


def for_template(content: Any, images: ImageFormat) -> Any:
    """A chat template writes the model's placeholder for each mark. A text that gets no such help needs it now."""
    if isinstance(content, Conversation) and writes_images(images.tokenizer, images.placeholder):
        return content
    return with_texts(content, [IMAGE_MARK.sub(lambda _: images.inline, text) for text in texts_of(content)])


def expanded(segments: list[Segment], own: list[StoredImage], row: Row, images: ImageFormat) -> list[Segment]:
    """Puts each image's tokens in its placeholder's place."""
    pieces = [segment.text.split(images.placeholder) for segment in segments]
    if any(segment.labelled and len(texts) > 1 for segment, texts in zip(segments, pieces, strict=True)):
        raise row.error("an answer holds an image, and the model writes only text. Move it into a question.")
    if (written := sum(map(len, pieces)) - len(pieces)) != len(own):
        raise row.error(
            f"the text has {images.placeholder} {plural(written, 'time')} for {plural(len(own), 'image')}. "
            + ("Remove it from the text." if written > len(own) else "Give a --chat_template that writes images.")
        )
    texts = (images.expansion(image.size).text for image in own)
    return [
        Segment(first + "".join(next(texts) + piece for piece in others), segment.labelled)
        for segment, (first, *others) in zip(segments, pieces, strict=True)
    ]


def _without_image(record: Record) -> Record:
    if record.row.images.values:
        raise record.row.error("the row has an image, and no question. Give it a prompt and a completion.")
    if isinstance(record.content, tuple):  # a document that merely spells the placeholder
        return Record(record.row, tuple(IMAGE_MARK.sub("<image>", text) for text in record.content))
    return record


class ImageEncoder(Encoder):
    def __init__(self, *arguments: Any, images: ImageFormat, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._images, self.prompts.always_starts = images, True

    @property
    @override
    def supplied_template(self) -> Source | None:
        """The plain template is saved with a way to write parts, which is how other programs give it an image."""
        source = super().supplied_template
        if not (isinstance(source, str) and self.prompts.chat.template.plain):
            return source
        parts = (
            f"{{% for x in content %}}{{{{ x.text if x.type == 'text' else {self._images.inline!r} }}}}{{% endfor %}}"
        )
        macro = (
            f"{{% macro text(content) %}}{{% if content is string %}}{{{{ content }}}}{{% else %}}{parts}{{% endif %}}"
        )
        return source.replace(PLAIN_TEMPLATE, macro + "{% endmacro %}" + _PLAIN_WITH_MACRO)

    @override
    def documents(self, records: Iterable[Record]) -> Iterator[Example]:
        return super().documents(map(_without_image, records))

    @override
    def tokens(self, records: Iterable[Record]) -> Iterator[Example]:
        return super().tokens(map(_without_image, records))

    @override
    def exchanges(self, records: Iterable[Record], *, may_split: bool = False) -> Iterator[Example]:
        return super().exchanges(self._with_numbers(records), may_split=may_split)

    def _with_numbers(self, records: Iterable[Record]) -> Iterator[Record]:
        """Also measures the images side by side, which is most of the work. The rows remember the results."""

        def measure(record: Record) -> None:
            images_of(record.content, record.row, self._images)

        def with_numbers(record: Record) -> Record:
            content, marks = record.content, mark() * record.row.images.listed
            if isinstance(content, Completion) and content.turns and not content.turns[-1]["content"].strip():
                turns = [*content.turns[:-1], {"role": "user", "content": marks}]  # the images are the whole question
                content = dataclasses.replace(content, turns=turns)
            return Record(record.row, numbered(self.prompts.exchange(content), record.row))

        waiting = map(with_numbers, records)
        while batch := list(itertools.islice(waiting, _ROWS_AT_ONCE)):
            with ThreadPoolExecutor(8) as threads:  # a failure is met again, in the rows' order
                for record in {id(record.row): record for record in batch}.values():
                    threads.submit(measure, record)
            yield from batch

    @override
    def _labelled(self, record: Record) -> LabelledText:
        own = images_of(record.content, record.row, self._images)
        text = super()._labelled(Record(record.row, for_template(record.content, self._images)))
        text.segments = expanded(text.segments, own, record.row, self._images)
        return text

    @override
    def _language_example(self, record: Record, ids: Any, labels: Any, share: float = 1) -> Example:
        is_text = isinstance(record.content, Exchange)
        own = images_of(record.content, record.row, self._images) if is_text else []
        places = np.flatnonzero(np.asarray(ids) == self._images.token_id)
        if own and (share < 1 or len(ids) > self.max_length) and places[-1:].sum() >= self.max_length - 1:
            raise record.row.error(
                f"the limit of {self.max_length:,} tokens would cut off an image, in a row of "
                f"{round(len(ids) / share):,}. Raise --max_seq_length, or give a lower --max_pixels."
            )
        if len(places) != sum(image.tokens for image in own):
            raise record.row.error("its tokens for images do not match its images. Remove them from the text.")
        return self._images.with_image_ids(super()._language_example(record, ids, labels, share), own)
