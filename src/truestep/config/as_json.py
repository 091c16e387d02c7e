"""Settings and figures as JSON's own values."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any


def as_json(settings: Any) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(settings)))


def finite_or_null(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: finite_or_null(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(finite_or_null, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
