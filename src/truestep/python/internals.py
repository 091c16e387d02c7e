"""What a call changes in the caller's process, each of which is undone, and its uses of torch's private names."""

import contextlib
import gc
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers.utils import logging

from truestep.config.job import HubSettings
from truestep.data.batching.seeds import keeping_generators
from truestep.patching import patched


@contextlib.contextmanager
def borrowing_process(hub: HubSettings, *, is_rank: bool) -> Iterator[None]:
    """A launcher's rank keeps its process group, for the next call and for the script's own collectives."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # reading a state would start CUDA
    with contextlib.ExitStack() as stack:
        stack.enter_context(_same_environment())
        stack.enter_context(_hub_settings(hub))
        stack.enter_context(keeping_generators(*(torch.device("cuda", index) for index in gpus)))
        stack.enter_context(_quiet_transformers())
        if not is_rank:
            stack.enter_context(warnings.catch_warnings())
            stack.enter_context(patched(sys, "excepthook", sys.excepthook))  # a new process group wraps the hook
        if not is_rank and not dist.is_initialized():
            stack.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
        stack.callback(torch.cuda.empty_cache)
        stack.callback(gc.collect)  # the loop's objects refer to each other, and hold the optimizer's state
        stack.enter_context(torch.enable_grad())
        yield


def has_hooks(model: Any) -> bool:
    """Whether the model has hooks or a replaced forward, besides those that transformers and peft add themselves."""

    def is_users(function: Any) -> bool:
        module = getattr(getattr(function, "func", function), "__module__", None) or ""
        return not module.startswith(("transformers", "peft.", "accelerate.", "torch."))

    return any(
        is_users(function)
        for each in model.modules()
        for function in (*each._forward_hooks.values(), *each._forward_pre_hooks.values(), vars(each).get("forward"))
        if function
    )


@contextlib.contextmanager
def _same_environment() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})


@contextlib.contextmanager
def _hub_settings(hub: HubSettings) -> Iterator[None]:
    """The libraries read the token from the environment at each request, but their caches' places only on import."""
    with contextlib.ExitStack() as stack:
        if hub.cache_dir:
            import datasets
            from huggingface_hub import constants

            stack.enter_context(patched(constants, "HF_HUB_CACHE", hub.cache_dir))
            stack.enter_context(patched(datasets.config, "HF_DATASETS_CACHE", Path(hub.cache_dir)))
            downloads = Path(hub.cache_dir, datasets.config.DOWNLOADED_DATASETS_DIR)
            stack.enter_context(patched(datasets.config, "DOWNLOADED_DATASETS_PATH", downloads))
        hub.export()
        yield


@contextlib.contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Hides transformers' progress bars and its report on each load. The run says itself which weights are new."""
    level, hook = logging.get_verbosity(), logging.set_tqdm_hook(_no_bar)
    logging.set_verbosity(logging.ERROR if level == logging.WARNING else level)
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(hook)


def _no_bar(make: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return logging.EmptyTqdm(*arguments, **options)
