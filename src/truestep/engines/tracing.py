"""A step on torch's fake tensors, which have shapes and no values, with a count of the bytes that it holds.

torch's own MemTracker refuses a module that runs twice in a step, and cannot answer a question about a value.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from truestep.engines.internals import (
    FakeTensor,
    FakeTensorMode,
    TorchDispatchMode,
    grouped_matmul,
    read_scalar,
    tree_leaves,
)

_COMPARISONS = (torch.ops.aten.equal.default, torch.ops.aten.allclose.default)
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


def with_fake_tensors(model: nn.Module) -> nn.Module:
    """Replaces the model's meta tensors by fake ones, which pass for a CPU's, so that autocast applies."""
    mode, made = FakeTensorMode(allow_non_fake_inputs=True), dict[Tensor, Tensor]()
    for module in model.modules():
        own = {"recurse": False, "remove_duplicate": False}
        for name, tensor in [*module.named_parameters(**own), *module.named_buffers(**own), *vars(module).items()]:  # type: ignore[arg-type]
            if isinstance(tensor, Tensor) and tensor.is_meta:
                if tensor not in made:
                    with mode:
                        fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                    is_parameter = isinstance(tensor, nn.Parameter)
                    made[tensor] = nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake
                setattr(module, name, made[tensor])
    return model


class LiveBytes(TorchDispatchMode):
    """Counts the tensors that are made meanwhile. Every fake value is one, and every comparison of them holds."""

    def __init__(self, *, widens_products: bool = False) -> None:
        """`widens_products`: the real step is going to run under `multiplying_bf16_in_fp32`."""
        super().__init__()
        self._widens_products = widens_products
        self.live = self.gradients = 0  # the parameters' gradients are among the live bytes
        self.peak = self.peak_without_gradients = 0
        self._known: set[int] = set()

    def watch(self, model: nn.Module) -> None:
        """Leaves the model's parameters and buffers out of the count, and starts counting its gradients."""
        for tensor in (*model.parameters(), *model.buffers()):
            self._note(tensor, 0)
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.register_hook(lambda _, own=parameter: self._note_gradient(own))

    def restart(self) -> None:
        self.peak = self.peak_without_gradients = self.live
        self.gradients = 0

    @override
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (function is read_scalar or function in _COMPARISONS) and any(isinstance(a, FakeTensor) for a in args):
            is_question = function is not read_scalar or args[0].dtype == torch.bool
            return True if is_question else 1.0 if args[0].is_floating_point() else 1
        if function is torch.ops.aten.index.Tensor and any(map(_is_real_mask, args[1])):  # the result's size is known
            indices = (own.nonzero().unbind(1) if _is_real_mask(own) else [own] for own in args[1])
            args = args[0], [index for own in indices for index in own]
        is_grouped = function is grouped_matmul and isinstance(args[1], FakeTensor)
        result = _grouped_result(*args) if is_grouped else function(*args, **kwargs or {})
        for tensor in [result] if isinstance(result, Tensor) else tree_leaves(result):
            if isinstance(tensor, Tensor):
                self._note(tensor, tensor.untyped_storage().nbytes())
        most = self.live
        if self._widens_products and function in _PRODUCTS and result.dtype == torch.bfloat16:
            most += max(4 * sum(each.numel() for each in args) + result.nbytes, 2 * result.nbytes)
        self.peak = max(self.peak, most)
        self.peak_without_gradients = max(self.peak_without_gradients, most - self.gradients)
        return result

    def _note(self, tensor: Tensor, size: int) -> None:
        if (key := id(storage := tensor.untyped_storage())) not in self._known:
            self._known.add(key)
            self.live += size
            weakref.finalize(storage, self._forget, key, size)

    def _forget(self, key: int, size: int) -> None:
        self._known.discard(key)
        self.live -= size

    def _note_gradient(self, parameter: Tensor) -> None:
        self.gradients += parameter.nbytes if parameter.grad is None else 0


def _is_real_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool and not isinstance(index, FakeTensor)


def _grouped_result(left: Tensor, right: Tensor, offsets: Tensor | None = None, *_: Any) -> Tensor:
    """Makes the result of a grouped matmul. torch's own fake kernel takes only a GPU's types and strides."""
    groups = () if left.dim() != right.dim() else (len(left if offsets is None else offsets),)
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]))


class Repeats:
    """Runs only a few blocks of each kind. The others hold as many bytes, and give their parameters gradients.

    They also add to `log()` what the block of their kind added.
    """

    def __init__(
        self, model: nn.Module, blocks: Iterable[nn.Module], memory: LiveBytes, log: Callable[[], list[Any]]
    ) -> None:
        self._memory, self._log, self._logged = memory, log, dict[Any, list[Any]]()
        self._growth: dict[Any, int] = {}  # by kind of block: from its start to the next one's
        self._outputs: dict[Any, Any] = {}  # what a block gives beside its hidden states
        self._last: tuple[Any, int] | None = None
        ends = {
            end for each in model.modules() if isinstance(each, nn.ModuleList) and each for end in (each[0], each[-1])
        }
        for block in blocks:
            kind = (type(block), *((each.shape, each.requires_grad) for each in block.parameters()))
            block.forward = self._stand_in(block, block.forward, None if block in ends else kind)

    def _stand_in(self, block: nn.Module, forward: Callable[..., Any], kind: Any) -> Callable[..., Any]:
        trained = [parameter for parameter in block.parameters() if parameter.requires_grad]

        def run(*args: Any, **kwargs: Any) -> Any:
            if self._last:
                self._growth[self._last[0]] = max(self._memory.live - self._last[1], 0)
            self._last = None
            if kind is None:  # the first and the last of a list are special, and a pass starts with one
                self._growth.clear()
                self._outputs.clear()
            elif kind in self._growth:
                self._log().extend(self._logged[kind])
                hidden = _Holding.apply(args[0], self._growth[kind], *trained)
                return hidden if self._outputs[kind] is None else (hidden, *self._outputs[kind])
            start, log = self._memory.live, self._log()
            entries, output = len(log), forward(*args, **kwargs)
            self._logged[kind] = log[entries:]
            with contextlib.suppress(IndexError, AttributeError, TypeError, KeyError):  # then every block runs
                if kind is not None and (output if isinstance(output, Tensor) else output[0]).shape == args[0].shape:
                    self._outputs[kind] = None if isinstance(output, Tensor) else output[1:]
                    self._last = kind, start
            return output

        return run


class _Holding(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, hidden: Tensor, size: int, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(hidden.new_empty(size, dtype=torch.uint8))
        ctx.parameters = parameters
        return hidden.view_as(hidden)

    @staticmethod
    @override
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, *map(torch.empty_like, ctx.parameters)
