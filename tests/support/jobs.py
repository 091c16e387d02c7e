"""`truestep train` on forked ranks, and what it leaves behind."""

import json

from tests.support.ranks import try_ranks
from truestep.cli.main import main


def flags(**settings):
    words = []
    for name, value in settings.items():
        if value is not None:
            words += [f"--{name}", *map(str, value if isinstance(value, list | tuple) else [value])]
    return words


def try_train(ranks=1, **settings):
    """The exit code, and all that the ranks printed."""
    defaults = {"compile": "off", "report_to": "none", "mixed_precision": "no"}
    outcomes = try_ranks(ranks, main, ["train", *flags(**defaults | settings)])
    codes = [
        1 if outcome.error else outcome.value if outcome.exit_code == 0 else outcome.exit_code for outcome in outcomes
    ]
    codes = [getattr(outcome.error, "exit_code", code) for outcome, code in zip(outcomes, codes, strict=True)]
    return max(codes, key=abs), "".join(outcome.output for outcome in outcomes)


def train(ranks=1, **settings):
    code, output = try_train(ranks, **settings)
    assert code == 0, output[-8000:]
    return output


def read_lines(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def read_steps(run):
    return [line for line in read_lines(run) if "loss" in line]


def read_json(path):
    return json.loads(path.read_text())


def always_sharded(stage, **options):
    """A DeepSpeed config under which even tiny parameters are sharded."""
    return {"zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **options}}
