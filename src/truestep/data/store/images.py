"""A store's images. One that is a file stays where it is, and one that a row holds is copied beside the tokens."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import xxhash

from truestep.data.example import GROUP, Example, FilePart, StoredImage

NOTES = "images"  # in `extras` on disk: an example's images as JSON
_COPIES = "image-files"


def noting_images(examples: Iterable[Example], folder: Path) -> Iterator[Example]:
    starts: dict[int, int] = {}  # by content
    with (folder / _COPIES).open("wb") as copies:
        for example in examples:
            notes = []
            for *facts, source in example.images.values():
                if isinstance(source, bytes) and (key := xxhash.xxh3_128_intdigest(source)) not in starts:
                    starts[key] = copies.tell()
                    copies.write(source)
                notes.append([*facts, [starts[key], len(source)] if isinstance(source, bytes) else str(source)])
            group = next(iter(example.images), None) or xxhash.xxh3_64_intdigest(example.input_ids.astype("<i8").data)
            extras = {NOTES: np.frombuffer(json.dumps(notes).encode(), np.uint8), GROUP: np.array([group], "<u8")}
            yield dataclasses.replace(example, extras=example.extras | extras)


def images_from(notes: np.ndarray, folder: Path) -> dict[int, StoredImage]:
    images = {}
    for digest, (width, height), tokens, grid, place in json.loads(notes.tobytes()):
        source = Path(place) if isinstance(place, str) else FilePart(folder / _COPIES, *place)
        images[digest] = StoredImage(digest, (width, height), tokens, grid, source)
    return images
