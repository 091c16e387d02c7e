"""The recipe's learning-rate schedule: transformers' curves under their names, and DeepSpeed's under theirs.

A curve takes the run's shape and its own keyword arguments, and gives the share of the peak rate that the optimizer
uses after so many steps.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import pydantic
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from typing_extensions import override

from truestep.config.fields import Count, Natural, NonNegative, Positive, reason, suggestion
from truestep.config.recipe import Recipe
from truestep.errors import UsageError

Factor = Callable[[int], float]
Ramp = Literal["linear", "cosine", "1-sqrt"]
WarmUp = Literal["log", "linear"]


@dataclass(frozen=True)
class Extent:
    total: int
    warmup: int
    peak: float

    def share(self, rate: float) -> float:
        return rate / self.peak if self.peak else 0.0

    def warmed_up(self, decay: Callable[[float], float]) -> Factor:
        """A linear warm-up, then `decay` of the progress from 0 to 1."""
        length = max(1, self.total - self.warmup)
        return lambda step: step / self.warmup if step < self.warmup else decay((step - self.warmup) / length)


def build_schedule(optimizer: Optimizer, recipe: Recipe, total_steps: int) -> LRScheduler:
    name, given = recipe.lr_scheduler_type, recipe.lr_scheduler_kwargs or {}
    warmup = recipe.warmup_steps or math.ceil(total_steps * recipe.warmup_ratio)
    if warmup and name in ("constant", "OneCycle", "LRRangeTest"):
        remedy = "Use constant_with_warmup" if name == "constant" else "Drop it"
        raise UsageError(f"--lr_scheduler_type {name} takes no warm-up, but one is set. {remedy}.")
    known = list(inspect.signature(_CURVES[name]).parameters)[1:]
    for key in given.keys() - known:
        raise UsageError(
            f"--lr_scheduler_kwargs: {key} is no argument of {name}.{suggestion(key, known)} "
            f"It takes: {', '.join(known) or 'none'}."
        )
    shape = Extent(total_steps, warmup, float(optimizer.defaults.get("lr", recipe.learning_rate)))
    try:
        curve = pydantic.validate_call(_CURVES[name])(shape, **given)
    except pydantic.ValidationError as error:
        raise UsageError(f"--lr_scheduler_kwargs for {name}: {error.errors()[0]['loc'][0]}: {reason(error)}.") from None
    if isinstance(curve, tuple):
        return _CyclingMomentum(optimizer, *curve) if "betas" in optimizer.defaults else LambdaLR(optimizer, curve[0])
    return LambdaLR(optimizer, curve)


def _wave(progress: float) -> float:
    return 0.5 * (1 + math.cos(math.pi * progress))


def _linear(shape: Extent) -> Factor:
    return shape.warmed_up(lambda progress: max(0.0, 1 - progress))


def _constant(shape: Extent) -> Factor:
    return shape.warmed_up(lambda progress: 1.0)


def _cosine(shape: Extent, num_cycles: Positive = 0.5) -> Factor:
    return shape.warmed_up(lambda progress: _wave(2 * num_cycles * progress))


def _cosine_with_restarts(shape: Extent, num_cycles: Positive = 1) -> Factor:
    return shape.warmed_up(lambda progress: _wave(num_cycles * progress % 1) if progress < 1 else 0.0)


def _cosine_with_min_lr(
    shape: Extent, num_cycles: Positive = 0.5, min_lr: NonNegative | None = None, min_lr_rate: NonNegative | None = None
) -> Factor:
    if (min_lr is None) == (min_lr_rate is None):
        raise UsageError("cosine_with_min_lr needs either min_lr or min_lr_rate in --lr_scheduler_kwargs.")
    floor = min_lr_rate or shape.share(min_lr or 0.0)
    return shape.warmed_up(lambda progress: floor + (1 - floor) * _wave(2 * num_cycles * progress))


def _polynomial(shape: Extent, lr_end: NonNegative = 1e-7, power: Positive = 1.0) -> Factor:
    if lr_end >= shape.peak:
        raise UsageError(f"polynomial ends at lr_end = {lr_end}, which must be below --learning_rate {shape.peak}.")
    floor = shape.share(lr_end)
    return shape.warmed_up(lambda progress: floor + (1 - floor) * max(0.0, 1 - progress) ** power)


def _inverse_sqrt(shape: Extent, timescale: Count | None = None) -> Factor:
    scale = timescale or shape.warmup or 10_000
    return lambda step: step / shape.warmup if step < shape.warmup else (1 + (step - shape.warmup) / scale) ** -0.5


def _warmup_stable_decay(
    shape: Extent,
    num_decay_steps: Natural,
    num_stable_steps: Natural | None = None,
    warmup_type: Ramp = "linear",
    decay_type: Ramp = "cosine",
    min_lr_ratio: NonNegative = 0.0,
    num_cycles: Positive = 0.5,
) -> Factor:
    decay_start = shape.total - num_decay_steps if num_stable_steps is None else shape.warmup + num_stable_steps

    def falling(kind: Ramp, progress: float, cycles: float) -> float:
        return {"linear": 1 - progress, "cosine": _wave(2 * cycles * progress), "1-sqrt": 1 - progress**0.5}[kind]

    def height(step: int) -> float:
        if step < shape.warmup:
            return falling(warmup_type, 1 - step / shape.warmup, 0.5)
        if step < decay_start:
            return 1.0
        if step < decay_start + num_decay_steps:
            return falling(decay_type, (step - decay_start) / num_decay_steps, num_cycles)
        return 0.0

    return lambda step: min_lr_ratio + (1 - min_lr_ratio) * height(step)


# DeepSpeed's schedulers count from -1, so their curves lag by a step, and they warm up for two steps at least.


def _deepspeed_warm_up(shape: Extent, kind: WarmUp, floor: float, then: Callable[[int, int], float]) -> Factor:
    """`then` takes DeepSpeed's count of steps, and the warm-up's length."""
    warmup = max(2, shape.warmup)

    def curve(step: int) -> float:
        count = max(0, step - 1)
        if count >= warmup:
            return then(count, warmup)
        return floor + (1 - floor) * (math.log(count + 1, warmup) if kind == "log" else count / warmup)

    return curve


def _warmup_lr(shape: Extent, warmup_min_lr: NonNegative = 0.0, warmup_type: WarmUp = "log") -> Factor:
    return _deepspeed_warm_up(shape, warmup_type, shape.share(warmup_min_lr), lambda count, warmup: 1.0)


def _warmup_decay_lr(
    shape: Extent, warmup_min_lr: NonNegative = 0.0, warmup_type: WarmUp = "log", total_num_steps: Count | None = None
) -> Factor:
    total, floor = total_num_steps or shape.total, shape.share(warmup_min_lr)

    def decay(count: int, warmup: int) -> float:
        return floor + (1 - floor) * max(0.0, (total - count) / max(1, total - warmup))

    return _deepspeed_warm_up(shape, warmup_type, floor, decay)


def _warmup_cosine_lr(
    shape: Extent,
    warmup_min_ratio: NonNegative = 0.0,
    cos_min_ratio: NonNegative = 0.0001,
    warmup_type: WarmUp = "log",
    total_num_steps: Count | None = None,
) -> Factor:
    total = total_num_steps or shape.total

    def decay(count: int, warmup: int) -> float:
        return cos_min_ratio + (1 - cos_min_ratio) * _wave(min(1.0, (count - warmup + 1) / max(1, total - warmup)))

    curve = _deepspeed_warm_up(shape, warmup_type, warmup_min_ratio, decay)
    return lambda step: curve(step) if step else 0.0


def _lr_range_test(
    shape: Extent,
    lr_range_test_step_size: Count = 2000,
    lr_range_test_step_rate: float = 1.0,
    lr_range_test_staircase: bool = False,
) -> Factor:
    size, rate = lr_range_test_step_size, lr_range_test_step_rate
    return lambda step: 1 + rate * (step // size if lr_range_test_staircase else step / size)


def _one_cycle(
    shape: Extent,
    cycle_min_lr: NonNegative,
    decay_lr_rate: NonNegative = 0.0,
    cycle_first_step_size: Count = 2000,
    cycle_second_step_size: Natural | None = None,
    cycle_first_stair_count: Natural = 0,
    cycle_second_stair_count: Natural | None = None,
    decay_step_size: NonNegative = 0,
    cycle_momentum: bool = True,
    cycle_min_mom: NonNegative = 0.8,
    cycle_max_mom: NonNegative = 0.9,
    decay_mom_rate: float = 0.0,
) -> Factor | tuple[Factor, Factor]:
    """The rate's curve, and Adam's first beta if that cycles too."""
    up = cycle_first_step_size
    down = up if cycle_second_step_size is None else cycle_second_step_size
    stairs_down = cycle_first_stair_count if cycle_second_stair_count is None else cycle_second_stair_count
    floor = shape.share(cycle_min_lr)

    def height(step: int) -> float:
        step %= up + down
        done, length, stairs = (
            (step, up, cycle_first_stair_count) if step <= up else (up + down - step, down, stairs_down)
        )
        return done * stairs // length / stairs if stairs else done / length

    def intervals_after(step: int) -> float:
        return (step - up - down) / decay_step_size if decay_step_size else 0.0

    def rate(step: int) -> float:
        if step <= up + down:
            return floor + (1 - floor) * height(step)
        return floor / (1 + decay_lr_rate * intervals_after(step))

    def momentum(step: int) -> float:
        if step <= up + down:
            return cycle_max_mom - (cycle_max_mom - cycle_min_mom) * height(step) if step else cycle_min_mom
        return cycle_max_mom * (1 + decay_mom_rate * intervals_after(step))

    return (rate, momentum) if cycle_momentum else rate


class _CyclingMomentum(LambdaLR):
    def __init__(self, optimizer: Optimizer, rate: Factor, momentum: Factor) -> None:
        self._momentum = momentum
        super().__init__(optimizer, rate)

    @override
    def step(self, epoch: int | None = None) -> None:
        super().step(epoch)
        self._set_betas()

    @override
    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().state_dict().items() if key != "_momentum"}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._set_betas()

    def _set_betas(self) -> None:
        for group in self.optimizer.param_groups:
            group["betas"] = (self._momentum(self.last_epoch), 0.99)  # the second is fixed in DeepSpeed


_CURVES: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "cosine": _cosine,
    "cosine_with_restarts": _cosine_with_restarts,
    "cosine_with_min_lr": _cosine_with_min_lr,
    "polynomial": _polynomial,
    "constant": _constant,
    "constant_with_warmup": _constant,
    "inverse_sqrt": _inverse_sqrt,
    "warmup_stable_decay": _warmup_stable_decay,
    "WarmupLR": _warmup_lr,
    "WarmupDecayLR": _warmup_decay_lr,
    "WarmupCosineLR": _warmup_cosine_lr,
    "OneCycle": _one_cycle,
    "LRRangeTest": _lr_range_test,
}
