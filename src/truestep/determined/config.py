"""Merges hyperparameters into a DeepSpeed config."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from truestep.data.readers.json_rows import parse_json
from truestep.errors import TrialError


def overwrite_deepspeed_config(
    base: Mapping[str, Any] | str | os.PathLike[str], changes: Mapping[str, Any]
) -> dict[str, Any]:
    """A copy of `base`, a dict or a JSON file, with `changes` merged in at every depth. Lists are replaced."""
    loaded = _read(Path(base)) if isinstance(base, str | os.PathLike) else base
    if not isinstance(loaded, Mapping) or not isinstance(changes, Mapping):
        raise TrialError(
            f"`overwrite_deepspeed_config` got {type(loaded).__name__} and {type(changes).__name__}. "
            "Give a dict or a JSON file's path, and a dict of changes."
        )
    return copy.deepcopy(_merged(loaded, changes))


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**base, **{key: _merged(base.get(key), value) for key, value in changes.items()}}


def _read(path: Path) -> Any:
    try:
        return parse_json(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise TrialError(f"`overwrite_deepspeed_config` cannot read {path}: {error}. Give a JSON file.") from None
