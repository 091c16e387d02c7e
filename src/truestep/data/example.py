"""A tokenized example, as the built-in tasks see it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

IGNORED = -100
GROUP = "group"  # in `extras`: one number that the examples from one text share, so that they are held out together
IMAGE_DIGEST_BITS = 44
_PLACE_BITS = 18  # for a token's place in its image


class FilePart(NamedTuple):
    path: Path
    start: int
    size: int


class StoredImage(NamedTuple):
    digest: int  # of its file's bytes
    size: tuple[int, int]  # upright: its width and height
    tokens: int
    grid: list[list[int]]  # for M-RoPE: the frames, rows and columns of its patches
    source: Any  # a path, a FilePart, a file's bytes, or a decoded image


@dataclass(frozen=True)
class Example:
    input_ids: np.ndarray  # [tokens], integers. An image's tokens have the negative ones of `image_ids`
    labels: np.ndarray | None = None  # [tokens], unshifted, IGNORED where there is no loss
    token_type_ids: np.ndarray | None = None  # [tokens], where the tokenizer makes them
    target: int | float | None = None  # one number for the whole example
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # a task's own, each flat and of any length
    seed: int = 0  # for the dropout masks. It follows from the step and the example's place in the window
    images: Mapping[int, StoredImage] = field(default_factory=dict)  # by digest


def image_ids(image: StoredImage) -> np.ndarray:
    """Ids that no other image has. Whatever compares, sorts or hashes tokens then tells images apart too."""
    return ~((image.digest << _PLACE_BITS) + np.arange(image.tokens, dtype=np.int64))


def image_places(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each token of an image among `ids`: that image's digest, and the token's place in it."""
    return np.divmod(~ids[ids < 0].astype(np.int64), 1 << _PLACE_BITS)


def images_in(example: Example) -> list[StoredImage]:
    """The example's images in their order, each as often as it occurs."""
    digests, places = image_places(example.input_ids)
    return [example.images[digest] for digest in digests[places == 0].tolist()]
