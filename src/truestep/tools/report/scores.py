"""The final models' scores, on the evaluation data and on the test file."""

from collections.abc import Sequence

from truestep.tools.report.figures import ABSENT, number
from truestep.tools.report.runs import USES, StoredRun


class ScoreTable:
    """A row for each run and use, and a column for each metric."""

    def __init__(self, runs: Sequence[StoredRun]) -> None:
        found = [
            (index, USES[prefix], {name.removeprefix(f"{prefix}_"): value for name, value in results.items()})
            for index, run in enumerate(runs)
            for prefix, results in run.results.items()
        ]
        names = dict.fromkeys(name for _, _, scores in found for name in scores)
        self.columns = sorted(names, key=lambda name: name == "samples")
        self.rows = [(index, use, [_cell(scores, name) for name in self.columns]) for index, use, scores in found]
        self.notes = dict.fromkeys(each["note"] for run in runs for each in run.details.values() if "note" in each)


def _cell(scores: dict[str, float | None], name: str) -> str:
    return ABSENT if name not in scores else "not finite" if scores[name] is None else number(scores[name])
