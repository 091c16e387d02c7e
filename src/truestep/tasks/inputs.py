"""What a task's trial is made from: its examples and its models. Neither has to come from a job."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Self

from truestep.data.columns import Schema
from truestep.data.images.format import ImageFormat
from truestep.data.store.mixture import Examples
from truestep.models.kinds import ModelKind
from truestep.tasks.base import Task

REFERENCE = "reference"  # the name of the frozen model that a policy is compared with
TEACHER = "teacher"  # and of the one that it imitates
ORIGINAL = "original"  # and of the policy's first weights, loaded again where a reference is needed after training


@dataclass(frozen=True, kw_only=True)
class TaskData:
    task: Task
    max_length: int
    train: Examples | None = None
    eval: Examples | None = None
    test: Examples | None = None
    schema: Schema | None = None  # the first file's columns
    facts: Mapping[str, Any] = field(default_factory=dict)  # what the task's survey found
    end_tokens: Sequence[int] = ()  # the tokens that end the trained answers
    prompts_as_turns: bool = False  # every trained prompt goes through the chat template
    images: ImageFormat | None = None  # where some example has an image

    @property
    def in_use(self) -> list[Examples]:
        return [each for each in (self.train, self.eval, self.test) if each is not None]

    @property
    def trial_class(self) -> Any:
        return pkgutil.resolve_name(self.task.trial_for(self.facts))


@dataclass(frozen=True)
class Models:
    """The policy, which is trained, and frozen models by name. Each is loaded only when the trial asks for it."""

    config: Any  # the policy's config. The trial may change it before it loads the policy
    tokenizer: Any
    load_policy: Callable[[ModelKind], Any]
    # Each loader is given the policy. None stands for the policy itself, without its adapter.
    # A reference that is not listed is the policy as it is before training.
    frozen: Mapping[str, Callable[[Any], Any] | None] = field(default_factory=dict)
    identity: dict[str, Any] = field(default_factory=dict)  # what must be unchanged about the models on a resume
    cache_key: Callable[[], Any] | None = None  # gives all that decides the reference's outputs, if that is known
    revision: str | None = None  # the policy's revision on the Hub
    adapter_dropout: bool = False  # the user has asked for dropout in the policy's adapters
    # Makes a policy with adapters its own reference, for a while.
    as_reference: Callable[[Any], AbstractContextManager[Any]] = lambda policy: policy.disable_adapter()

    @classmethod
    def of(cls, policy: Any, tokenizer: Any, **frozen: Any) -> Self:
        """Wraps models that are already loaded."""
        loaders = {name: lambda _, model=model: model for name, model in frozen.items()}
        return cls(policy.config, tokenizer, lambda _: policy, loaders)
