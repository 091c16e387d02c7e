"""Continuous batching: a finished row leaves at once, and a waiting row takes its slot in the next step."""

import contextlib
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from truestep.data.batching.tree import LEAST_SHARED, common_length
from truestep.data.images.format import ImageFormat
from truestep.inference.decoding.cache import CACHED, SlotCache, Step, Unsupported, on_device
from truestep.inference.decoding.graphs import DecodeGraphs
from truestep.inference.decoding.sampling import Request, Sampler
from truestep.inference.decoding.sources import padded_sources, search
from truestep.models.forward.check import RunModel
from truestep.models.internals import attention_of, set_attention

_PROMPT_TOKENS = 2048  # no more rows join a step that has so many, which bounds its activations


class DecodeStep(NamedTuple):
    finished: list[Request]
    only_decoded: bool  # no prompt was read, so its time compares with other such steps'


class SlotDecoder:
    """Runs a causal language model through its own forward, with only the attention replaced."""

    def __init__(self, model: Any, device: torch.device, run: RunModel, notify: Callable[[str], None]) -> None:
        self.model, self.device, self.run, self._notify = model, device, run, notify
        # Set where the weights stay in place, which CUDA graphs need. It tells which kernels a step would run.
        self.variant: Callable[[], Hashable] | None = None
        self._picks_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._layers = getattr(model.config.get_text_config(), "num_hidden_layers", 1)

    def steps(self, requests: Iterable[Request], sampler: Sampler, slots: int, capacity: int) -> Iterator[DecodeStep]:
        cache, waiting = SlotCache(slots, capacity, self.device), _Queue(requests)
        running: list[Request] = []
        graphs = DecodeGraphs(cache, self._logits, self._notify) if cache.static_shapes and self.variant else None
        while (joining := waiting.admit(cache, len(running))) or running:
            ids, held = [request.tokens[-1] for request in running], [request.length - 1 for request in running]
            if graphs and self.variant and not joining:
                logits = graphs.logits(ids, held, self.variant())
            else:
                ids += [token for request, cached in joining for token in request.prompt[cached:]]
                step = Step(cache, held, [range(cached, request.length) for request, cached in joining])
                logits = self._logits(on_device(ids, self.device), step)
            running += [request for request, _ in joining]
            sampler.advance(running, logits)
            finished = [request for request in running if request.finished]
            for slot in reversed(range(len(running))):
                if running[slot].finished:
                    last = running.pop()
                    if slot < len(running):  # the last row fills the gap
                        cache.move(len(running), slot, last.length - 1)
                        running[slot] = last
            yield DecodeStep(finished, not joining)

    def idle_step(self) -> None:
        """A forward pass for no row. With sharded weights, a rank that is done must go on lending its shards."""
        self._logits(on_device([0], self.device), Step(SlotCache(1, 1, self.device), [], [range(1)]))

    def _logits(self, ids: Tensor, step: Step) -> Tensor:
        """The logits after each row's last token, as [rows, vocabulary]."""
        with step.current(), self._cached_attention(), torch.no_grad():
            inputs = {"input_ids": ids[None], "position_ids": step.positions[None]}
            if self._picks_logits:
                inputs["logits_to_keep"] = step.last_tokens
            logits = self.run(lambda: self.model(**inputs, use_cache=False, return_dict=True).logits)[0]
        if step.layers_run < self._layers:
            raise Unsupported("some of its layers mix tokens by other means than attention")
        return (logits if self._picks_logits else logits[step.last_tokens]).float()

    @contextlib.contextmanager
    def _cached_attention(self) -> Iterator[None]:
        config = self.model.config.get_text_config()
        own = attention_of(config)
        set_attention(config, CACHED)
        try:
            yield
        finally:
            set_attention(config, own)


