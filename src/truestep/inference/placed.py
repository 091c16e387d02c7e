"""A model on its device, with what runs it faster. `init_inference` and the commands are both built on this."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from truestep.checkpoint.engine_state import base_of
from truestep.compile.blocks import BlockForward, find_blocks
from truestep.compile.compiler import Compiler
from truestep.engines.internals import keeping_freed_memory
from truestep.inference import parallel
from truestep.inference.decoding.generator import Generator
from truestep.kernels.few_rows import few_rows_kernel
from truestep.models.forward.check import Check
from truestep.patching import patched


class PlacedModel:
    def __init__(
        self, module: Any, device: torch.device, parts: int, compiler: Compiler, notify: Callable[[str], None]
    ) -> None:
        module.eval()
        self.core: Any = base_of(module)
        self.device, self.compiler, self.notify, self._parts = device, compiler, notify, parts
        self.module: Any = parallel.split(module, parts, self.check) if parts > 1 else module.to(device)
        self._blocks = find_blocks(self.module) or [self.module]
        self._generator: Generator | None = None

    @property
    def check(self) -> Check:
        return Check(self.core, self.compiler, self.device, self.core.dtype, self.notify)

    @contextlib.contextmanager
    def compiled_blocks(self) -> Iterator[None]:
        """Compiles the blocks for one call. Afterwards the model and the process are as they were."""
        with contextlib.ExitStack() as stack, torch.no_grad():
            stack.enter_context(keeping_freed_memory(self.device))
            stack.enter_context(torch.cuda.device(self.device if self.device.type == "cuda" else -1))
            stack.callback(self.compiler.close)
            for block in self._blocks if self.compiler.backend else ():
                stack.enter_context(patched(block, "forward", BlockForward(block, self.compiler, recompute=False)))
            if self.compiler.backend and "deepspeed" in sys.modules:
                from truestep.engines.zero.internals import traceable

                stack.enter_context(traceable())
            yield

    @contextlib.contextmanager
    def decoding(self) -> Iterator[Generator]:
        if self._generator is None:
            self._generator = Generator(self.check)
            if self._parts == 1:  # a split model's steps hold collectives, so they are not recorded as CUDA graphs
                self._generator.decoder.variant = lambda: self.compiler.active
        with self.compiled_blocks(), few_rows_kernel(self.module, self.notify):
            yield self._generator
