"""What a call changes in the caller's process, each of which is undone, and its uses of torch's private names."""

import contextlib
import gc
import os
import random
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from transformers.utils import logging

from truestep.config.job import HubSettings


@contextlib.contextmanager
def borrowing_process(hub: HubSettings, *, is_rank: bool) -> Iterator[None]:
    """A launcher's rank keeps its process group, for the next call and for the script's own collectives."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_same_environment())
        stack.enter_context(_hub_settings(hub))
        stack.enter_context(_same_generators())
        stack.enter_context(_quiet_transformers())
        if not is_rank:
            stack.enter_context(warnings.catch_warnings())
            stack.enter_context(_setting(sys, "excepthook", sys.excepthook))  # which a new process group wraps
        if not is_rank and not dist.is_initialized():
            stack.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
        stack.callback(torch.cuda.empty_cache)
        stack.callback(gc.collect)  # the loop's objects refer to each other, and hold the optimizer's state
        stack.enter_context(torch.enable_grad())
        yield


def has_hooks(model: Any) -> bool:
    """Besides those that transformers and peft add by themselves."""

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
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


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
    """The token is read at each request, but the caches' places only on import."""
    with contextlib.ExitStack() as stack:
        if hub.cache_dir:
            import datasets
            from huggingface_hub import constants

            stack.enter_context(_setting(constants, "HF_HUB_CACHE", hub.cache_dir))
            stack.enter_context(_setting(datasets.config, "HF_DATASETS_CACHE", Path(hub.cache_dir)))
            downloads = Path(hub.cache_dir, datasets.config.DOWNLOADED_DATASETS_DIR)
            stack.enter_context(_setting(datasets.config, "DOWNLOADED_DATASETS_PATH", downloads))
        hub.export()
        yield


@contextlib.contextmanager
def _same_generators() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # asking would start CUDA
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its report on each load, and its bars. The run says itself which weights are new."""
    level, hook = logging.get_verbosity(), logging.set_tqdm_hook(_no_bar)
    logging.set_verbosity(logging.ERROR if level == logging.WARNING else level)
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(hook)


def _no_bar(make: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return logging.EmptyTqdm(*arguments, **options)
