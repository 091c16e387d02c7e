"""What `verify` runs."""

import dataclasses
from pathlib import Path
from typing import Any

from truestep.config.job import Job, RunSettings
from truestep.config.layout import NO_ZERO, SHORT_ROWS
from truestep.tools.layouts import with_layout

STEPS, STOP = 3, 1  # the resumed runs start from the checkpoint of step STOP
DROPOUT_OFF = "dropout_switched_off"  # in a run's record
PLAIN: dict[str, Any] = (
    NO_ZERO
    | SHORT_ROWS
    | {
        "engine": "torch",
        "num_processes": 1,
        "compile": "off",
        "packing": False,
        "gradient_checkpointing": False,
        "mixed_precision": "no",
        "master_weights": True,
        "tf32": None,
    }
)


@dataclasses.dataclass(frozen=True)
class Plan:
    job: Job
    trial: str | None  # the user's own, as FILE.py:NAME
    root: Path
    without_dropout: bool = False

    def on(self, **changes: Any) -> "Plan":
        return dataclasses.replace(self, job=with_layout(self.job, **changes))

    @property
    def reference_micro_batches(self) -> dict[str, Any]:
        """A trial's step is defined on the whole batch. A built-in task's examples go one by one, with no padding."""
        examples = None if self.trial else 1
        whole = {"micro_batch_tokens": None, "gradient_accumulation_steps": None}
        return whole | {"per_device_train_batch_size": examples or self.job.recipe.global_batch_size}


def make_plan(job: Job, trial: str | None, root: Path) -> Plan:
    job = dataclasses.replace(job, model=dataclasses.replace(job.model, dtype="float32"))  # to compare weights
    recipe = dataclasses.replace(job.recipe, max_steps=None, num_train_epochs=None)
    if trial is None:  # in a warm-up the weights would hardly move
        schedule: dict[str, Any] = {"lr_scheduler_type": "linear", "lr_scheduler_kwargs": None}
        recipe = dataclasses.replace(recipe, warmup_steps=0, warmup_ratio=0.0, **schedule)
    return Plan(dataclasses.replace(job, recipe=recipe, run=RunSettings()), trial, root).on()
