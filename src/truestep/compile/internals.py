"""Every use of Dynamo's and Inductor's private names: their settings, and their account of what they did."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch._dynamo
import torch._functorch.config as autograd_config
import torch.fx.experimental._config as shape_config
from torch._dynamo.utils import counters, guard_failures
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from truestep.config.cache import cache_dir
from truestep.errors import first_line
from truestep.patching import exported
from truestep.version import VERSION

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
CompileError = torch._dynamo.exc.TorchDynamoException


@contextlib.contextmanager
def compile_settings() -> Iterator[None]:
    """Applies the settings that compiling needs. They hold for the whole process, so they are undone after."""
    with (
        persistent_cache(),
        # Two sizes that happen to be equal in the first batch must not be taken for one.
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        # A failure to compile the backward pass can be survived in the forward call, but not later.
        autograd_config.patch(force_non_lazy_backward_lowering=True),
        # Symbolic floats (an epsilon, a dropout rate) make Dynamo trace twice and miss its cache.
        torch._dynamo.config.patch(specialize_float=True, recompile_limit=64),
        # With symbolic sizes, rebuilding a fake tensor from its cache takes longer than working it out again.
        torch._dynamo.config.patch(fake_tensor_cache_enabled=False),
        # Blocks share a graph, and by default a block with a hook inside would silently run without that hook.
        torch._dynamo.config.patch(skip_nnmodule_hook_guards=False),
    ):
        yield


def persistent_cache() -> contextlib.AbstractContextManager[None]:
    """Keeps compiled code in truestep's cache, unless the user has named a folder for Inductor."""
    # Importing Dynamo writes its default, a temporary folder, into this variable.
    if os.environ.get(_CACHE_VARIABLE) not in (None, default_cache_dir()) and "TRUESTEP_CACHE" not in os.environ:
        return contextlib.nullcontext()
    # A cached graph holds the backward formulas of truestep's operators, which its key does not cover.
    return exported({_CACHE_VARIABLE: str(cache_dir("compile") / VERSION)})


def graphs_so_far() -> int:
    return counters["stats"]["unique_graphs"]


class Findings:
    """What Dynamo has done since this object was made: graphs, breaks and recompiles, with their places."""

    def __init__(self) -> None:
        self._graphs = graphs_so_far()
        self._breaks = len(torch._dynamo.graph_break_reasons)
        self._failures = {code: len(failures) for code, failures in guard_failures.items()}
        self.recompiles: list[str] = []

    @property
    def graphs(self) -> int:
        return graphs_so_far() - self._graphs

    @property
    def breaks(self) -> list[str]:
        return [_describe_break(found) for found in torch._dynamo.graph_break_reasons[self._breaks :]]

    def note_recompiles(self, place: str, *, expected: bool) -> None:
        """Call after a compile. Dynamo logs a failed guard for each older graph: the last one is the nearest."""
        for code, failures in list(guard_failures.items()):
            if len(failures) > self._failures.get(code, 0) and not expected:
                self.recompiles.append(f"recompile at {place}: {first_line(failures[-1]):.300}")
            self._failures[code] = len(failures)


def _describe_break(found: Any) -> str:
    place = f"{found.user_stack[-1].filename}:{found.user_stack[-1].lineno}" if found.user_stack else "an unknown line"
    return f"graph break at {place}: {first_line(found.reason):.300}"
