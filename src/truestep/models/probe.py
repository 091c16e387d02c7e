"""The start-up check: a faster path is taken only if it gives the model's own outputs on a small batch."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.compile.blocks import find_blocks
from truestep.compile.compiler import Compiler
from truestep.data.example import Example
from truestep.engines.device_traits import traits_of
from truestep.engines.hardware import to_device
from truestep.models.attention import observed_calls
from truestep.models.internals import can_replace_attention
from truestep.models.paths import ForwardPath
from truestep.models.rope import rescaling_length

# Runs a function where the model's parameters can be read, without gradients or dropout.
RunModel = Callable[[Callable[[], Any]], Any]

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}  # of the outputs' norm
_TF32_TOLERANCE = 1e-2
_LENGTHS = (11, 19, 6)
LABELLED_TOKENS = 16  # of an example's last tokens, which see the most context
# Settings that change attention only from some length on. The check then needs an example that long.
REACHES = ("sliding_window", "attention_chunk_size", "local_attention", "window_size")


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    uses_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return max(_TOLERANCES.get(dtype, _TOLERANCES[torch.float32]), _TF32_TOLERANCE if uses_tf32 else 0)


def reaches_of(config: Any) -> list[int]:
    config = config.get_text_config()
    return [reach for name in REACHES if isinstance(reach := getattr(config, name, None), int) and reach > 0]


class Probe:
    def __init__(self, path: ForwardPath, run: RunModel, device: torch.device, dtype: torch.dtype) -> None:
        self.path, self.run, self.device, self.tolerance = path, run, device, tolerance(dtype, device)
        self.notices: list[str] = []
        self.examples = self._make_examples()
        self.expected = torch.cat([self.outputs([example]) for example in self.examples])

    def outputs(self, examples: list[Example]) -> Tensor:
        batch = to_device(self.path.collate(examples), self.device)
        return self.run(lambda: self.path.logits(batch))

    def agrees(self, found: Tensor, expected: Tensor) -> bool:
        return found.shape == expected.shape and bool((found - expected).norm() <= self.tolerance * expected.norm())

    def objection(self, shortcut: str, *, packed: bool, first_position: int = 0) -> str | None:
        self.path.switch(shortcut, packed=packed, first_position=first_position)
        try:
            with observed_calls() as calls:
                found = self.outputs(self.examples)
        except Exception as error:  # any architecture may be here, and may fail in any way
            logging.getLogger(__name__).warning("The path %s failed its check", shortcut, exc_info=True)
            return f"it raises {type(error).__name__} on that path"
        if packed and (objection := next((found for call in calls for found in call), None)):
            return objection
        if packed and len(calls) < getattr(self.path.model.config.get_text_config(), "num_hidden_layers", 1):
            return "some of its layers mix tokens by other means than attention"
        return None if self.agrees(found, self.expected) else "its outputs differ on that path"

    def _make_examples(self) -> list[Example]:
        config, shape = self.path.model.config.get_text_config(), self.path.shape
        reaches = [*reaches_of(config), *filter(None, [rescaling_length(config)])]
        longest = max((reach + LABELLED_TOKENS for reach in reaches if 0 < reach < shape.max_length), default=0)
        return made_up_examples(self.path, (_LENGTHS[0], max(_LENGTHS[1], longest), _LENGTHS[2]))


def choose_path(
    path: ForwardPath,
    run: RunModel,
    compiler: Compiler,
    device: torch.device,
    dtype: torch.dtype,
    *,
    packing: bool,
    makes_batches: bool = True,
) -> list[str]:
    """Switches `path` to the fastest way that passes, and returns notices on what did not.

    `makes_batches`: the caller is truestep's own task, and so can obey the path's `most_examples`.
    """
    path.shape = dataclasses.replace(path.shape, in_rows=traits_of(device.type).attends_in_rows)
    with compiler.paused():
        _choose(probe := Probe(path, run, device, dtype), packing, makes_batches)
    return probe.notices + path.fit_kernels(compiler, device, dtype)


def check_masks(path: ForwardPath, run: RunModel, compiler: Compiler, device: torch.device) -> list[str]:
    """With the model as in training, on its chosen path. Returns notices."""
    examples, config = made_up_examples(path, _LENGTHS), path.model.config

    def forward() -> Tensor:
        batch = to_device(path.collate(examples), device)
        return run(lambda: path.logits(batch))

    with compiler.paused(), torch.no_grad():
        path.masks.check(forward, find_blocks(path.model), device)
    if path.masks.is_random and skips_layers(config):  # which two passes may happen to do alike
        path.masks.belong_to_examples = False
    if path.masks.belong_to_examples:
        return []
    is_fused = traits_of(device.type).fuses_attention_dropout
    example = ", such as the dropout masks of a GPU's fused attention," if is_fused else ""
    return [f"Some of {type(path.model).__name__}'s random draws{example} depend on the layout."]


def skips_layers(config: Any) -> bool:
    return any(getattr(config, f"{part}layerdrop", 0) for part in ("", "encoder_", "decoder_"))


def made_up_examples(path: ForwardPath, lengths: tuple[int, ...]) -> list[Example]:
    config, shape = path.model.config.get_text_config(), path.shape
    special = {shape.pad_id, getattr(config, "pad_token_id", None)}
    ordinary = [token for token in range(min(config.vocab_size, 5000)) if token not in special]
    generator = np.random.default_rng(0)
    return [path.example_for_check(generator.choice(ordinary, max(min(n, shape.max_length), 2))) for n in lengths]


def _choose(probe: Probe, packing: bool, makes_batches: bool) -> None:
    (for_packs, for_padding), name = probe.path.shortcuts(probe), type(probe.path.model).__name__
    if packing:
        objections = []
        for shortcut, first_position in _packed_ways(probe.path, for_packs):
            if not (objection := probe.objection(shortcut, packed=True, first_position=first_position)):
                return
            objections.append(objection)
        reason = objections[0] if objections else "its attention cannot be replaced"
        probe.notices.append(f"Not packing: {name} gives its own outputs only on padded batches, as {reason}.")
    if not probe.objection(for_padding, packed=False):
        return
    if makes_batches:
        probe.path.most_examples = 1
        probe.notices.append(f"{name}'s outputs change with padding, so it runs on one example at a time.")
    else:
        probe.notices.append(
            f"Warning: {name}'s outputs depend on the batch that an example is in, and so on the layout."
        )


def _packed_ways(path: ForwardPath, shortcuts: list[str]) -> Iterator[tuple[str, int]]:
    if not path.blocks or not can_replace_attention(path.model):
        return
    # RoBERTa's family counts positions from past the padding token's id.
    padding_id = getattr(getattr(path.model.base_model, "embeddings", None), "padding_idx", None)
    for first_position in [0] if padding_id is None else [padding_id + 1, 0]:
        yield from ((shortcut, first_position) for shortcut in shortcuts)
