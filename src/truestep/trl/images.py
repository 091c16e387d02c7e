"""Rows with images. TRL tokenizes those in its collator, so that is asked for one row's tokens at a time."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from transformers.image_utils import make_flat_list_of_images

from truestep.data.example import IGNORED, Example
from truestep.data.images.files import content_of, decoded, digest_of, source_of
from truestep.data.images.format import ImageFormat
from truestep.errors import UsageError, first_line

_LARGE = 1000  # elements. Pixels have more, and the counts of tiles and patches have fewer


class _WithoutPixels:
    """Stands in for an image processor. Tokens follow from the images' sizes, so each size is processed only once."""

    def __init__(self, processor: Any) -> None:
        self._processor, self._by_sizes = processor, dict[Any, dict[str, Any]]()
        self.seen: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._processor, name)

    def fetch_images(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return list(map(self.fetch_images, given))
        return given if hasattr(given, "getbands") else decoded(content_of(source_of(given, Path())))

    def __call__(self, images: Any, **options: Any) -> Any:
        self.seen = make_flat_list_of_images(images)
        if (sizes := tuple(image.size for image in self.seen)) not in self._by_sizes:
            found = self._processor(images, **options | {"return_tensors": "pt"})
            large = {name: own for name, own in found.items() if hasattr(own, "numel") and own.numel() > _LARGE}
            self._by_sizes[sizes] = dict(found) | {name: x.new_zeros(()).expand(x.shape) for name, x in large.items()}
        return transformers.BatchFeature(self._by_sizes[sizes])


class ImageCollation:
    def __init__(self, collator: Any, token_id: int) -> None:
        self.format, processor = ImageFormat(collator.processor, token_id), copy.copy(collator.processor)
        self._images = processor.image_processor = _WithoutPixels(processor.image_processor)
        self._collate = dataclasses.replace(collator, processor=processor)

    def sequences(self, row: Any, number: int) -> list[Example]:
        """The row's one sequence, or its chosen and its rejected one, with the labels that TRL gives them."""
        own = {name: value for name, value in row.items() if name != "image"}
        own["images"] = [image for image in row.get("images") or [row.get("image")] if image is not None]
        self._images.seen = []
        try:
            batch = {name: each.numpy() for name, each in self._collate([own]).items() if "pixel" not in name}
            seen = self._images.seen[: len(self._images.seen) // len(batch["input_ids"])]  # a pair shows them twice
            images = [self.format.stored(image, digest_of(image), image.size) for image in seen]
        except (ValueError, OSError) as error:
            raise UsageError(f"The row at index {number}: {first_line(error)}") from error
        labels = (
            batch["labels"] if "labels" in batch else np.where(batch["completion_mask"], batch["input_ids"], IGNORED)
        )
        rows = zip(batch["input_ids"], labels, batch["attention_mask"] > 0, strict=True)
        examples = [Example(ids[real], learned[real]) for ids, learned, real in rows]
        tokens = sum(image.tokens for image in images)
        if any((each.input_ids[:-1] == self.format.token_id).sum() != tokens for each in examples):
            raise UsageError(f"The row at index {number}: max_length would cut off an image. Raise it, or give None.")
        return [self.format.with_image_ids(example, images) for example in examples]
