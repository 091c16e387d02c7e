"""The settings in a run's record, run.json, as trackers and the report show them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

_BOOKKEEPING = ("status", "finished", "final_step", "files", "tested", "model_files", "trackers")


def settings_in(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name not in _BOOKKEEPING}


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Dotted names, and their values as text."""
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
