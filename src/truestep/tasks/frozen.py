"""A reference or a teacher, which runs over a step's own micro-batches and so shares their prefixes too."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from truestep.data.batching.window import MicroBatch, Role
from truestep.data.example import Example
from truestep.engines.hardware import to_device
from truestep.loop.context import state_of
from truestep.models.forward.prefixes import idle_batch, run_prefix
from truestep.models.forward.probe import choose_path
from truestep.tasks.long_rows import fit_to_long_rows
from truestep.tasks.prefixes import objection_to_sharing
from truestep.tasks.trial import ModelTrial, own_logits


class FrozenModel:
    def __init__(self, trial: Any, load: Callable[[Any], Any] | None, *, as_it_is: bool = False) -> None:
        """Without `load` it is the policy itself: `as_it_is`, or else with its adapter switched off."""
        self._trial: ModelTrial = trial
        self._is_policy, self._switches_adapter = load is None, load is None and not as_it_is
        self.path: Any = trial.path
        self._check = trial.check
        if load is None:
            return
        self.path = type(trial.path)(load(trial.path.model), trial.longest_sequence())
        self._check = trial.check_of(self.path.model)
        trial.engine.cleanup.callback(self.path.close)  # a script may go on using its model
        choose_path(self.path, self._check, packing=trial.path.shape.packed)
        if trial.path.shape.packed and not self.path.shape.packed:  # both models read the same batches
            trial.path.switch("own", packed=False)
            choose_path(trial.path, trial.check, packing=False)
            state_of(trial.context).description["packed"] = False
            fit_to_long_rows(trial.path, trial.check, state_of(trial.context))
        fit_to_long_rows(self.path, self._check, state_of(trial.context), is_policy=False)
        trial.path.most_examples = trial.path.most_examples or self.path.most_examples
        self.path.rule = dataclasses.replace(self.path.rule, temperature=trial.path.rule.temperature)

    def objection_to_sharing(self) -> str | None:
        objection = None if self._is_policy else objection_to_sharing(self.path, self._check)
        return objection and f"for the frozen {type(self.path.model).__name__} {objection}"

    def annotate(self, micro_batches: list[MicroBatch], output: Callable[[dict[str, Any]], Any]) -> None:
        """Adds `output(batch)` to each batch of examples, as `frozen`."""
        path, run = self.path, self._check.run
        with self._running():
            for each in micro_batches:
                if each.role == Role.OPENS:
                    run(functools.partial(run_prefix, path, each.batch, opens=True))
                elif each.role == Role.EXAMPLES:
                    each.batch["frozen"] = run(functools.partial(output, each.batch))
                elif self._is_policy and self._trial.engine.shards_weights:  # another rank may have examples here
                    idle = to_device(idle_batch(path), self._check.device)
                    run(functools.partial(run_prefix, path, idle, opens=True))
                self._trial.engine.runtime.note_progress()

    def own_logits(self, example: Example) -> Tensor:
        """For `verify`: through the model's own forward."""
        with self._running():
            return own_logits(self.path.model, example)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        model, as_reference = self._trial.engine.model, self._trial.models.as_reference
        with self._check.quietly(), as_reference(model) if self._switches_adapter else contextlib.nullcontext():
            yield
