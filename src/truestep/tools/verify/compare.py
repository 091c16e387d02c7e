"""Compares `verify`'s runs with the reference, and finds the feature that makes them differ."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from truestep.checkpoint.files import read_json_lines
from truestep.checkpoint.format import folder_name
from truestep.checkpoint.reader import Checkpoint
from truestep.config.layout import NO_ZERO, SHORT_ROWS
from truestep.loop.record.own_files import EVAL_RESULTS, METRICS
from truestep.tools.verify.plan import DROPOUT_OFF, STEPS, Plan
from truestep.tools.worker import Start

_RUNS = "truestep.tools.verify.runs"
# Relative. An update's is wide because Adam turns rounding in a small gradient into a whole step.
_TOLERANCES = {
    "no": {"loss": 1e-4, "norm": 1e-3, "update": 2e-2},
    "tf32": {"loss": 5e-3, "norm": 3e-2, "update": 0.25},
    "fp16": {"loss": 5e-3, "norm": 3e-2, "update": 0.25},
    "bf16": {"loss": 3e-2, "norm": 0.15, "update": 0.6},
}
_ROUNDING_NOISE = 1e-4  # a gradient this far below the usual one is zero but for rounding, as a key's bias has
_FLIPPED = 0.1  # the share of rollouts in which rounding may have chosen another token
_STEP_CHECKS = 4  # the first rows, which a layout's features can change


@dataclass(frozen=True)
class Comparison:
    check: str
    difference: float | None  # None where there was nothing to compare
    tolerance: float
    detail: str = ""

    @property
    def agrees(self) -> bool:
        return self.difference is None or self.difference <= self.tolerance


def verify(plan: Plan, start: Start, say: Callable[[str], None]) -> tuple[list[Comparison], str | None]:
    """The table's rows, and the cause of a difference."""
    say(f"Taking {STEPS} steps on the requested layout, then resuming them.")
    precision = start(plan.job.layout.num_processes, f"{_RUNS}:requested", plan)
    if (record := json.loads((plan.root / "requested/run.json").read_bytes()))[DROPOUT_OFF]:
        say("Dropout is switched off for this check. In training it is on, and two layouts draw different masks.")
        plan = replace(plan, without_dropout=True)
    say("Taking the reference's steps, then resuming on another layout.")
    judge = _Judge(plan.root, start(1, f"{_RUNS}:reference_and_move", plan))
    limits = _TOLERANCES[precision]
    # A GPU's kernels are not deterministic, so only a CPU repeats itself bit for bit.
    on_cpu = record["device"] == "cpu"
    reloaded = _relative([_eval_loss(plan.root / "requested")], [judge.reference["reloaded_loss"]])
    rows = [
        *judge.step_rows("requested", precision),
        judge.update_row("save and resume", "resumed", "requested", 0.0 if on_cpu else limits["update"]),
        judge.update_row("resume on another layout", "moved", "requested", limits["update"]),
        Comparison("export and reload", reloaded, limits["loss"]),
    ]
    if "other_rollouts" in judge.reference:  # with less precision than fp32's, near ties flip too often to tell
        rows.append(Comparison("rollouts", judge.reference["other_rollouts"] if precision == "no" else None, _FLIPPED))
        if not any(size for own in judge.reference["gradients"].values() for size in own.values()):
            say("Warning: no rollout had an advantage, so the steps changed nothing and could not be compared.")
    if all(row.agrees for row in rows[:_STEP_CHECKS]):
        return rows, next((row.check for row in rows if not row.agrees), None)
    for cause, plan in _without_features(plan, precision, record.get("shares_prefixes", False)):  # noqa: B020
        say(f"They differ. Trying without {cause.partition(':')[0]}.")
        precision = start(plan.job.layout.num_processes, f"{_RUNS}:train", plan, "reduced")
        if all(row.agrees for row in judge.step_rows("reduced", precision)):
            return rows, cause
    return rows, "unknown: the difference stays with every feature off. Does the loss draw random numbers?"


