"""The forward paths of an encoder-decoder."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from truestep.compile.blocks import find_blocks
from truestep.data.example import IGNORED, Example
from truestep.kernels.dropout import Draws
from truestep.models.forward.batches import dropout_keys, lay_out
from truestep.models.forward.next_token import NextTokenPath
from truestep.models.internals import attention_of, set_attention
from truestep.tasks.seq2seq.attention import FOLDED, fold, supply_bias
from truestep.tasks.seq2seq.examples import split

# A decoder's adapters that read the encoder's output.
_READS_SOURCE = re.compile(r"(EncDecAttention|encoder_attn)\.(k|v|k_proj|v_proj)\.lora_dropout")


class EncoderDecoderPath(NextTokenPath):
    """The head and its loss are a language model's. Packed, the sources are one row and the targets another."""

    def __init__(self, model: Any, max_length: int) -> None:
        super().__init__(model, max_length)
        self._stacks = self.model.get_encoder(), self.model.get_decoder()
        self._stack_attention = [attention_of(stack.config) for stack in self._stacks]
        sites = (getattr(module, "site", "") for module in self.model.modules())
        self._source_sites = set(filter(_READS_SOURCE.search, sites))
        self._positions: list[Tensor] = []  # the current pack's, for the encoder and the decoder
        for block in (block for stack in self._stacks for block in find_blocks(stack)[:1]):
            for module in (module for module in block.modules() if hasattr(module, "compute_bias")):
                module.register_forward_pre_hook(supply_bias, with_kwargs=True)  # kept: a new hook recompiles

    @override
    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        (sources, targets), shape = zip(*map(split, examples), strict=True), self.shape
        labels = lay_out(targets, IGNORED, shape).flatten()
        labelled = (labels != IGNORED).nonzero().flatten()
        batch: dict[str, Any] = {
            "input_ids": lay_out(sources, shape.pad_id, shape),
            "decoder_input_ids": lay_out(list(map(self._shifted, targets)), shape.pad_id, shape),
            "labelled": labelled,
            "targets": labels[labelled],
        }
        lengths = [list(map(len, side)) for side in (sources, targets)]
        seeds = [[example.seed ^ side for example in examples] for side in (0, 1)]
        sides = zip(seeds, lengths, strict=True) if self.masks.is_random else ()
        batch["dropout_keys"] = [dropout_keys(*side, shape)[0] for side in sides]
        if not shape.packed:
            return batch | {"attention_mask": lay_out(list(map(np.ones_like, sources)), 0, shape)}
        positions = [lay_out(list(map(np.arange, side)), 0, shape)[0] for side in lengths]
        return batch | {"folds": fold(*lengths), "positions": positions}

    @override
    def example_for_check(self, ids: np.ndarray) -> Example:
        return Example(ids, np.where(np.arange(len(ids)) >= max(len(ids) * 3 // 5, 1), ids, IGNORED))

    @contextlib.contextmanager
    def draws_for(self, keys: Sequence[Tensor]) -> Iterator[Draws]:
        """The dropout draws of one pass. The encoder uses the sources' keys, and the decoder the targets'."""
        draws = Draws(list(keys[:1]), {site: own for site in self._source_sites for own in keys[:1]})
        with self._stacks[1].register_forward_pre_hook(lambda *_: setattr(draws, "layouts", list(keys[1:]))):
            yield draws

    def _shifted(self, target: np.ndarray) -> np.ndarray:
        if shift := getattr(self.model, "prepare_decoder_input_ids_from_labels", None):
            return shift(torch.tensor(target)[None])[0].numpy()
        return np.append(self.model.config.decoder_start_token_id, target[:-1])

    @override
    def _take_shortcut(self) -> list[Any]:
        hooks = super()._take_shortcut()
        for index, (stack, own) in enumerate(zip(self._stacks, self._stack_attention, strict=True)):
            set_attention(stack.config, FOLDED if self.shape.packed else own)  # T5's stacks have configs of their own
            if self.shape.packed and hasattr(stack, "embed_positions"):
                hook = functools.partial(self._place, index)
                hooks.append(stack.embed_positions.register_forward_pre_hook(hook, with_kwargs=True))
        return hooks

    def _place(self, index: int, module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """BART's family takes no positions, and would count them along the whole pack."""
        return args, kwargs | {"position_ids": self._positions[index]}

    def _encode(self, batch: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Returns the encoder's outputs, and the further arguments that the decoder needs."""
        if not self.shape.packed:
            return self._stacks[0](input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]), {}
        (source, target), self._positions = batch["folds"], batch["positions"]
        encoded = self._stacks[0](input_ids=batch["input_ids"], source_fold=source)
        return encoded, {"source_fold": source, "target_fold": target}

    @override
    def _forward(self, batch: dict[str, Any]) -> Tensor:
        inputs = {"decoder_input_ids": batch["decoder_input_ids"], "attention_mask": batch.get("attention_mask")}
        with self.draws_for(batch["dropout_keys"]) as draws, self.masks.of(draws):
            encoded, folds = self._encode(batch)
            return self.model(encoder_outputs=encoded, use_cache=False, **inputs, **folds).logits

    @override
    def hidden_states(self, batch: dict[str, Any]) -> Tensor:
        inputs = {"input_ids": batch["decoder_input_ids"], "encoder_attention_mask": batch.get("attention_mask")}
        with self.draws_for(batch["dropout_keys"]) as draws, self.masks.of(draws):
            encoded, folds = self._encode(batch)
            output = self._stacks[1](encoder_hidden_states=encoded[0], use_cache=False, **inputs, **folds)
        hidden = output[0].flatten(0, 1)
        return (
            hidden * hidden.shape[-1] ** -0.5 if getattr(self.model.config, "scale_decoder_outputs", False) else hidden
        )
