"""What Dynamo did since a starting point: graphs, breaks and recompiles, with their places."""

from typing import Any

import torch._dynamo
from torch._dynamo.utils import counters, guard_failures


def graphs_so_far() -> int:
    return counters["stats"]["unique_graphs"]


class Findings:
    def __init__(self) -> None:
        self._graphs = graphs_so_far()
        self._breaks = len(torch._dynamo.graph_break_reasons)
        self._failures = {code: len(failures) for code, failures in guard_failures.items()}
        self.recompiles: list[str] = []

    @property
    def graphs(self) -> int:
        return graphs_so_far() - self._graphs

    @property
    def breaks(self) -> list[str]:
        return [_describe_break(found) for found in torch._dynamo.graph_break_reasons[self._breaks :]]

    def note_recompiles(self, place: str, *, expected: bool) -> None:
        """Call after a compile. Dynamo logs a failed guard for each older graph: the last one is the nearest."""
        for code, failures in list(guard_failures.items()):
            if len(failures) > self._failures.get(code, 0) and not expected:
                self.recompiles.append(f"recompile at {place}: {_first_line(failures[-1])}")
            self._failures[code] = len(failures)


def _describe_break(found: Any) -> str:
    place = f"{found.user_stack[-1].filename}:{found.user_stack[-1].lineno}" if found.user_stack else "an unknown line"
    return f"graph break at {place}: {_first_line(found.reason)}"


def _first_line(text: object) -> str:
    return str(text).strip().partition("\n")[0][:300]
