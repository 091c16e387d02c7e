"""Chooses how a model decodes: with the slot cache where that passes its check, else through transformers."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from truestep.compile.compiler import Compiler
from truestep.data.images.format import ImageFormat
from truestep.inference.decoding.calls import GenerateCall
from truestep.inference.decoding.check import rehearse, slot_cache_objection
from truestep.inference.decoding.decoder import DecodeStep, SlotDecoder, padded_steps
from truestep.inference.decoding.sampling import Request, Sampler, settings_objection
from truestep.models.forward.check import Check
from truestep.models.forward.probe import reaches_of
from truestep.models.forward.rope import rescaling_length


class Generator:
    def __init__(self, check: Check) -> None:
        self._check, self.decoder = check, SlotDecoder(check.model, check.device, check.run, check.notify)
        self._model = self.decoder.model
        self._objections: dict[int, str | None] = {}  # by the reach that was checked
        self._warmed_up: Compiler | None = None

    def prepare(self, capacity: int, compiler: Compiler, call: GenerateCall | None = None) -> bool:
        """Whether rows of up to `capacity` tokens can use the slot cache. If so, its graphs are compiled now."""
        config = self._model.config
        objection = call.objection if call else settings_objection(self._model.generation_config.to_diff_dict())
        objection = "it is an encoder-decoder" if config.is_encoder_decoder else objection
        # Such RoPE follows the longest row of a step, and so outdates the keys that are already cached.
        if not objection and capacity > (rescaling_length(config) or capacity):
            objection = "it rescales its positions at this length"
        if not objection:
            reach = max((reach for reach in reaches_of(config) if reach < capacity), default=0)
            if reach not in self._objections:
                check = dataclasses.replace(self._check, compiler=compiler)
                self._objections[reach] = check.objection(
                    lambda: slot_cache_objection(self.decoder, check, reach), "with the slot cache"
                )
            objection = self._objections[reach]
        if objection:
            name = type(self._model).__name__
            self._check.notify(f"{name} runs transformers' own generate, uncompiled, as {objection}.")
        elif compiler.active and self._warmed_up is not compiler:
            rehearse(self.decoder)
            self._warmed_up = compiler
        return not objection

    def padded_steps(
        self,
        requests: Iterable[Request],
        sampler: Sampler,
        slots: int,
        compiler: Compiler,
        *,
        sharded: bool = False,
        images: ImageFormat | None = None,
    ) -> Iterator[DecodeStep]:
        def generate(**options: Any) -> Any:
            # transformers' cache names its layer, so each block would need a graph of its own.
            with compiler.paused(), torch.no_grad():
                return self.decoder.run(lambda: self._model.generate(**options, synced_gpus=sharded))

        alone = rescaling_length(self._model.config) is not None  # or a row would get the longest one's positions
        options = {"encodes": self._model.config.is_encoder_decoder, "images": images}
        return padded_steps(generate, self.decoder.device, requests, sampler, 1 if alone else slots, **options)
