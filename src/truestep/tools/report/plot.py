"""The geometry of one chart: axes, thinned curves and marks, as SVG paths."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truestep.tools.report.figures import number, tick
from truestep.tools.report.runs import Series

LEFT, RIGHT, TOP = 62, 18, 10
_PIXELS_A_POINT = 3
_LOGARITHMIC_FROM = 100  # the largest value over the smallest
_DASH = 9


@dataclass(frozen=True)
class Curve:
    run: int
    series: Series
    label: str
    dotted: bool = False  # evaluations: few, and each worth seeing


@dataclass(frozen=True)
class Axis:
    place: Callable[[Any], Any]
    ticks: list[tuple[float, str]]  # a position and its label
    logarithmic: bool = False


@dataclass
class Plot:
    """`marks` holds each kind's steps, run by run. Resumes cross the chart, and the others get a row below it."""

    title: str
    curves: Sequence[Curve]
    span: tuple[float, float]
    marks: dict[str, list[list[int]]] = field(default_factory=dict)
    from_zero: bool = False
    wide: bool = False

    def __post_init__(self) -> None:
        self.width, self.bottom = (1120, 300) if self.wide else (544, 180)
        self.left, self.top, self.right = LEFT, TOP, self.width - RIGHT
        values = np.concatenate([curve.series.finite().values for curve in self.curves])
        self.is_empty = not len(values)
        spacing = max(_spacing(self.span[1] - self.span[0], 12 if self.wide else 7), 1)
        self.x = _linear_axis(*self.span, LEFT, self.right, spacing)
        self.y = _value_axis(np.array([0.0, 1.0]) if self.is_empty else values, self.bottom, self.from_zero)
        self.drawn = [self._draw(curve) for curve in self.curves]
        _interleave_coinciding(self.drawn)
        self.resumes = list(enumerate(map(self._places, self.marks.get("resume", ()))))
        kinds = [kind for kind, runs in self.marks.items() if kind != "resume" and any(runs)]
        self.height = self.bottom + 28
        self.rows = [self._add_row(kind) for kind in kinds]

    def _draw(self, curve: Curve) -> dict[str, Any]:
        columns = (self.right - LEFT) // _PIXELS_A_POINT
        first, last, low, mean, high = _thin(curve.series, (self.span[1] - self.span[0]) / columns, columns)
        x, is_thinned = self.x.place((first + last) / 2), bool((first != last).any())
        stretches = _stretches(np.isfinite(mean))
        y, y_low, y_high = self.y.place(mean), self.y.place(low), self.y.place(high)
        has_dots = curve.dotted and len(x) <= 60
        dots = [index for part in stretches if has_dots or len(part) == 1 for index in part]
        return {
            "curve": curve,
            "points": np.stack([x, y]),
            "dashes": "2 4" if curve.dotted else "none",
            "line": "".join(_path(x[part], y[part]) for part in stretches),
            "band": "".join(
                _path(np.r_[x[part], x[part][::-1]], np.r_[y_high[part], y_low[part][::-1]]) + "Z"
                for part in (stretches if is_thinned else ())
            ),
            "dots": "".join(f"M{x[index]:.1f} {y[index]:.1f}h0" for index in dots),
            "readout": [
                [round(place), _reading(*point)] for place, *point in zip(x, first, last, low, mean, high, strict=True)
            ],
        }

    def _places(self, steps: Iterable[int]) -> list[int]:
        return sorted({round(self.x.place(step)) for step in steps})

    def _add_row(self, kind: str) -> dict[str, Any]:
        runs, top = self.marks[kind], self.height
        lane = max(10 / len(runs), 4)
        self.height += round(lane * len(runs)) + 5
        paths = [
            "".join(f"M{x} {top + index * lane:.1f}v{lane:.1f}" for x in self._places(steps))
            for index, steps in enumerate(runs)
        ]
        return {"kind": kind, "middle": top + lane * len(runs) / 2, "paths": paths}


