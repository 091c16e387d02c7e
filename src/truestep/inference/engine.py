"""`truestep.init_inference`: a model that is called as before, and runs faster."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truestep.compile.compiler import Compiler
from truestep.config.layout import Layout
from truestep.engines.hardware import to_device
from truestep.engines.ranks import own_device
from truestep.errors import UsageError
from truestep.inference import parallel
from truestep.inference.decoding.calls import GenerateCall
from truestep.inference.loading import open_model
from truestep.inference.placed import PlacedModel
from truestep.inference.precision import cast
from truestep.inference.settings import DTYPE_NAMES
from truestep.loop.record.display import Display

_CACHE_ARGUMENTS = ("use_cache", "cache", "past_key_values", "cache_params")


def init_inference(
    model: nn.Module | str | os.PathLike[str],
    *,
    tensor_parallel: int | Mapping[str, int] = 1,
    dtype: torch.dtype | str | None = None,
    trust_remote_code: bool = False,
) -> "InferenceEngine":
    """An engine for a module, a Hub name, a model's or an adapter's folder, a run's folder or a checkpoint.

    A module is cast, moved and split in place. `tensor_parallel` is a count of ranks, or DeepSpeed's `{"tp_size": n}`.
    """
    is_deepspeeds = isinstance(tensor_parallel, Mapping) and set(tensor_parallel) == {"tp_size"}
    size: Any = tensor_parallel["tp_size"] if is_deepspeeds else tensor_parallel  # type: ignore[index]
    if type(size) is not int or size < 1:
        raise UsageError(f"tensor_parallel cannot be {tensor_parallel!r}. Give the number of ranks that share a model.")
    wanted = as_dtype(dtype)
    notify = Display(sys.stderr if os.environ.get("RANK", "0") == "0" else None).notice

    def device_for(config: Any) -> torch.device:
        if size == 1:
            return own_device()
        parallel.check_heads(config, size)
        return parallel.join_group(size)

    if isinstance(model, nn.Module):
        device = device_for(getattr(model, "config", None))
        placed = next((parameter.device for parameter in model.parameters() if parameter.is_cuda), device)
        return InferenceEngine(cast(model, wanted), placed if size == 1 else device, size, notify)
    if not isinstance(model, str | os.PathLike):
        raise UsageError(f"`init_inference` got a {type(model).__name__}. Give an nn.Module, a name or a folder.")
    with open_model(os.fspath(model), trust_remote_code, notify) as source:
        device = device_for(source.config)
        return InferenceEngine(source.model(wanted, device), device, size, notify)


def as_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype in (None, "auto"):
        return None
    if (name := DTYPE_NAMES.get(str(dtype).removeprefix("torch."))) is None:
        raise UsageError(f"dtype cannot be {dtype}. Choose float32, bfloat16 or float16.")
    return getattr(torch, name)


class InferenceEngine:
    """Made by `init_inference`. What it does not define itself is the model's: `config`, `state_dict` and so on."""

    def __init__(
        self, module: nn.Module, device: torch.device, tensor_parallel: int, notify: Callable[[str], None]
    ) -> None:
        self._placed = PlacedModel(
            module, device, tensor_parallel, Compiler(Layout(compile="off"), device, notify), notify
        )
        self.module, self.device, self._core, self._notify = self._placed.module, device, self._placed.core, notify
        accepted = inspect.signature(self._core.forward).parameters if hasattr(module, "config") else {}
        self._caches_by_default = "use_cache" in accepted

    def __getattr__(self, name: str) -> Any:
        if name == "module":  # while it is copied or unpickled
            raise AttributeError(name)
        return getattr(self.module, name)

    @property
    def is_compiled(self) -> bool:
        return self._placed.compiler.backend is not None

    def compile(
        self, backend: str | Callable[..., Any] = "inductor", compile_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """Compiles each repeated block on its first use, or the whole of a module without any. Only once."""
        if self.is_compiled:
            return
        options = dict(compile_kwargs or {})
        known = set(inspect.signature(torch.compile).parameters) - {"model", "backend"}
        if unknown := sorted(set(options) - known):
            raise UsageError(f"compile_kwargs cannot hold {unknown[0]!r}. Choose from: {', '.join(sorted(known))}.")
        if backend == "auto":
            raise UsageError("backend cannot be 'auto': only a whole job can tell if compiling pays. Use 'inductor'.")
        name, own = (backend, {}) if isinstance(backend, str) else ("eager", {"backend": backend})
        self._placed.compiler = Compiler(Layout(compile=name), self.device, self._notify, **options | own)

    def compile_report(self) -> dict[str, Any]:
        """What a run's compile.json holds."""
        return self._placed.compiler.report()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The model's forward, without gradients. Once compiled, it fills a key-value cache only if asked to."""
        args, kwargs = to_device((args, kwargs), self.device)
        if any(kwargs.get(name) not in (None, False) for name in _CACHE_ARGUMENTS):
            if self.is_compiled:
                self._notify("A call with transformers' key-value cache is not compiled. `generate` is.")
            with torch.no_grad():
                return self.module(*args, **kwargs)
        if self.is_compiled and self._caches_by_default:
            kwargs["use_cache"] = False
        with self._placed.compiled_blocks():
            return self.module(*args, **kwargs)

    forward = __call__

    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        """transformers' `generate`. Greedy decoding and plain sampling use the slot cache, and the rest its loop."""
        if not hasattr(self._core, "generate"):
            raise UsageError(f"{type(self._core).__name__} cannot generate. Call the engine, or load a language model.")
        inputs, kwargs = to_device((inputs, kwargs), self.device)
        options = dict(kwargs)
        ids = options.pop("input_ids", None) if inputs is None else inputs
        if not args and self._takes_token_rows(ids):
            call = GenerateCall(self._core, ids, options)
            with self._placed.decoding() as generator:
                if generator.prepare(call.capacity, self._placed.compiler, call):
                    for _ in generator.decoder.steps(call.requests, call.sampler(), len(ids), call.capacity):
                        pass
                    return call.result()
        elif self.is_compiled:
            self._notify(f"This call runs {type(self._core).__name__}'s own generate, uncompiled.")
        with torch.no_grad():
            return self.module.generate(*([] if inputs is None else [inputs]), *args, **kwargs)

    def _takes_token_rows(self, ids: Any) -> bool:
        adapters = getattr(self.module, "peft_config", {}).values()
        is_causal = hasattr(self._core, "generation_config") and not self._core.config.is_encoder_decoder
        is_rows = isinstance(ids, Tensor) and ids.dim() == 2 and len(ids) > 0 and not ids.is_floating_point()
        return is_causal and is_rows and not any(adapter.is_prompt_learning for adapter in adapters)
