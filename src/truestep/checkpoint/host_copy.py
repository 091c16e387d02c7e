"""A GPU's next step comes too soon to write a checkpoint in place, so its tensors are first copied to the host."""

import os
from collections.abc import Callable
from dataclasses import replace

import torch

from truestep.engines.memory import free_host_memory
from truestep.engines.state import Piece

Copy = Callable[[list[Piece]], list[Piece]]


class HostCopier:
    def __init__(self) -> None:
        self._pinned_bytes = 0  # torch keeps them for the next save

    def prepare(self, pieces: list[Piece]) -> Copy | None:
        """A function that copies some of them, for the writer's thread. None if none is on a GPU, or room is short."""
        device = next((piece.tensor.device for piece in pieces if piece.tensor.is_cuda), None)
        # Pinned memory comes in powers of two.
        pinned = sum(2 ** (piece.tensor.nbytes - 1).bit_length() for piece in pieces if piece.tensor.is_cuda)
        needed = max(pinned - self._pinned_bytes, 0) + sum(p.tensor.nbytes for p in pieces if not p.tensor.is_cuda)
        if device is None or 2 * needed * int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > free_host_memory():
            return None
        self._pinned_bytes = max(self._pinned_bytes, pinned)
        stream = torch.cuda.Stream(device)  # of its own, so that the next forward pass runs meanwhile
        stream.wait_stream(torch.cuda.current_stream(device))

        def copy(some: list[Piece]) -> list[Piece]:
            torch.cuda.set_device(device)  # a new thread starts on the first GPU
            try:
                with torch.cuda.stream(stream):  # a copy that does not block lands in pinned memory
                    return [replace(p, tensor=p.tensor.to("cpu", non_blocking=True, copy=True)) for p in some]
            finally:
                stream.synchronize()

        return copy
