"""Chooses how a model decodes: with the slot cache where that passes its check, else through transformers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from truestep.compile.compiler import Compiler
from truestep.inference.decoding import check
from truestep.inference.decoding.calls import GenerateCall
from truestep.inference.decoding.decoder import DecodeStep, SlotDecoder, padded_steps
from truestep.inference.decoding.sampling import Request, Sampler, settings_objection
from truestep.models.forward.check import RunModel
from truestep.models.forward.rope import rescaling_length


class Generator:
    def __init__(
        self, model: Any, device: torch.device, dtype: torch.dtype, notify: Callable[[str], None], run: RunModel
    ) -> None:
        self.decoder = SlotDecoder(model, device, run, notify)
        self._model, self._dtype, self._notify = model, dtype, notify
        self._objections: dict[int, str | None] = {}  # by the reach that was checked
        self._warmed_up: Compiler | None = None

    def prepare(self, capacity: int, compiler: Compiler, call: GenerateCall | None = None) -> bool:
        """Whether rows of up to `capacity` tokens can use the slot cache. If so, its graphs are compiled now."""
        config = self._model.config
        objection = call.objection if call else settings_objection(self._model.generation_config.to_diff_dict())
        objection = "it is an encoder-decoder" if config.is_encoder_decoder else objection
        if not objection and check.rescales_positions(config, capacity):
            objection = "it rescales its positions at this length"
        if not objection:
            if (reach := check.longest_reach(config, capacity)) not in self._objections:
                with compiler.paused():
                    self._objections[reach] = check.objection(self.decoder, self._dtype, reach)
            objection = self._objections[reach]
        if objection:
            self._notify(f"{type(self._model).__name__} runs transformers' own generate, uncompiled, as {objection}.")
        elif compiler.active and self._warmed_up is not compiler:
            check.rehearse(self.decoder)
            self._warmed_up = compiler
        return not objection

    def padded_steps(
        self, requests: Iterable[Request], sampler: Sampler, slots: int, compiler: Compiler, *, sharded: bool = False
    ) -> Iterator[DecodeStep]:
        def generate(**options: Any) -> Any:
            # transformers' cache names its layer, so each block would need a graph of its own.
            with compiler.paused(), torch.no_grad():
                return self.decoder.run(lambda: self._model.generate(**options, synced_gpus=sharded))

        alone = rescaling_length(self._model.config) is not None  # or a row would get the longest one's positions
        encodes = self._model.config.is_encoder_decoder
        return padded_steps(generate, self.decoder.device, requests, sampler, 1 if alone else slots, encodes=encodes)
