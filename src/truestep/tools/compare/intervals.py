"""Paired bootstrap intervals: every model is scored on the same resamples of the rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

RESAMPLES = 2000
LEAST_ROWS = 10  # on fewer, a bootstrap's interval is far too narrow
BETTER, WORSE, CLOSE = "better", "worse", "too close to tell"
_ROUNDING = 1e-4  # relative. Two ways to store one model differ by less


@dataclass(frozen=True)
class Score:
    """One model's value of one metric."""

    value: float
    resampled: np.ndarray
    rows: int
    is_higher_better: bool | None  # None for a figure that is only shown


@dataclass(frozen=True)
class Difference:
    metric: str
    base: float
    value: float
    low: float  # these two bound the 95% interval of `value - base`
    high: float
    rows: int
    verdict: str | None


def resamples(rows: int) -> Iterator[np.ndarray]:
    generator = np.random.default_rng(0)
    return (generator.integers(rows, size=rows) for _ in range(RESAMPLES))


def mean_score(values: np.ndarray) -> Score:
    """The mean over the rows that are not NaN."""
    own = values[~np.isnan(values)]
    return Score(float(own.mean()), np.array([own[rows].mean() for rows in resamples(len(own))]), len(own), True)


def difference(metric: str, base: Score, other: Score) -> Difference:
    gaps = np.array([new - old for old, new in zip(base.resampled, other.resampled, strict=False)])
    low, high = np.percentile(finite, [2.5, 97.5]) if len(finite := gaps[np.isfinite(gaps)]) else (math.nan, math.nan)
    least = _ROUNDING * max(abs(base.value), abs(other.value))
    sign = 1 if low > least else -1 if high < -least else 0
    verdict = CLOSE if base.rows < LEAST_ROWS or not sign else BETTER if (sign > 0) == base.is_higher_better else WORSE
    is_judged = base.is_higher_better is not None and other.is_higher_better is not None
    return Difference(
        metric, base.value, other.value, float(low), float(high), base.rows, verdict if is_judged else None
    )


def overall(differences: list[Difference]) -> str:
    clear = {each.verdict for each in differences} & {BETTER, WORSE}
    return "better in some ways and worse in others" if len(clear) == 2 else next(filter(None, clear), CLOSE)
