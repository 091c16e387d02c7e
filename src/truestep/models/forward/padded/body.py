"""Packs a padded batch on its way into a transformer's body, and pads the hidden states on their way out."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from typing_extensions import override

from truestep.data.batching.seeds import seed_of
from truestep.data.example import Example
from truestep.engines.hardware import to_device
from truestep.kernels.dropout import Draws, token_keys
from truestep.models.forward.attention import PACKED
from truestep.models.forward.next_token import NextTokenPath
from truestep.models.forward.paths import ForwardPath
from truestep.models.forward.probe import reaches_of
from truestep.models.internals import set_attention
from truestep.patching import patched

_TOKENS = ("input_ids", "attention_mask", "token_type_ids")
_WITHOUT_EFFECT = ("num_items_in_batch", "return_dict")
_BY_LAYER = ("output_hidden_states", "output_attentions", "output_router_logits")


class RowSeeds(NamedTuple):
    """What a micro-batch's dropout masks follow from."""

    step: int
    positions: list[int]  # its examples' places in the window

    def of(self, rows: list[Example]) -> list[int]:
        """A seed for each row. If an example makes several rows, only their tokens tell them apart."""
        positions = self.positions if len(rows) == len(self.positions) else [-1] * len(rows)
        return [
            xxhash.xxh3_64_intdigest(row.input_ids.tobytes(), seed_of(self.step, position))
            for row, position in zip(rows, positions, strict=True)
        ]


class BodyPath(ForwardPath):
    """A path whose output is the body's hidden states, so that the check works under any head."""

    @override
    def logits(self, batch: dict[str, Any]) -> Tensor:
        hidden, mask = self.hidden_states(batch), batch["inputs"].get("attention_mask")
        return (hidden if mask is None else hidden[mask.flatten().bool()]).float()

    def inputs(self, examples: list[Example] | None) -> dict[str, Any]:
        """Readies the model for a pack of these examples, or with None for its own inputs."""
        batch = ForwardPath.collate(self, examples) if examples else {"inputs": {}, "lengths": None}
        set_attention(self.model.config, PACKED if examples else self._own_attention)
        self._rope.lengths = batch["lengths"]
        return batch["inputs"] | self._options


class CausalBodyPath(NextTokenPath, BodyPath):
    """A causal model's body, whose start-up check also tells whether the fused head is right."""


class PackedBody:
    """Hooks on the body. A call that they cannot pack goes through as it is, so any call is right."""

    def __init__(self, path: BodyPath) -> None:
        self.path, self._config = path, path.model.config.get_text_config()
        self.packs = self.takes_padding = self.takes_left_padding = self._is_paused = False
        self.is_under_own_head = False  # true while only the model's own forward sees the hidden states
        self.after: Callable[[Tensor, Tensor], Tensor] | None = None  # for the check: may replace the hidden states
        self.seeds: RowSeeds | None = None
        self.draws = Draws()  # the dropout draws of the current loss
        self._mask: Tensor | None = None  # the current call's padding mask, if the call is packed
        unchecked = (reach for reach in reaches_of(path.model.config) if reach >= path.shape.max_length)
        self._checked_length = min(unchecked, default=np.inf)
        body = path.model.base_model
        self._hooks = [
            body.register_forward_pre_hook(self._pack, with_kwargs=True),
            body.register_forward_hook(self._pad_output),
        ]
        if isinstance(pooler := getattr(body, "pooler", None), nn.Module):
            self._hooks.append(pooler.register_forward_pre_hook(self._pad_input))
        path.inputs(None)

    def under_own_head(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with patched(self, "is_under_own_head", True):
            return forward(*args, **kwargs)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Switches the hooks off while the path calls the model with packs of its own."""
        self._is_paused, self._mask, self.path.first_tokens = True, None, None
        set_attention(self.path.model.config, PACKED)
        try:
            yield
        finally:
            self._is_paused = False
            self.path.inputs(None)

    def close(self) -> None:
        self.path.close()
        for hook in self._hooks:
            hook.remove()

    def gives_layers(self, inputs: Mapping[str, Any]) -> bool:
        return any(inputs.get(name) or getattr(self._config, name, False) for name in _BY_LAYER)

    def _pack(self, body: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_paused:
            return None
        given = dict(zip(_TOKENS, args[:1], strict=False)) | kwargs
        examples = self._examples(given) if self.packs and len(args) <= 1 else None
        inputs, self._mask, self.path.first_tokens = self.path.inputs(examples), None, None
        self.draws.layouts = []
        if not examples:
            return None
        ids, mask = given["input_ids"], given.get("attention_mask")
        inputs = to_device(inputs, ids.device)
        self._mask = (torch.ones_like(ids) if mask is None else mask).bool()
        if self.path.shortcut == "early" and self.is_under_own_head:
            self.path.first_tokens = inputs["cu_seq_lens_q"][:-1]
        if self.seeds and self.path.masks.is_random:
            keys = token_keys(self.seeds.of(examples), [len(example.input_ids) for example in examples])
            packed = to_device(torch.from_numpy(keys), ids.device)
            padded = torch.ones_like(ids, dtype=packed.dtype).masked_scatter(self._mask, packed)  # for the head
            self.draws.layouts = [packed, padded.flatten(), packed[inputs["cu_seq_lens_q"][:-1]]]
        return (), inputs

    def _examples(self, given: Mapping[str, Any]) -> list[Example] | None:
        stated = {name: value for name, value in given.items() if value is not None and value is not False}
        tokens = {name: stated.pop(name) for name in _TOKENS if name in stated}
        if "input_ids" not in tokens or stated.keys() - set(_WITHOUT_EFFECT) or self.gives_layers(given):
            return None
        if any(each.dim() != 2 or each.shape != tokens["input_ids"].shape for each in tokens.values()):
            return None
        on_host = dict(zip(tokens, torch.stack([each.long() for each in tokens.values()]).cpu().numpy(), strict=True))
        ids, types = on_host["input_ids"], on_host.get("token_type_ids")
        mask = on_host.get("attention_mask", np.ones_like(ids))
        starts, lengths, places = mask.argmax(1)[:, None], mask.sum(1)[:, None], np.arange(ids.shape[1])
        is_one_run = np.array_equal(mask, (places >= starts) & (places < starts + lengths)) and lengths.min() > 0
        is_checked = (self.takes_padding or mask.all()) and (self.takes_left_padding or not starts.any())
        if not is_one_run or not is_checked or lengths.max() > self._checked_length:
            return None
        return [
            Example(ids[row][kept], token_type_ids=None if types is None else types[row][kept])
            for row, kept in enumerate(mask.astype(bool))
        ]

    def _padded(self, hidden: Tensor) -> Tensor:
        if (mask := self._mask) is not None and self.path.first_tokens is None:
            padded = hidden.new_zeros(*mask.shape, hidden.shape[-1])
            hidden = padded.masked_scatter(mask[..., None], hidden)
        return hidden if self.after is None or mask is None else self.after(hidden, mask)

    def _pad_input(self, pooler: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        return None if self._mask is None else (self._padded(inputs[0]), *inputs[1:])

    def _pad_output(self, body: nn.Module, inputs: Any, output: Any) -> Any:
        if self._mask is not None:
            output["last_hidden_state"], self._mask = self._padded(output["last_hidden_state"]), None
        return output
