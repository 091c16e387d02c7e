"""Completes prompts with a model that is being trained, on any engine."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from truestep.data.images.format import ImageFormat
from truestep.engines.base import evaluating
from truestep.engines.memory import free_host_memory
from truestep.inference.decoding.generator import Generator
from truestep.inference.decoding.sampling import Request, Sampler
from truestep.kernels.few_rows import few_rows_kernel
from truestep.loop.context import state_of
from truestep.tasks.trial import ModelTrial

_MOST_SLOTS = {"cpu": 64, "cuda": 512}  # more rows side by side are no faster for each


class SamplingPolicy:
    """With `gathers`, sharded weights are made whole once. Otherwise the ranks gather them for every token."""

    def __init__(self, trial: ModelTrial, capacity: int, *, gathers: bool, most_slots: int | None = None) -> None:
        """`capacity` is the most tokens in a prompt with its completion."""
        self._trial, self._capacity, self._gathers, self._state = trial, capacity, gathers, state_of(trial.context)
        self.images: ImageFormat | None = None  # for prompts that have any, which transformers then completes
        self._most_slots = most_slots or _MOST_SLOTS[trial.check.device.type]
        self._generator = Generator(dataclasses.replace(trial.check, model=trial.path.model, run=self._run))
        self._is_alone = gathers or not trial.engine.shards_weights  # a forward pass needs no other rank
        if gathers and not trial.engine.shards_weights and trial.check.device.type == "cuda":
            self._generator.decoder.variant = lambda: self._state.compiler.active

    @contextlib.contextmanager
    def ready(self) -> Iterator[None]:
        """Sets the model up for `complete`, with its weights as they are now. Every rank must enter."""
        trial, state = self._trial, self._state
        with contextlib.ExitStack() as stack:
            stack.enter_context(evaluating([trial.engine.model]))
            stack.enter_context(trial.path.plain())
            if not state.tuner.decided:  # `--compile auto` is still timing the training's blocks
                stack.enter_context(state.compiler.paused())
            if self._gathers:
                stack.enter_context(trial.engine.whole_weights())
                if state.compiler.backend == "inductor":
                    stack.enter_context(few_rows_kernel(trial.engine.model, state.notice))
            _ = self.uses_slots  # its check needs all ranks
            yield

    @functools.cached_property
    def uses_slots(self) -> bool:
        """Whether the model decodes with the slot cache, and not through transformers."""
        return not self.images and self._generator.prepare(self._capacity, self._state.compiler)

    def complete(self, requests: list[Request], sampler: Sampler) -> None:
        """Finishes this rank's requests. Unless the weights are whole, every rank must call it."""
        ranks, generator, compiler = self._state.ranks, self._generator, self._state.compiler
        capacity = max((request.length + request.limit for request in requests), default=1)
        slots = min(self._slots_for(capacity), len(requests))
        if self._is_alone:
            own = (
                generator.decoder.steps(requests, sampler, slots, capacity)
                if self.uses_slots
                else generator.padded_steps(requests, sampler, slots, compiler, images=self.images)
            )
            for _ in own:
                pass
        elif self.uses_slots:
            steps = generator.decoder.steps(requests, sampler, slots, capacity)
            # Every forward pass gathers weights from all ranks, so each takes as many as the slowest.
            while ranks.max([not all(request.finished for request in requests)])[0]:
                if next(steps, None) is None:
                    generator.decoder.idle_step()
        else:  # all ranks complete all prompts, in the same batches
            shares, slots = ranks.allgather(requests), int(ranks.max([slots])[0])
            shares[ranks.rank] = requests
            everyones = [request for share in shares for request in share]
            for _ in generator.padded_steps(
                everyones, sampler, slots, compiler, sharded=ranks.size > 1, images=self.images
            ):
                pass

    def _run(self, function: Callable[[], Any]) -> Any:
        self._state.runtime.note_progress()
        return self._trial.engine.run(lambda _: function())

    def _slots_for(self, capacity: int) -> int:
        """As many rows as half of the free memory has keys and values for, in a power of two."""
        config, device = self._trial.path.model.config.get_text_config(), self._trial.check.device
        heads = getattr(config, "num_attention_heads", 1)
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        values = 2 * config.num_hidden_layers * (getattr(config, "num_key_value_heads", None) or heads) * width
        if device.type == "cuda":
            free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        else:
            free = free_host_memory() // self._state.ranks.size
        rows = max(free // (2 * values * capacity * self._trial.check.dtype.itemsize), 1)
        return min(1 << (rows.bit_length() - 1), self._most_slots)
