"""The start-up check: the slot cache is used only if it gives the model's own logits."""

import numpy as np
import torch
from torch import Tensor

from truestep.inference.decoding.cache import Unsupported
from truestep.inference.decoding.decoder import SlotDecoder
from truestep.inference.decoding.sampling import Request, Sampler
from truestep.models.forward.check import Check
from truestep.models.internals import can_replace_attention
from truestep.models.positions import position_limit


def rehearse(decoder: SlotDecoder, reach: int = 0) -> list[tuple[Request, Tensor]]:
    """Runs every kind of step: prompts, rows side by side, a row that moves, one that joins, and one alone."""
    config, generator = decoder.model.config, np.random.default_rng(0)
    room = position_limit(config) or reach + 32
    vocabulary = min(config.get_text_config().vocab_size, 5000)
    requests = [
        Request(index, generator.integers(vocabulary, size=min(length, room - limit)).tolist(), limit)
        for index, (length, limit) in enumerate([(5, 2), (reach + 9, 3), (3, 2)])
    ]
    logits: list[list[Tensor]] = [[] for _ in requests]
    sampler = Sampler(watch=lambda request, scores: logits[request.index].append(scores))
    for _ in decoder.steps(requests, sampler, slots=2, capacity=reach + 12):
        pass
    return [(request, torch.stack(own)) for request, own in zip(requests, logits, strict=True)]


def slot_cache_objection(decoder: SlotDecoder, check: Check, reach: int) -> str | None:
    model = decoder.model
    if not can_replace_attention(model):
        return "its attention cannot be replaced"
    try:
        rehearsed = rehearse(decoder, reach)
    except Unsupported as error:
        return str(error)
    verdicts = []
    for request, found in rehearsed:
        ids = torch.tensor([request.prompt + request.tokens[:-1]], device=decoder.device)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False, "return_dict": True}
        expected = decoder.run(lambda: model(**inputs).logits[0, -len(found) :])  # noqa: B023  # called at once
        verdicts.append(check.agrees(found, expected.float()))
    return None if all(verdicts) else "its logits differ with the slot cache"
