"""Runs functions compiled or eagerly, as the run has chosen, and keeps the account."""

import contextlib
import inspect
import time
from collections.abc import Callable
from typing import Any

import torch

from truestep.compile.backend import resolve_backend, without_cuda_graphs
from truestep.compile.halves import Halves
from truestep.config.layout import Layout
from truestep.errors import TruestepError, UsageError
from truestep.launch.failures import stop_signals_blocked
from truestep.patching import patched


class Compiler:
    def __init__(self, layout: Layout, device: torch.device, notify: Callable[[str], None], **options: Any) -> None:
        """`options` go to `torch.compile`, in place of the layout's."""
        self.backend = resolve_backend(layout.compile, device, notify)
        self.is_auto = layout.compile == "auto"
        self.active = self.backend is not None and not self.is_auto
        self.halves: Halves | None = None  # set while `--compile auto` times compiled blocks against eager ones
        self.failure: str | None = None
        self.seconds = 0.0
        self.reasons: list[str] = []
        self.needs: list[Callable[[], contextlib.AbstractContextManager[Any]]] = []  # process-wide settings
        self._notify = notify
        self._shield = stop_signals_blocked if device.type == "cpu" else contextlib.nullcontext
        self._options: dict[str, Any] = {"fullgraph": layout.compile_fullgraph, "dynamic": layout.compile_dynamic}
        if layout.compile_mode != "default":
            if self.backend not in ("inductor", None):
                raise UsageError(f"--compile_mode is Inductor's, and --compile is {self.backend}. Drop one of them.")
            self._options["mode"] = layout.compile_mode
        self._options |= {"backend": self.backend} | options
        if device.type == "cuda" and self.backend and (plain := without_cuda_graphs(self._options)) != self._options:
            self._options = plain
            self.explain("Compiling without CUDA graphs: the blocks share a graph, and would overwrite its outputs.")
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._kinds_seen: set[tuple[Any, ...]] = set()
        self._findings: Any = None
        self._settings, self._has_settings = contextlib.ExitStack(), False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Compiler":
        return self

    def call(self, function: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`function(owner, *args, **kwargs)`, compiled if compiling is on."""
        if not self.active or self.failure or torch.compiler.is_compiling():
            return function(owner, *args, **kwargs)
        if not self._has_settings:
            self._start()
        if (compiled := self._compiled.get(function)) is None:
            compiled = self._compiled[function] = torch.compile(function, **self._options)
        graphs, started = self._findings.graphs, time.perf_counter()
        try:
            with self._shield():
                result = compiled(owner, *args, **kwargs)
        except self._errors as error:
            self._fail(error)
            return function(owner, *args, **kwargs)
        if self._findings.graphs != graphs:
            self.seconds += time.perf_counter() - started
            # The first graph for a class, and the first for its evaluation, are no recompiles.
            kind = (type(owner), torch.is_grad_enabled())
            code = inspect.unwrap(function).__code__
            place = f"{code.co_filename}:{code.co_firstlineno}"
            self._findings.note_recompiles(place, expected=kind not in self._kinds_seen)
            self._kinds_seen.add(kind)
        return result

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return patched(self, "active", False)

    def explain(self, reason: str) -> None:
        self.reasons.append(reason)
        self._notify(reason)

    def report(self) -> dict[str, Any]:
        """The content of compile.json."""
        found = self._findings
        graphs, breaks, recompiles = (found.graphs, found.breaks, found.recompiles) if found else (0, [], [])
        return {
            "backend": self.backend,
            "used": self.active and not self.failure and graphs > 0,
            "graphs": graphs,
            "graph_breaks": len(breaks),
            "recompiles": len(recompiles),
            "compile_seconds": round(self.seconds, 3),
            "reasons": list(dict.fromkeys(self.reasons + breaks + recompiles)),
        }

    def close(self) -> None:
        """Gives the process its own settings back. The next compiled call takes them again."""
        self._settings.close()
        self._has_settings = False

    def _start(self) -> None:
        from truestep.compile import internals  # imported late, because importing Dynamo takes a second

        for setting in (*self.needs, internals.compile_settings):
            self._settings.enter_context(setting())
        self._has_settings, self._errors = True, internals.CompileError
        self._findings = self._findings or internals.Findings()

    def _fail(self, error: Exception) -> None:
        cause = " ".join(str(error).strip().splitlines()[:3])
        if not self.is_auto:
            raise TruestepError(f"--compile {self.backend} failed: {cause}\nUse --compile auto or off.") from error
        self.failure = cause
        self.explain(f"Compiling failed, so the run continues eagerly: {cause}")
