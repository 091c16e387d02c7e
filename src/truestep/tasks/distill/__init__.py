"""On-policy distillation: on its own completions, a model learns to predict as a teacher does."""

import dataclasses
from typing import Any, ClassVar

from typing_extensions import override

from truestep.config.fields import Fraction, LocalPath, setting
from truestep.errors import UsageError
from truestep.tasks.rollouts import PromptTask, RolloutSettings


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistillSettings(RolloutSettings):
    """Distillation."""

    defaults: ClassVar[dict[str, Any]] = RolloutSettings.defaults | {"beta": 1.0}

    teacher_model_name_or_path: LocalPath | None = setting(None, "The teacher: a model or an adapter.")
    beta: Fraction | None = setting(
        None, "0 is the KL divergence from the teacher, 1 the reverse, and between them a JSD. Default: 1."
    )

    @override
    def _check(self) -> None:
        super()._check()
        if self.function_timeout not in (None, self.defaults["function_timeout"]) and not self.tools:
            raise UsageError("--function_timeout needs --tools in distillation. Give those, or drop it.")


class Distill(PromptTask):
    name = "distill"
    needs = "--teacher_model_name_or_path to learn from a teacher"
    settings_class = DistillSettings
    trial = "truestep.tasks.distill.trial:DistillTrial"

    @override
    def teacher(self) -> str:
        if not self.settings.teacher_model_name_or_path:
            raise UsageError("--task distill needs --teacher_model_name_or_path. Name a model with the same tokenizer.")
        return self.settings.teacher_model_name_or_path
