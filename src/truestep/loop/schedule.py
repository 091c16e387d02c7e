"""When a run reports, evaluates, saves and stops."""

import enum
from collections.abc import Iterator

from truestep.config.units import Batch, TrainUnit
from truestep.loop.options import FitOptions
from truestep.loop.state import LoopState
from truestep.loop.steps.source import StepSource


class Action(enum.Enum):
    REPORT = enum.auto()
    EVALUATE = enum.auto()  # if `progress.evaluation_due` is set. It stays set if a signal cuts the evaluation short
    SAVE = enum.auto()


class Schedule:
    """Follows the periods that `fit` was given. The run carries each action out before it asks for the next one."""

    def __init__(self, state: LoopState, source: StepSource) -> None:
        self.state, self.source = state, source

    def after_step(self, options: FitOptions, *, ended_epoch: bool) -> Iterator[Action]:
        def is_due(period: TrainUnit | None) -> bool:
            if isinstance(period, Batch):
                return period.should_stop(self.state.step)
            return period is not None and ended_epoch and period.should_stop(self.source.epochs_done)

        if is_due(options.reporting_period):
            yield Action.REPORT
        is_last = self.state.steps_left == 0 and self.source.evaluates
        self.state.progress.evaluation_due = is_last or is_due(options.validation_period)
        yield Action.EVALUATE
        if is_due(options.checkpoint_period):
            yield Action.SAVE

    def stops(self) -> bool:
        """Whether the run ends here, before it has reached its length."""
        return False

    def at_end(self, options: FitOptions) -> Iterator[Action]:
        progress = self.state.progress
        progress.evaluation_due = self.source.evaluates and progress.evaluated_step != self.state.step
        yield from (Action.REPORT, Action.EVALUATE, Action.SAVE)
