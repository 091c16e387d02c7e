"""rollouts.jsonl: a line for each completion that was trained on, within a bound on its size."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from truestep.checkpoint.files import read_json_lines, replace_text, write_json_lines
from truestep.config.as_json import finite_or_null


class RolloutLog:
    def __init__(self, path: Path, megabytes: float) -> None:
        self._path, self._most_bytes, self._last_step = path, int(megabytes * 1e6), -1

    def add(self, step: int, lines: Iterable[dict[str, Any]]) -> None:
        """Call it in every step, also with no line, so that it sees where a run has gone back."""
        if not self._most_bytes:
            return
        if step != self._last_step + 1:  # a stopped run may have written past its last checkpoint
            write_json_lines(self._path, (line for line in read_json_lines(self._path) if line["step"] < step))
        self._last_step = step
        with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(json.dumps(finite_or_null(line), ensure_ascii=False, default=str) + "\n" for line in lines)
        if self._path.stat().st_size > self._most_bytes:
            newer_half = self._path.read_bytes()[-(self._most_bytes // 2 + 1) :]
            replace_text(self._path, newer_half.partition(b"\n")[2].decode())
