"""Where tokenized data and compiled code are kept between runs."""

import os
from pathlib import Path


def cache_dir(kind: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "truestep"
    return Path(os.environ.get("TRUESTEP_CACHE") or default).expanduser().absolute() / kind
