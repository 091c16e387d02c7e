"""A model's processor, as truestep uses it: the tokens that an image becomes, and the pixels that the model gets."""

import copy
import dataclasses
import functools
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from truestep.data.example import Example, FilePart, StoredImage, image_ids, images_in
from truestep.data.images.files import as_png, content_of, decoded, digest_of, pillow
from truestep.errors import UsageError, first_line

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # the names by which models are told an image's tokens
_SCALED_TO = "truestep_max_pixels"  # saved with an image processor that has no such limit of its own


class Expansion(NamedTuple):
    text: str  # what the processor writes for an image, separators included
    tokens: int  # those among them that the image's features replace
    grid: list[list[int]]  # for M-RoPE: the frames, rows and columns of its patches


class ImageFormat:
    def __init__(self, processor: Any, token_id: int, max_pixels: int | None = None) -> None:
        """`token_id` is that of the tokens which an image's features replace."""
        self.tokenizer, self.token_id, self.placeholder = processor.tokenizer, token_id, str(processor.image_token)
        self.inline = self.placeholder  # with the tokens that a chat template would write around it
        # Threads use this copy, and a tokenizer cannot be used while its settings are changed.
        self._processor = copy.deepcopy(processor)
        self._sizes: dict[int, tuple[int, int]] = {}  # by content, so that many questions decode their image once
        self._expansions: dict[tuple[int, int], Expansion] = {}
        if max_pixels:
            _limit(self._processor.image_processor, max_pixels)

    @functools.cached_property
    def least(self) -> "ImageFormat":
        """The same format at the fewest pixels, for the images that truestep makes up."""
        return ImageFormat(self._processor, self.token_id, 112 * 112)

    @property
    def settings(self) -> str:
        """All that decides an image's tokens and pixels, for a cache's key."""
        return self._processor.to_json_string()

    def save_pretrained(self, folder: Path) -> None:
        """Saves the tokenizer, and brings the processor's files in the folder up to `max_pixels`."""
        self.tokenizer.save_pretrained(folder)
        path, own = folder / "processor_config.json", json.loads(self.settings)
        stored = json.loads(path.read_bytes()) if path.exists() else {}  # it may have a video processor's settings
        path.write_text(json.dumps(stored | own, indent=2) + "\n")
        self._processor.image_processor.save_pretrained(folder)  # where older readers look

    # Tokens.

    def measure(self, source: Any) -> tuple[Any, int, tuple[int, int]]:
        """Decodes an image, to refuse a broken one. Returns what to store of it, its digest and its size."""
        if hasattr(source, "getbands"):
            source = as_png(source)
        key = xxhash.xxh3_128_intdigest(content := content_of(source))  # two of a million images may share a digest
        if key not in self._sizes:
            name = f"the image {str(source)!r}" if isinstance(source, Path) else "an image"
            self._sizes[key] = decoded(content, name).size
        return source, digest_of(content), self._sizes[key]

    def stored(self, source: Any, digest: int, size: tuple[int, int]) -> StoredImage:
        _, tokens, grid = self.expansion(size)
        return StoredImage(digest, size, tokens, grid, source)

    def expansion(self, size: tuple[int, int]) -> Expansion:
        """An image's tokens follow from its size alone."""
        if size not in self._expansions:
            try:
                found = self._processed([pillow().Image.new("RGB", size)], return_text_replacement_offsets=True)
            except ValueError as error:
                cause = f"the model's processor refuses an image of {size[0]} x {size[1]} ({first_line(error)})"
                raise UsageError(f"{cause}. Crop or pad it.") from None
            text, grid = found["text_replacement_offsets"][0][0]["replacement"], found.get("image_grid_thw")
            tokens = int((found["input_ids"] == self.token_id).sum())
            self._expansions[size] = Expansion(sys.intern(text), tokens, [] if grid is None else grid.tolist())
        return self._expansions[size]

    def with_image_ids(self, example: Example, images: Sequence[StoredImage]) -> Example:
        """Gives the example its `images`, and each of their tokens an id of its own."""
        ids, own = np.array(example.input_ids, np.int64), [np.zeros(0, np.int64), *map(image_ids, images)]
        ids[ids == self.token_id] = np.concatenate(own)
        return dataclasses.replace(example, input_ids=ids, images={image.digest: image for image in images})

    def plain_ids(self, ids: np.ndarray) -> np.ndarray:
        return np.where(ids < 0, self.token_id, ids)

    # Pixels.

    def pixels(self, images: Sequence[StoredImage]) -> dict[str, Any]:
        """The processor's tensors for these images together, by the names of the model's arguments."""
        found = self._processed(list(map(_read, images)))
        of_text = ("input_ids", "attention_mask", *TOKEN_TYPES)
        return {
            name: own.bool() if name.endswith("mask") else own for name, own in found.items() if name not in of_text
        }

    @functools.cached_property
    def token_types(self) -> list[str]:
        """The names under which the processor marks the tokens of images."""
        found = self.least.made_up[1]
        return [name for name in TOKEN_TYPES if name in found and found[name].any()]

    @functools.cached_property
    def made_up(self) -> tuple[StoredImage, Any]:
        """An image of noise, and all that the processor gives for it."""
        image = pillow().Image.fromarray(np.random.default_rng(0).integers(256, size=(84, 140, 3), dtype=np.uint8))
        return self.stored(image, digest_of(image), image.size), self._processed([image])

    def own_inputs(self, example: Example) -> dict[str, Any]:
        """One sequence as the model's own forward takes it. The token ids and types are arrays."""
        ids, images = example.input_ids, images_in(example)
        inputs = {"input_ids": self.plain_ids(ids)} | dict.fromkeys(self.token_types, (ids < 0).astype(np.int64))
        return {name: own[None] for name, own in inputs.items()} | (self.pixels(images) if images else {})

    def _processed(self, images: list[Any], **options: Any) -> Any:
        if most := getattr(self._processor.image_processor, _SCALED_TO, None):
            images = [_scaled_down(image, most) for image in images]
        text = self.placeholder * len(images)
        return self._processor(images=[images], text=[text], add_special_tokens=False, return_tensors="pt", **options)


