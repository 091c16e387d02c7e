"""Which curves the page shows."""

from collections.abc import Callable, Sequence

import numpy as np

from truestep.tools.report.plot import Curve, Plot
from truestep.tools.report.runs import NOTHING, Series, StoredRun

_LOOP_FIGURES = {
    *("epoch", "loss", "grad_norm", "learning_rate", "examples", "tokens", "skipped", "peak_memory_bytes"),
    *("seconds", "data_seconds", "optimizer_seconds", "eval_loss", "eval_samples", "computed_tokens"),
    *("reward", "eval_reward", "rollout_seconds"),
}


def charts(runs: Sequence[StoredRun]) -> list[Plot]:
    """The loss, the loop's other figures, and then whatever the trials reported themselves."""
    all_series = [series for run in runs for series in (*run.training.values(), *run.evaluation.values())]
    if not all_series:
        return []
    start = max(min(series.steps[0] for series in all_series) - 1, 0)
    span = (start, max(start + 1, *(series.steps[-1] for series in all_series)))
    marks = {
        "resume": [run.steps_of("resume") for run in runs],
        "evals": [run.evaluated_steps for run in runs],
        "saves": [run.steps_of("save") for run in runs],
        "skipped": [run["skipped"].steps.tolist() for run in runs],
    }

    def curves(pick: Callable[[StoredRun], Series], suffix: str = "", *, dotted: bool = False) -> list[Curve]:
        found = [Curve(index, pick(run), run.name + suffix, dotted) for index, run in enumerate(runs)]
        return [curve for curve in found if len(curve.series.steps)]

    def trained(name: str) -> list[Curve]:
        return curves(lambda run: run[name])

    def evaluated(name: str) -> list[Curve]:
        return curves(lambda run: run.evaluation.get(name, NOTHING), ", evaluation", dotted=True)

    unit = work_unit(runs)
    own_evaluation = {name: None for run in runs for name in run.evaluation if name not in _LOOP_FIGURES}
    own_training = {name: None for run in runs for name in run.training if name not in _LOOP_FIGURES}
    wanted = [  # the title, the curves, and whether the axis starts at zero
        ("Reward", trained("reward") + evaluated("eval_reward"), False),
        ("Loss", trained("loss") + evaluated("eval_loss"), False),
        ("Learning rate", trained("learning_rate"), True),
        ("Gradient norm, before clipping", trained("grad_norm"), False),
        (f"Throughput, {unit} a second", curves(lambda run: _rate(run, unit)), True),
        ("Peak memory of a rank, GiB", curves(_memory), True),
        *((name, evaluated(name), False) for name in own_evaluation),
        *((name, trained(name), False) for name in own_training),
    ]
    shown = [chart for chart in wanted if chart[1]]
    return [
        Plot(title, found, span, marks, from_zero, wide=index == 0)
        for index, (title, found, from_zero) in enumerate(shown)
    ]


def work_unit(runs: Sequence[StoredRun]) -> str:
    return "tokens" if all(run.counts_tokens for run in runs if run.training) else "examples"


def _rate(run: StoredRun, unit: str) -> Series:
    work = run[unit]
    seconds = run["seconds"].at(work.steps)
    return Series(work.steps, work.values / np.where(seconds > 0, seconds, np.nan))


def _memory(run: StoredRun) -> Series:
    return Series(run["peak_memory_bytes"].steps, run["peak_memory_bytes"].values / 2**30)
