"""Numbers as people read them."""

import math
from typing import Any

ABSENT = "\N{EN DASH}"


def number(value: Any) -> str:
    if value is None:
        return ABSENT
    if not math.isfinite(value):
        return "not finite"
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return _short_exponent(f"{value:.3e}") if 0 < abs(value) < 0.001 or abs(value) >= 1e12 else f"{value:.4g}"


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def tick(value: float) -> str:
    """Exact and short: 2.5k, 0.25, 5e-5."""
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < size * 1000 and abs(value) >= 1e4:
            return f"{value / size:.6g}{suffix}"
    return _short_exponent(f"{value:.5e}") if 0 < abs(value) < 0.001 or abs(value) >= 1e12 else f"{value:.6g}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else "1 s"
    if seconds < 120:
        return f"{seconds:.3g} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def _short_exponent(text: str) -> str:
    digits, exponent = text.split("e")
    return f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}"