def writes_images(tokenizer: Any, placeholder: str) -> bool:
    """Whether the tokenizer's chat template writes the placeholder for a part that is an image."""
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Why?"}]}
    try:
        return placeholder in tokenizer.apply_chat_template([turn], tokenize=False)
    except Exception:  # a template is a program, and can raise anything
        return False


def _read(image: StoredImage) -> Any:
    if not isinstance(content := content_of(image.source), bytes):
        return content
    if digest_of(content) != image.digest:
        name = image.source.path if isinstance(image.source, FilePart) else image.source
        raise UsageError(f"The image {name} has changed since the job began. Restore it, or start a new run.")
    return decoded(content)


def _scaled_down(image: Any, most: int) -> Any:
    scale = math.sqrt(most / (image.width * image.height))
    return image if scale >= 1 else image.resize([max(int(side * scale), 1) for side in image.size])


def _limit(processor: Any, most: int) -> None:
    """Sets an image processor's own limit where it has one, so that any program that loads it scales alike."""
    size: Any = getattr(processor, "size", None)
    if tile := getattr(processor, "max_image_size", None):  # SmolVLM cuts an image into square tiles
        tiles = max(math.isqrt(most) // tile["longest_edge"], 1)
        processor.size = dataclasses.replace(size, longest_edge=min(size.longest_edge, tiles * tile["longest_edge"]))
    elif hasattr(processor, "merge_size") and size and size.get("longest_edge"):  # Qwen's two edges count pixels
        processor.size = dataclasses.replace(size, shortest_edge=min(size.shortest_edge, most), longest_edge=most)
    else:
        setattr(processor, _SCALED_TO, most)
