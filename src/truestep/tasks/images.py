"""Sets a trial up for images, with the start-up check that its path gives what the model's own forward gives."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.compile.blocks import BlockForward
from truestep.data.example import Example
from truestep.data.images.format import ImageFormat
from truestep.data.text.tokens import tokenize
from truestep.engines.base import Engine
from truestep.engines.device_traits import traits_of
from truestep.engines.hardware import to_device
from truestep.errors import UsageError
from truestep.loop.steps.planner import Planner
from truestep.models.forward.check import Check
from truestep.models.forward.paths import ForwardPath
from truestep.models.forward.probe import LABELLED_TOKENS, choose_path, made_up_examples
from truestep.models.forward.vision import Vision, vision_modules
from truestep.patching import patched

_MOST_THREADS = 8


def see_images(path: ForwardPath, check: Check, images: ImageFormat, engine: Engine) -> None:
    """Gives the policy's path its images, on this engine."""
    vision, ranks = fit_to_images(path, check, images), engine.runtime.ranks
    vision.reduces_together = engine.needs_lockstep and ranks.size > 1
    vision.gathers_with = ranks if engine.shards_weights and ranks.size > 1 else None
    is_batched = vision.is_trained or vision.gathers_with or traits_of(check.device.type).batches_images
    vision.one_at_a_time = not is_batched
    if hasattr(path.model.base_model, "get_rope_index"):  # such a tower would compile anew for each size of image
        for module in vision_modules(path.model):
            if isinstance(module.forward, BlockForward):
                module.forward.stays_eager = True
    engine.cleanup.enter_context(vision.without_dropout())
    if not engine.runtime.layout.dataloader_num_workers:
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        vision.threads = ThreadPoolExecutor(min(max(cores // 2, 1), _MOST_THREADS), "images")
        engine.cleanup.callback(vision.threads.shutdown, cancel_futures=True)


def sharing_images(planner: Planner, path: ForwardPath) -> Planner:
    """An evaluation decodes its images only as it needs them, since its batches are far larger than a step's."""
    if (vision := path.vision) is None:
        return planner
    return dataclasses.replace(
        planner, decode=lambda own: vision.share([each.batch for each in own], decodes=planner.trains)
    )


def own_inputs(example: Example, images: ImageFormat, device: torch.device) -> dict[str, Tensor]:
    return {name: torch.as_tensor(own, device=device) for name, own in images.own_inputs(example).items()}


def fit_to_images(path: ForwardPath, check: Check, images: ImageFormat) -> Vision:
    """Gives a chosen path its images. It goes on with padded batches if only those give the model's outputs."""
    name, least = type(path.model).__name__, images.least
    remedy = "Choose another model, or train it with `truestep.hf.Trainer`."
    if not hasattr(path.model.base_model, "get_image_features"):
        raise UsageError(f"{name} does not put an image's features among the text's tokens. {remedy}")
    path.vision = vision = Vision(path.model, images)
    text, before = (each.input_ids for each in made_up_examples(path, (7, 5)))
    ids = tokenize(least.tokenizer, [least.expansion((image := least.made_up[0]).size).text])[0]
    example = path.example_for_check(np.concatenate([before, ids, np.resize(text, LABELLED_TOKENS)]))
    example = least.with_image_ids(example, [image])
    inputs = own_inputs(example, least, check.device) | {"use_cache": False}
    # A mask over an image needs the tokens' types. A model with M-RoPE takes those for its positions.
    may_look_ahead = bool(vision.token_types) and not hasattr(path.model.base_model, "get_rope_index")
    expected: list[Tensor] = []

    def attempt() -> str | None:
        if not expected:
            with path.plain():
                expected.append(check.run(lambda: path.model.base_model(**inputs)[0][0]).float())
                vision.looks_ahead = may_look_ahead and _looks_ahead(path, check, example)
        found = _hidden_states(path, check, [path.example_for_check(text), example])[-len(example.input_ids) :]
        return None if check.agrees(found, expected[0]) else "its outputs differ with an image"

    with patched(vision, "format", least):
        if (objection := check.objection(attempt, "with an image")) and path.shape.packed:
            check.notify(f"Not packing: {name} gives its own outputs only on padded batches, as {objection}.")
            path.switch("own", packed=False)
            choose_path(path, check, packing=False)
            objection = check.objection(attempt, "with an image")
    if objection:
        raise UsageError(f"{name} cannot be trained on images here, as {objection}. {remedy}")
    return vision


def _hidden_states(path: ForwardPath, check: Check, examples: list[Example]) -> Tensor:
    batch: Any = to_device(path.collate(examples), check.device)
    return check.run(lambda: path.hidden_states(batch)).float()


def _looks_ahead(path: ForwardPath, check: Check, example: Example) -> bool:
    """Whether an image's first token sees its later ones. If not, no bit of its output changes with those."""
    ids, (first, *later) = example.input_ids.copy(), np.flatnonzero(example.input_ids < 0)
    ids[later] = ids[later[:1]]
    changed = dataclasses.replace(example, input_ids=ids)
    return bool((_hidden_states(path, check, [example]) != _hidden_states(path, check, [changed]))[first].any())
