"""Libraries that only one task needs."""

import importlib.util

from truestep.errors import UsageError


def require_extra(extra: str, modules: list[str], subject: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise UsageError(f"{subject} needs an extra. In truestep's folder, run: pip install '.[{extra}]'")