def _interleave_coinciding(drawn: list[dict[str, Any]]) -> None:
    """Two layouts give the same curve. Their colours take turns along it, or the last would hide the rest."""
    for index, each in enumerate(drawn):
        own = each["points"]
        same = [
            place
            for place, other in enumerate(drawn)
            if other["points"].shape == own.shape and np.allclose(other["points"], own, atol=0.7, equal_nan=True)
        ]
        if (below := same.index(index)) and not each["curve"].dotted:
            each["dashes"] = f"{_DASH * (len(same) - below)} {_DASH * below}"


def _thin(series: Series, steps_a_column: float, columns: int) -> tuple[np.ndarray, ...]:
    """Each column's first and last step, and its lowest, mean and highest value. So no spike is lost."""
    steps, values = series.steps, series.values
    if len(steps) <= columns:
        return steps, steps, values, values, values
    starts = np.unique((steps - steps[0]) // math.ceil(steps_a_column), return_index=True)[1]
    counts = np.add.reduceat(np.isfinite(values), starts)
    means = np.add.reduceat(np.nan_to_num(values), starts) / np.where(counts, counts, np.nan)
    last = np.maximum.reduceat(steps, starts)
    return steps[starts], last, np.fmin.reduceat(values, starts), means, np.fmax.reduceat(values, starts)


def _reading(first: float, last: float, low: float, mean: float, high: float) -> str:
    if first == last:
        return f"{number(mean)} at step {first:,.0f}"
    spread = f" ({number(low)} to {number(high)})" if high > low else ""
    return f"{number(mean)}{spread} in steps {first:,.0f} to {last:,.0f}"


def _stretches(present: np.ndarray) -> list[np.ndarray]:
    """The indices between gaps."""
    indices = np.flatnonzero(present)
    return np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1) if len(indices) else []


def _path(x: np.ndarray, y: np.ndarray) -> str:
    return "M" + " ".join(f"{across:.1f},{down:.1f}" for across, down in zip(x, y, strict=True))


def _value_axis(values: np.ndarray, bottom: int, from_zero: bool) -> Axis:
    low, high = float(values.min()), float(values.max())
    if low > 0 and high > low * _LOGARITHMIC_FROM and not from_zero:
        return _logarithmic_axis(math.floor(math.log10(low)), math.ceil(math.log10(high)), bottom)
    if from_zero:
        low = min(low, 0)
    if high - low <= max(abs(high) * 1e-4, 1e-300):  # a constant
        room = abs(high) / 10 or 1
        low, high = low - room * (not from_zero or low < 0), high + room
    spacing = _spacing(high - low, 5)
    low, high = math.floor(low / spacing + 1e-9) * spacing, math.ceil(high / spacing - 1e-9) * spacing
    return _linear_axis(low, high, bottom, TOP, spacing)


def _linear_axis(low: float, high: float, start: int, end: int, spacing: float) -> Axis:
    def place(value: Any) -> Any:
        return start + (value - low) / (high - low) * (end - start)

    multiples = range(math.ceil(low / spacing - 1e-6), math.floor(high / spacing + 1e-6) + 1)
    return Axis(place, [(round(place(each * spacing), 1), tick(each * spacing)) for each in multiples])


def _logarithmic_axis(low: int, high: int, bottom: int) -> Axis:
    """From 10**low to 10**high."""

    def place(value: Any) -> Any:
        return bottom + (np.log10(value) - low) / (high - low) * (TOP - bottom)

    powers = [10.0**power for power in range(high, low - 1, -math.ceil((high - low) / 6))]
    return Axis(place, [(round(place(power), 1), tick(power)) for power in powers if power], logarithmic=True)


def _spacing(extent: float, count: int) -> float:
    """A round distance that gives at most `count` intervals."""
    magnitude = 10.0 ** math.floor(math.log10(extent / count))
    return next(factor * magnitude for factor in (1, 2, 5, 10, 20) if factor * magnitude * count >= extent)