def _without_features(plan: Plan, precision: str, shares_prefixes: bool) -> Iterator[tuple[str, Plan]]:
    """Each plan has one feature fewer than the last."""
    layout = plan.job.layout
    features: list[tuple[str, dict[str, Any]]] = [
        ("compile", {"compile": "off"}),
        ("shared prefixes", {"share_prefixes": False} if shares_prefixes else {}),
        ("the settings for long rows", SHORT_ROWS),
        ("packing", {} if plan.trial else {"packing": False}),
        ("gradient checkpointing", {"gradient_checkpointing": False}),
        ("precision", {} if precision == "no" else {"mixed_precision": "no", "master_weights": True, "tf32": None}),
        ("engine", NO_ZERO | {"engine": "torch"}),
        (
            "micro-batches: the model mixes the examples in a batch, or the loss is not a sum over them",
            plan.reference_micro_batches | {"num_processes": 1},
        ),
    ]
    for cause, changes in features:
        if any(getattr(layout, name) != value for name, value in changes.items()):
            plan = plan.on(**changes)
            yield cause, plan


@dataclass(frozen=True)
class _Judge:
    root: Path
    reference: dict[str, Any]

    def step_rows(self, name: str, precision: str) -> list[Comparison]:
        limits, own, theirs = _TOLERANCES[precision], _steps(self.root / name), _steps(self.root / "reference")
        # A policy's loss is a sum of terms of about 1 that all but cancel.
        least = {"loss": 1.0 if "reward" in own[0] else 1e-12, "grad_norm": 1e-12}
        losses, norms = (
            _relative([line[key] for line in own], [line[key] for line in theirs], least[key]) for key in least
        )
        return [
            Comparison("loss", losses, limits["loss"]),
            Comparison("gradient norm", norms, limits["norm"]),
            self.update_row("worst parameter update", name, "reference", limits["update"]),
            Comparison(
                "evaluation", _relative([_eval_loss(self.root / name)], [self.reference["eval_loss"]]), limits["loss"]
            ),
        ]

    def update_row(self, check: str, name: str, other: str, tolerance: float) -> Comparison:
        """How far one run's weights are from another's, as a share of the way that they have moved."""
        runs = [Checkpoint(self.root / run / folder_name(STEPS)) for run in (name, other)]
        worst = (0.0, "")
        for engine, gradients in self.reference["gradients"].items():
            stored = [run.engine(engine) for run in runs]
            usual = sorted(gradients.values())[len(gradients) // 2]
            with safe_open(self.root / f"start-{engine}.safetensors", "pt") as start:
                for key in (key for key, size in gradients.items() if not 0 < size < usual * _ROUNDING_NOISE):
                    own, theirs = (part.weight(key, torch.float32) for part in stored)
                    # The second term allows for updates so small that storing the weight rounds them.
                    way = (theirs - start.get_tensor(key)).norm() + 1e-5 * theirs.norm() + 1e-30
                    apart = (own - theirs).abs()
                    if tolerance and stored[0].dtype(key) == torch.bfloat16:  # each step may round by a whole spacing
                        apart = (apart - (STEPS + 1) * 2**-7 * torch.maximum(own.abs(), theirs.abs())).clamp(min=0)
                    share = (apart.norm() / way).item()
                    worst = max(worst, (math.inf if math.isnan(share) else share, key))
        return Comparison(check, worst[0], tolerance, worst[1] if worst[0] else "")


def _steps(run: Path) -> list[dict[str, Any]]:
    return [line for line in read_json_lines(run / METRICS) if "loss" in line]


def _eval_loss(run: Path) -> float | None:
    path = run / EVAL_RESULTS
    return json.loads(path.read_bytes()).get("eval_loss") if path.exists() else None


def _relative(found: list[float | None], expected: list[float | None], least: float = 1e-12) -> float | None:
    if all(value is None for value in (*found, *expected)):
        return None
    shares = [
        math.inf if own is None or theirs is None else abs(own - theirs) / max(abs(theirs), least)
        for own, theirs in zip(found, expected, strict=True)
    ]
    return max(math.inf if math.isnan(share) else share for share in shares)
