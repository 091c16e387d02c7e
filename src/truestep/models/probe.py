"""The start-up check: a faster path is taken only if it gives the model's own outputs on a small batch."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truestep.data.example import IGNORED, Example
from truestep.errors import UsageError
from truestep.loop.steps.windows import to_device
from truestep.models.attention import observed_calls
from truestep.models.paths import ForwardPath, Head

# Runs a function where the model's parameters can be read, without gradients or dropout.
RunModel = Callable[[Callable[[], Any]], Any]

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}  # of the outputs' norm
_TF32_TOLERANCE = 1e-2
_LENGTHS = (11, 19, 6)
_LABELLED = 16  # of an example's last tokens, which see the most context
# Settings that change attention only from some length on. The check then needs an example that long.
REACHES = ("sliding_window", "attention_chunk_size", "local_attention", "window_size")


def tolerance(dtype: torch.dtype, device: torch.device) -> float:
    uses_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return max(_TOLERANCES.get(dtype, _TOLERANCES[torch.float32]), _TF32_TOLERANCE if uses_tf32 else 0)


class _Probe:
    def __init__(
        self, path: ForwardPath, run: RunModel, device: torch.device, dtype: torch.dtype, *, classifier: bool
    ) -> None:
        self.path, self.run, self.device, self.classifier = path, run, device, classifier
        path.shape = dataclasses.replace(path.shape, on_gpu=device.type == "cuda")
        self.tolerance = tolerance(dtype, device)
        self.examples = self._make_examples()
        self.expected = torch.cat([self.outputs([example]) for example in self.examples])

    def outputs(self, examples: list[Example]) -> Tensor:
        batch = to_device(self.path.collate(examples), self.device)
        return self.run(lambda: (self.path.class_logits if self.classifier else self.path.token_logits)(batch)).float()

    def agrees(self, found: Tensor, expected: Tensor) -> bool:
        return found.shape == expected.shape and bool((found - expected).norm() <= self.tolerance * expected.norm())

    def objection(self, head: Head, *, packed: bool, first_position: int = 0) -> str | None:
        self.path.switch(head, packed=packed, first_position=first_position)
        try:
            with observed_calls() as calls:
                found = self.outputs(self.examples)
        except Exception as error:  # any architecture may be here, and may fail in any way
            logging.getLogger(__name__).warning("The path %s failed its check", head, exc_info=True)
            return f"it raises {type(error).__name__} on that path"
        if packed and (objection := next((found for call in calls for found in call), None)):
            return objection
        if packed and len(calls) < getattr(self.path.model.config.get_text_config(), "num_hidden_layers", 1):
            return "some of its layers mix tokens by other means than attention"
        return None if self.agrees(found, self.expected) else "its outputs differ on that path"

    def head_is_known(self) -> bool:
        """Small logits would hide a soft cap, so the head's output is replaced by large ones."""
        head = self.path.model.get_output_embeddings()
        if not isinstance(head, nn.Linear) or type(head).__name__ not in ("Linear", "ChunkedHead"):
            return False
        ramp = torch.linspace(-60, 60, head.out_features, device=self.device)
        with head.register_forward_hook(lambda _, __, output: ramp.to(output.dtype).expand_as(output).clone()):
            found = self.outputs(self.examples[-1:])[0]
        return self.agrees(found, self.path.rule.apply_(ramp.clone()))

    def sees_the_future(self) -> bool:
        example = self.examples[0]
        changed = np.append(example.input_ids[:-1], self.examples[1].input_ids[0])
        found = self.outputs([Example(changed, example.labels)])
        return not self.agrees(found, self.expected[: len(found)])

    def _make_examples(self) -> list[Example]:
        config, shape = self.path.model.config.get_text_config(), self.path.shape
        reaches = [reach for name in REACHES if isinstance(reach := getattr(config, name, None), int)]
        longest = max((reach + _LABELLED for reach in reaches if 0 < reach < shape.max_length), default=0)
        special = {shape.pad_id, getattr(config, "pad_token_id", None)}
        ordinary = [token for token in range(min(config.vocab_size, 5000)) if token not in special]
        generator, examples = np.random.default_rng(0), []
        for length in (_LENGTHS[0], max(_LENGTHS[1], longest), _LENGTHS[2]):
            ids = generator.choice(ordinary, max(min(length, shape.max_length), 2))
            if self.classifier and isinstance(end := getattr(config, "eos_token_id", None), int):
                ids = np.append(np.where(ids == end, ordinary[-1], ids)[:-1], end)  # BART and T5 classify by it
            labels = np.where(np.arange(len(ids)) >= len(ids) - _LABELLED, ids, IGNORED)
            examples.append(Example(ids, None if self.classifier else labels))
        return examples


def choose_path(
    path: ForwardPath, run: RunModel, device: torch.device, dtype: torch.dtype, *, classifier: bool, packing: bool
) -> list[str]:
    """Switches `path` to the fastest way that passes, and returns notices on what did not."""
    probe, notices = _Probe(path, run, device, dtype, classifier=classifier), []
    name = type(path.model).__name__
    heads: list[Head]
    if classifier:
        heads = (
            ["last"] if hasattr(path.model, "score") else ["early", "first"] if path.attention_output() else ["first"]
        )
    else:
        if probe.sees_the_future():
            raise UsageError(f"{name} lets a token see the ones after it, so it is no causal language model.")
        heads = ["chunked"] if probe.head_is_known() and not probe.objection("chunked", packed=False) else ["own"]
        if heads == ["own"]:
            notices.append(f"{name} has a head of an unusual kind, so its full logits are computed.")
    if packing:
        objections = []
        for head, first_position in _packed_ways(path, heads):
            if not (objection := probe.objection(head, packed=True, first_position=first_position)):
                return notices
            objections.append(objection)
        reason = objections[0] if objections else "its attention cannot be replaced"
        notices.append(f"Not packing: {name} gives its own outputs only on padded batches, as {reason}.")
    head = "own" if classifier else heads[0]
    if probe.objection(head, packed=False):
        notices.append(f"Warning: {name}'s outputs depend on the batch that an example is in, and so on the layout.")
    return notices


def _packed_ways(path: ForwardPath, heads: list[Head]) -> Iterator[tuple[Head, int]]:
    if not path.blocks or not path.model._can_set_attn_implementation():
        return
    # RoBERTa's family counts positions from past the padding token's id.
    padding_id = getattr(getattr(path.model.base_model, "embeddings", None), "padding_idx", None)
    for first_position in [0] if padding_id is None else [padding_id + 1, 0]:
        yield from ((head, first_position) for head in heads)
