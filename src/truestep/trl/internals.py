"""Every use of the private names of TRL's trainers."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import transformers

from truestep.patching import patched

# TRL's private methods that truestep calls, itself or through a public method.
CALLED = frozenset(["_prepare_dataset", "_tokenize_prompts"])


class TrlInternals:
    """Holds truestep's overrides of the private methods of TRL's trainers."""

    def _send_telemetry(self) -> None:
        """Nothing is reported to the Hub."""


@contextlib.contextmanager
def deferring_reference(library: type, *, loads_policy: bool) -> Iterator[list[Callable[[], Any]]]:
    """Around a trainer's `__init__`. Yields a list that gets the call by which TRL would have loaded a reference."""
    module: Any = sys.modules[library.__module__]
    load, deferred, is_policy = module.create_model_from_path, list[Callable[[], Any]](), iter([loads_policy])

    def load_or_defer(*args: Any, **options: Any) -> Any:
        options.setdefault("device_map", None)  # TRL's default spreads a model over all GPUs
        if next(is_policy, False):
            return load(*args, **options)
        deferred.append(functools.partial(load, *args, **options))
        return None

    def prepare(model: Any, accelerator: Any) -> Any:
        return accelerator.prepare_model(model, evaluation_mode=True)

    with patched(module, "create_model_from_path", load_or_defer), contextlib.ExitStack() as stack:
        stack.enter_context(
            patched(module, "set_seed", lambda seed, **_: transformers.set_seed(seed))
        )  # on all ranks alike
        if hasattr(module, "prepare_deepspeed"):
            stack.enter_context(patched(module, "prepare_deepspeed", prepare))
        yield deferred


def has_images(trainer: Any) -> bool:
    return getattr(trainer, "_is_vision_dataset", False)


def tokenizer_of(trainer: Any) -> Any:
    return getattr(trainer, "_tokenizer", trainer.processing_class)


def prompt_ids(trainer: Any, prompt: Any) -> list[int] | None:
    """None for a prompt with images."""
    (ids,), images, _ = trainer._tokenize_prompts([prompt])
    return None if images else ids


def tool_result_ids(trainer: Any, results: list[Any]) -> list[int]:
    return trainer._get_tool_suffix_ids(results)


def add_metrics(trainer: Any, metrics: Mapping[str, float], *, trains: bool) -> None:
    """TRL's `log` gives each one's mean since the last line, and the latest count of tokens."""
    lists = trainer._metrics["train" if trains else "eval"]
    lists.pop("num_tokens", None)
    for name, value in metrics.items():
        lists[name].append(value)


def add_completion(trainer: Any, prompt: Any, completion: Any, advantage: Any, rewards: Mapping[str, Any]) -> None:
    """For the table that `log_completions` prints and saves."""
    for name, value in (("prompt", prompt), ("completion", completion), ("advantages", advantage)):
        trainer._logs[name].append(value)
    for name, value in rewards.items():
        trainer._logs["rewards"][name].append(value)
