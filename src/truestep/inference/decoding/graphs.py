"""CUDA graphs for decoding. A step's kernels take less time than Python needs to launch them."""

import collections
import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from truestep.inference.decoding.cache import SlotCache, Step, rounded_up

_stream_of = functools.cache(lambda device: torch.cuda.Stream(device))
_EAGER_STEPS = 2  # steps of a shape before it is recorded: one warms up, and one shows that no host is needed


class _Recording(NamedTuple):
    replay: Callable[[], None]
    inputs: Tensor  # [2, rows]: tokens and positions
    logits: Tensor
    step: Step  # holds tensors that the graph reads


class DecodeGraphs:
    """Rows and keys are rounded up, so that few shapes occur. A spare row writes to a slot that is free."""

    def __init__(
        self, cache: SlotCache, forward: Callable[[Tensor, Step], Tensor], notify: Callable[[str], None]
    ) -> None:
        self._cache, self._forward, self._notify = cache, forward, notify
        self._seen: collections.Counter[Hashable] = collections.Counter()
        self._recordings: dict[Hashable, _Recording] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._needs_host = False

    def logits(self, ids: Sequence[int], held: Sequence[int], variant: Hashable) -> Tensor:
        """Runs a step in which no row joins. Steps of different `variant`s run different kernels."""
        spare = [0] * (rounded_up(len(ids), 1, self._cache.slots) - len(ids))
        inputs = torch.tensor([[*ids, *spare], [*held, *spare]])
        shape = (inputs.shape[1], self._cache.reach(max(held) + 1), variant)
        if shape not in self._recordings:
            self._seen[shape] += 1
            step, inputs = Step(self._cache, [*held, *spare], []), inputs.to(self._cache.device, non_blocking=True)
            step.positions = inputs[1]
            if self._seen[shape] == _EAGER_STEPS and not self._needs_host:
                return self._watched(inputs[0], step)[: len(ids)]
            if self._seen[shape] < _EAGER_STEPS or self._needs_host:
                return self._forward(inputs[0], step)[: len(ids)]
            graph = torch.cuda.CUDAGraph()
            stream = _stream_of(self._cache.device)  # torch's own is on whichever GPU was current first
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                self._recordings[shape] = _Recording(graph.replay, inputs, self._forward(inputs[0], step), step)
        recording = self._recordings[shape]
        recording.inputs.copy_(inputs, non_blocking=True)
        recording.replay()
        return recording.logits[: len(ids)].clone()  # the next replay overwrites its own

    def _watched(self, ids: Tensor, step: Step) -> Tensor:
        """Runs a step eagerly to see whether it waits for the GPU, as a failed recording leaves CUDA broken."""
        try:
            with _host_waits_refused():
                return self._forward(ids, step)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            logging.getLogger(__name__).debug("A decoding step waited for the device", exc_info=True)
        self._needs_host = True
        self._notify("Decoding without CUDA graphs, as the model's forward waits for the GPU.")
        return self._forward(ids, step)


@contextlib.contextmanager
def _host_waits_refused() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
