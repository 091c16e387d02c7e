"""What a model's parameters and its optimizer's state come to, counted on fake tensors."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from truestep.config.job import Job
from truestep.engines.internals import tree_leaves
from truestep.engines.optim.adamw_8bit import MIN_8BIT_SIZE, AdamW8bit, first_state
from truestep.engines.optim.elementwise import is_elementwise
from truestep.engines.tracing import LiveBytes
from truestep.jobs.policy import is_in_4bit
from truestep.models.large.quantized import method_of
from truestep.models.starting_point import StartingPoint


@dataclass(frozen=True)
class ParameterCounts:
    """The elements in a model's parameters. A parameter counts once, however many modules hold it."""

    trained: int
    frozen: int
    frozen_linear: int  # those among the frozen ones that quantization applies to

    @property
    def total(self) -> int:
        return self.trained + self.frozen


@dataclass(frozen=True)
class Sizes:
    whole: ParameterCounts
    block: ParameterCounts  # the largest block
    outside_blocks: ParameterCounts
    largest_linear: int  # the elements of the largest frozen linear layer
    trained_shapes: list[torch.Size]  # in the optimizer's order
    is_adapter: bool

    @property
    def largest_trained(self) -> int:
        return max(shape.numel() for shape in self.trained_shapes)


@dataclass(frozen=True)
class OptimizerBytes:
    """The bytes that an optimizer takes on whole parameters in fp32."""

    state: int
    work: int  # what its step takes for a moment
    is_elementwise: bool


def is_quantized(job: Job, start: StartingPoint) -> bool:
    return is_in_4bit(job, start) or method_of(start.config) is not None


def sizes_of(model: nn.Module, blocks: list[nn.Module], optimizer: torch.optim.Optimizer) -> Sizes:
    # An adapter's wrapper is called Linear too, and shows the same weight as the layer inside it.
    layers = (each for block in blocks for each in block.modules() if type(each).__name__ in ("Linear", "Conv1D"))
    linear: set[Any] = {layer.weight for layer in layers if not layer.weight.requires_grad}

    def part(parameters: Iterable[Tensor]) -> ParameterCounts:
        unique = set(parameters)
        frozen = {each for each in unique if not each.requires_grad}
        return ParameterCounts(
            *(sum(each.numel() for each in own) for own in (unique - frozen, frozen, frozen & linear))
        )

    in_blocks = {parameter for block in blocks for parameter in block.parameters()}
    return Sizes(
        whole=part(model.parameters()),
        block=max((part(block.parameters()) for block in blocks), key=lambda each: each.total, default=part([])),
        outside_blocks=part(set(model.parameters()) - in_blocks),
        largest_linear=max((each.numel() for each in linear), default=0),
        trained_shapes=[parameter.shape for parameter in _stepped_by(optimizer)],
        is_adapter=hasattr(model, "peft_config"),
    )


def optimizer_bytes(optimizer: Any, memory: LiveBytes) -> OptimizerBytes:
    """Takes a step on the fake parameters, inside `memory`, and forgets it."""
    parameters = _stepped_by(optimizer)
    if isinstance(optimizer, AdamW8bit):
        return bytes_in_8_bits([each.shape for each in parameters], optimizer.defaults["min_8bit_size"])
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter)
    memory.restart()
    optimizer.step()
    found = OptimizerBytes(_bytes(list(optimizer.state.values())), memory.peak - memory.live, is_elementwise(optimizer))
    optimizer.zero_grad()
    return found


def bytes_in_8_bits(shapes: list[torch.Size], min_8bit_size: int = MIN_8BIT_SIZE) -> OptimizerBytes:
    """Sizes 8-bit AdamW's state from shapes alone, so that advice can weigh it without its library installed."""
    states = {shape: _bytes(first_state(torch.empty(shape, device="meta"), min_8bit_size)) for shape in set(shapes)}
    return OptimizerBytes(sum(states[shape] for shape in shapes), 0, is_elementwise=False)


def _stepped_by(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _bytes(tensors: Any) -> int:
    return sum(each.nbytes for each in tree_leaves(tensors) if isinstance(each, Tensor))
