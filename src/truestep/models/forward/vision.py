"""A vision-language model's images on a forward path.

The model's own forward puts the features in the tokens' places. Only its `get_image_features` is replaced, by a
function that sends each distinct image through the tower once, and gives the rows that a pack or a tree asks for.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truestep.data.example import StoredImage, image_places
from truestep.data.images.format import ImageFormat
from truestep.engines.hardware import to_device
from truestep.engines.ranks import Ranks
from truestep.kernels.image_attention import ImageSpans
from truestep.patching import patched

Features = Sequence[Tensor]  # each [tokens, width]: those that replace the embeddings, then any for deeper layers


@dataclasses.dataclass
class WindowImages:
    """What a rank's passes of one step share. It stays on the host when they move to their device."""

    pixels: dict[tuple[int, ...], Any] = dataclasses.field(default_factory=dict)  # by the images' digests, or a Future
    features: dict[int, Features] = dataclasses.field(default_factory=dict)  # by digest, from a frozen tower


def vision_modules(model: Any) -> list[nn.Module]:
    """The modules outside the language model and its head: the tower, and the projector between the two."""
    parts = filter(None, (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()))
    text = {module for part in parts for module in part.modules()}
    return [module for name, module in model.named_modules() if module not in text and "audio" not in name]


class Vision:
    def __init__(self, model: Any, images: ImageFormat) -> None:
        self.format, self._body, self._modules = images, model.base_model, vision_modules(model)
        self.is_trained = any(own.requires_grad for each in self._modules for own in each.parameters(recurse=False))
        accepted = inspect.signature(self._body.forward).parameters
        self.token_types = [name for name in images.token_types if name in accepted]
        self.looks_ahead = False  # an image's tokens also attend to its later ones
        self.reduces_together = False  # every rank's backward pass has to reach the same parameters
        self.gathers_with: Ranks | None = None  # the ranks that hold the tower in shards, and so all run it or none
        self.one_at_a_time = False  # each image passes the tower alone
        self.threads: Executor | None = None
        self._like: Callable[[Features], Any] | None = None  # puts features into the form that the tower gives

    @contextlib.contextmanager
    def without_dropout(self) -> Iterator[None]:
        """Several examples share an image's features, so those cannot have one example's masks."""
        with contextlib.ExitStack() as stack:
            for module in self._modules:
                for name, value in list(vars(module).items()):
                    if isinstance(value, float) and (
                        "drop" in name or (name == "p" and isinstance(module, nn.Dropout))
                    ):
                        stack.enter_context(patched(module, name, 0.0))
            yield

    def share(self, batches: Sequence[dict[str, Any]], *, decodes: bool) -> None:
        """Lets a step's batches share their images. With `decodes`, the pixels are made now, or from now on."""
        window, seen = WindowImages(), set[int]()
        for batch in batches:
            batch["window"] = window
            new = [image for image in _images_of(batch) if self.is_trained or image.digest not in seen]
            seen.update(image.digest for image in new)
            for group in self._groups(new) if decodes else ():
                if (digests := tuple(image.digest for image in group)) not in window.pixels:
                    own = self.threads.submit(self.format.pixels, group) if self.threads else self.format.pixels(group)
                    window.pixels[digests] = own

    def _groups(self, images: list[StoredImage]) -> list[list[StoredImage]]:
        """The images of each call of the tower."""
        return [[image] for image in images] if self.one_at_a_time or not images else [images]

    def inputs(self, batch: dict[str, Any], *, packed: bool) -> dict[str, Any]:
        """The batch's inputs as the model takes them, with `image_rows`: each token's row of the features, or -1."""
        inputs, sequences, tree = batch["inputs"], batch["sequences"], batch["inputs"].get("tree")
        computed = np.arange(sum(batch["lengths"])) if tree is None else batch["computed"]
        images, ids = _images_of(batch), np.concatenate(sequences)[computed]
        firsts = dict(zip((each.digest for each in images), np.cumsum([0, *(x.tokens for x in images)]), strict=False))
        rows, (digests, places) = np.full(len(ids), -1), image_places(ids)
        rows[ids < 0] = places + [firsts[digest] for digest in digests.tolist()]

        def laid_out(values: np.ndarray, filler: int) -> Tensor:
            """From [..., the pass's tokens] to [..., rows, tokens]."""
            if packed:
                return torch.from_numpy(values)[..., None, :]
            lengths = np.array(batch["lengths"])
            padded = np.full((*values.shape[:-1], len(lengths), lengths.max()), filler)
            padded[..., np.arange(lengths.max()) < lengths[:, None]] = values
            return torch.from_numpy(padded)

        own: dict[str, Any] = {"image_rows": laid_out(rows, -1)}
        own |= dict.fromkeys(self.token_types, (own["image_rows"] >= 0).long())
        if hasattr(self._body, "get_rope_index"):
            positions = np.concatenate([self._positions(each, batch["images"]) for each in sequences], 1)
            own["position_ids"] = laid_out(positions[:, computed], 0)
        if packed and self.looks_ahead:
            own["image_spans"] = ImageSpans.of(sequences, computed if tree is None else batch["rows"], computed)
        device = inputs["input_ids"].device
        own["input_ids"] = inputs["input_ids"].masked_fill(inputs["input_ids"] < 0, self.format.token_id)
        return inputs | to_device(own, device)

    @contextlib.contextmanager
    def showing(self, batch: dict[str, Any], inputs: dict[str, Any]) -> Iterator[None]:
        """Around a forward pass on `inputs`, which this changes to make the model ask for the batch's features."""
        window, images, rows = batch.get("window") or WindowImages(), _images_of(batch), inputs.pop("image_rows")
        new = [image for image in images if image.digest not in window.features]
        is_due = self.is_trained and self.reduces_together and torch.is_grad_enabled()
        if self.gathers_with and not is_due:
            is_due = bool(self.gathers_with.max([bool(new)])[0])
        own_features = self._body.get_image_features

        def features(*_: Any, **__: Any) -> Any:
            known = dict(window.features)
            if is_due and not new:
                layers = self._through_tower(own_features, self._made_up, rows.device)
            for group in self._groups(new):
                layers = self._through_tower(own_features, self._pixels(window, group), rows.device)
                parts = zip(*(layer.split([image.tokens for image in group]) for layer in layers), strict=True)
                known |= dict(zip((image.digest for image in group), parts, strict=True))
            window.features = window.features if self.is_trained else known
            if images:
                layers = [torch.cat(parts) for parts in zip(*(known[image.digest] for image in images), strict=True)]
            assert self._like is not None
            return self._like([layer.index_select(0, rows[rows >= 0]) for layer in layers])

        if images or is_due:
            inputs["pixel_values"] = torch.zeros(1, device=rows.device)
        with patched(self._body, "get_image_features", features):
            yield

    def _pixels(self, window: WindowImages, images: list[StoredImage]) -> dict[str, Tensor]:
        take = window.pixels.get if self.is_trained else window.pixels.pop  # a frozen tower needs them only once
        own = take(tuple(image.digest for image in images), None) or self.format.pixels(images)
        return own.result() if isinstance(own, Future) else own

    @functools.cached_property
    def _made_up(self) -> dict[str, Tensor]:
        """A rank without an image makes one up, so that it joins the tower's collectives. No token gets that one."""
        return self.format.least.pixels([self.format.least.made_up[0]])

    def _through_tower(self, features: Callable[..., Any], pixels: dict[str, Tensor], device: torch.device) -> Features:
        with torch.set_grad_enabled(self.is_trained and torch.is_grad_enabled()):
            output = features(**to_device(pixels, device), return_dict=True)
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        self._like = functools.partial(_as_output, type(output), [isinstance(each, Tensor) for each in layers])
        by_image = ([each] if isinstance(each, Tensor) else each for each in layers)
        return [torch.cat([own.flatten(0, -2) for own in parts]) for parts in by_image]

    def _positions(self, ids: np.ndarray, images: dict[int, StoredImage]) -> np.ndarray:
        """The model's own M-RoPE positions for one sequence, as [3, tokens]."""
        digests, places = image_places(ids)
        if not len(digests):
            return np.tile(np.arange(len(ids)), (3, 1))
        grids = torch.tensor([grid for digest in digests[places == 0].tolist() for grid in images[digest].grid])
        plain, types = torch.from_numpy(self.format.plain_ids(ids))[None], torch.from_numpy(ids < 0)[None].long()
        return self._body.get_rope_index(plain, mm_token_type_ids=types, image_grid_thw=grids)[0][:, 0].numpy()


def _images_of(batch: dict[str, Any]) -> list[StoredImage]:
    """The distinct images whose tokens the batch computes. One in an open prefix is not among them."""
    ids = np.concatenate(batch["sequences"])
    digests = image_places(ids[batch["computed"]] if "computed" in batch else ids)[0]
    return [batch["images"][digest] for digest in np.unique(digests).tolist()]


def _as_output(kind: type, are_tensors: list[bool], layers: Features) -> Any:
    first, *deeper = (own if is_tensor else [own] for own, is_tensor in zip(layers, are_tensors, strict=True))
    output = kind(last_hidden_state=layers[0], **{"deepstack_features": deeper} if deeper else {})
    output.pooler_output = first
    return output
