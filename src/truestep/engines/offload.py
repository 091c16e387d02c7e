"""Keeps the inputs of recomputed blocks off the device until the backward pass needs them."""

import contextlib
import tempfile
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from truestep.config.cache import cache_dir
from truestep.engines.internals import FakeTensor


def offloading_inputs() -> contextlib.AbstractContextManager[None]:
    return torch.autograd.graph.saved_tensors_hooks(_put_away, lambda fetch: fetch())


def _put_away(tensor: Tensor) -> Callable[[], Tensor]:
    """A GPU's activations go to the host. A CPU is its own host, so there they go to a file without a name."""
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
    if tensor.dim() < 2 or not tensor.is_floating_point():
        return lambda: tensor
    if isinstance(tensor, FakeTensor):
        nothing = tensor.new_empty(0)
        return lambda: nothing.new_empty(shape)
    if not tensor.is_cpu:  # both copies are on the compute stream, so neither needs the host to wait
        on_host = torch.empty(shape, dtype=dtype, pin_memory=True).copy_(tensor.detach(), non_blocking=True)
        return lambda: on_host.to(device, non_blocking=True)
    # Not in the temporary folder, which may be in memory.
    file = tempfile.TemporaryFile(dir=cache_dir("activations"))  # noqa: SIM115  # closed with `fetch`
    file.write(tensor.detach().contiguous().view(torch.uint8).numpy().data)

    def fetch() -> Tensor:
        file.seek(0)
        file.readinto((read := torch.empty(shape, dtype=dtype)).view(torch.uint8).numpy().data)
        return read

    weakref.finalize(fetch, file.close)
    return fetch