class _Queue:
    def __init__(self, requests: Iterable[Request]) -> None:
        self._requests = iter(requests)
        self._next: Request | None = None

    def admit(self, cache: SlotCache, running: int) -> list[tuple[Request, int]]:
        """The rows that join, each with the length of the start that its slot has got from the cache."""
        joining, prompts, tokens = [], dict[int, np.ndarray](), 0
        for slot in range(running, cache.slots):
            request = self._next = self._next or next(self._requests, None)
            if request is None or tokens >= _PROMPT_TOKENS:
                break
            prompt = np.array(request.prompt)
            cached, source = cache.longest_start(prompt, slot)
            if any(common_length(prompt[:-1], other) >= cached + LEAST_SHARED for other in prompts.values()):
                break  # the next step will find that start in the cache
            if source != slot:
                cache.move(source, slot, cached)
            joining.append((request, cached))
            prompts[slot], self._next, tokens = prompt, None, tokens + len(prompt) - cached
            cache.prompts[slot] = prompt[:cached]
        cache.prompts |= prompts
        return joining


def padded_steps(
    generate: Callable[..., Any],
    device: torch.device,
    requests: Iterable[Request],
    sampler: Sampler,
    slots: int,
    *,
    encodes: bool = False,
    images: ImageFormat | None = None,
) -> Iterator[DecodeStep]:
    """The same rows through transformers' `generate`, a padded batch at a time. `encodes` is for an encoder-decoder."""
    waiting = iter(requests)
    while batch := list(itertools.islice(waiting, slots)):
        # Rows near the model's last position go alone: a finished row's positions go on counting in a batch.
        for part in [batch] if len({request.limit for request in batch}) == 1 else [[request] for request in batch]:
            if sampler.beams > 1:
                _search(generate, device, part, sampler)
            elif encodes:  # its repetition penalty counts only what the decoder has written
                inputs = padded_sources([request.prompt for request in part], device)
                inputs |= {"repetition_penalty": sampler.repetition_penalty}
                _complete(generate, inputs, part, dataclasses.replace(sampler, repetition_penalty=1.0))
            else:
                _complete(generate, _padded_prompts(part, device, images) | {"repetition_penalty": 1.0}, part, sampler)
        yield DecodeStep(batch, only_decoded=False)


def _search(generate: Callable[..., Any], device: torch.device, batch: list[Request], sampler: Sampler) -> None:
    options = {"max_new_tokens": batch[0].limit, "num_beams": sampler.beams, "eos_token_id": sorted(sampler.end_tokens)}
    found = search(generate, device, [request.prompt for request in batch], sampler.end_tokens, **options)
    for request, tokens in zip(batch, found, strict=True):
        request.tokens, request.finished = tokens, True
        if sampler.watch:
            sampler.watch(request, torch.empty(0))


def _padded_prompts(batch: list[Request], device: torch.device, images: ImageFormat | None) -> dict[str, Any]:
    width = max(request.length for request in batch)
    # A row is padded with its own first token, which the sampler's repetition penalty has seen anyway.
    ids = [request.prompt[:1] * (width - request.length) + request.prompt for request in batch]
    mask = [[0] * (width - request.length) + [1] * request.length for request in batch]
    inputs = {"input_ids": torch.tensor(ids, device=device), "attention_mask": torch.tensor(mask, device=device)}
    if images is None or not any(request.images for request in batch):
        return inputs
    inputs["input_ids"].masked_fill_((inputs["input_ids"] == images.token_id) & (inputs["attention_mask"] == 0), 0)
    pixels = images.pixels([image for request in batch for image in request.images])
    types = dict.fromkeys(images.token_types, (inputs["input_ids"] == images.token_id).long())
    return inputs | types | {name: own.to(device) for name, own in pixels.items()}


def _complete(generate: Callable[..., Any], inputs: dict[str, Any], batch: list[Request], sampler: Sampler) -> None:
    device = inputs["input_ids"].device

    def choose(_: Tensor, scores: Tensor) -> Tensor:
        if live := [row for row, request in enumerate(batch) if not request.finished]:
            sampler.advance([batch[row] for row in live], scores[on_device(live, device)].float())
        chosen = on_device([[request.tokens[-1]] for request in batch], device)
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0)

    def finished(*_: Any, **__: Any) -> Tensor:
        return on_device([request.finished for request in batch], device, torch.bool)

    generate(
        **inputs,
        max_new_tokens=batch[0].limit,
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        pad_token_id=0,
        logits_processor=[choose],
        stopping_criteria=[finished],
    )
