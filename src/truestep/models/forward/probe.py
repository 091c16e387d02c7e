"""The start-up checks of a forward path: which way to run the model, and whether its dropout follows the examples."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.compile.blocks import find_blocks
from truestep.data.example import Example
from truestep.engines.device_traits import traits_of
from truestep.engines.hardware import to_device
from truestep.models.forward.attention import observed_calls
from truestep.models.forward.check import Check
from truestep.models.forward.paths import ForwardPath
from truestep.models.forward.rope import rescaling_length
from truestep.models.internals import can_replace_attention

_LENGTHS = (11, 19, 6)
LABELLED_TOKENS = 16  # the check compares so many of an example's last tokens, which see the most context
# Settings that change attention only from some length on. The check then needs an example that long.
_REACHES = ("sliding_window", "attention_chunk_size", "local_attention", "window_size")


def reaches_of(config: Any) -> list[int]:
    config = config.get_text_config()
    return [reach for name in _REACHES if isinstance(reach := getattr(config, name, None), int) and reach > 0]


class Probe:
    """A few made-up examples, with the outputs that the model's own forward gives for each alone."""

    def __init__(self, path: ForwardPath, check: Check) -> None:
        self.path, self.check, self.examples = path, check, _examples_for(path)
        self.expected = torch.cat([self.outputs([example]) for example in self.examples])

    def outputs(self, examples: list[Example]) -> Tensor:
        return outputs_of(self.path, self.path.collate(examples), self.check)

    def objection(self, shortcut: str, *, packed: bool, first_position: int = 0) -> str | None:
        def attempt() -> str | None:
            with observed_calls() as calls:
                found = self.outputs(self.examples)
            if packed and (objection := next((found for call in calls for found in call), None)):
                return objection
            if packed and len(calls) < getattr(self.path.model.config.get_text_config(), "num_hidden_layers", 1):
                return "some of its layers mix tokens by other means than attention"
            return None if self.check.agrees(found, self.expected) else "its outputs differ on that path"

        self.path.shape = dataclasses.replace(self.path.shape, first_position=first_position)
        self.path.switch(shortcut, packed=packed)
        return self.check.objection(attempt, "on that path")


def outputs_of(path: ForwardPath, batch: dict[str, Any], check: Check) -> Tensor:
    return check.run(lambda: path.logits(to_device(batch, check.device)))


def choose_path(path: ForwardPath, check: Check, *, packing: bool, makes_batches: bool = True) -> None:
    """Switches `path` to the fastest way that passes, with a notice on what did not.

    `makes_batches`: the caller is truestep's own task, and so can obey the path's `most_examples`.
    """
    path.shape = dataclasses.replace(path.shape, in_rows=traits_of(check.device.type).attends_in_rows)
    with check.quietly():
        _choose(Probe(path, check), packing, makes_batches)
    path.fit_kernels(check)


def check_masks(path: ForwardPath, check: Check) -> None:
    """Finds out whether the model's dropout follows the examples, by running it as it will be trained."""
    examples, config = made_up_examples(path, _LENGTHS), path.model.config
    with check.compiler.paused(), torch.no_grad():
        path.masks.check(lambda: outputs_of(path, path.collate(examples), check), find_blocks(path.model), check.device)
    if path.masks.is_random and skips_layers(config):  # two passes may happen to skip the same layers
        path.masks.belong_to_examples = False
    if not path.masks.belong_to_examples:
        is_fused = traits_of(check.device.type).fuses_attention_dropout
        example = ", such as the dropout masks of a GPU's fused attention," if is_fused else ""
        check.notify(f"Some of {type(path.model).__name__}'s random draws{example} depend on the layout.")


def _examples_for(path: ForwardPath) -> list[Example]:
    config, shape = path.model.config.get_text_config(), path.shape
    reaches = [*reaches_of(config), *filter(None, [rescaling_length(config)])]
    longest = max((reach + LABELLED_TOKENS for reach in reaches if 0 < reach < shape.max_length), default=0)
    return made_up_examples(path, (_LENGTHS[0], max(_LENGTHS[1], longest), _LENGTHS[2]))


def skips_layers(config: Any) -> bool:
    return any(getattr(config, f"{part}layerdrop", 0) for part in ("", "encoder_", "decoder_"))


def made_up_examples(path: ForwardPath, lengths: tuple[int, ...]) -> list[Example]:
    config, shape = path.model.config.get_text_config(), path.shape
    special = {shape.pad_id, getattr(config, "pad_token_id", None), getattr(path.model.config, "image_token_id", None)}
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
        probe.check.notify(f"Not packing: {name} gives its own outputs only on padded batches, as {reason}.")
    if not probe.objection(for_padding, packed=False):
        return
    if makes_batches:
        probe.path.most_examples = 1
        probe.check.notify(f"{name}'s outputs change with padding, so it runs on one example at a time.")
    else:
        cause = f"{name}'s outputs depend on the batch that an example is in"
        probe.check.notify(f"Warning: {cause}, and so on the layout.")


def _packed_ways(path: ForwardPath, shortcuts: list[str]) -> Iterator[tuple[str, int]]:
    if not path.blocks or not can_replace_attention(path.model):
        return
    # RoBERTa's family counts positions from past the padding token's id.
    padding_id = getattr(getattr(path.model.base_model, "embeddings", None), "padding_idx", None)
    for first_position in [0] if padding_id is None else [padding_id + 1, 0]:
        yield from ((shortcut, first_position) for shortcut in shortcuts)
