"""Kills a two-rank `truestep train` at seeded random moments: python -m tests.checkpoint.soak [KILLS]."""

import os
import random
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

from tests.support.jobs import flags, train
from tests.support.models import save_tiny_model, token_rows, write_rows
from tests.support.ranks import try_ranks
from tests.support.reference import assert_same_weights
from tests.support.toy import figures, final_weights
from truestep.cli.main import main


def last_saved(run):
    return max((int(path.name.split("-")[1]) for path in run.glob("checkpoint-*")), default=0)


def train_until_killed(job, victims, not_before, trigger, delay):
    run, started = job["output_dir"], time.time()

    def has_come():
        if trigger == "start" or last_saved(run) < not_before:
            return trigger == "start"
        paths = run.glob(".checkpoint-*.partial") if trigger == "save" else run.glob("metrics.jsonl")
        return any(path.stat().st_mtime > started for path in paths)

    def kill():
        while True:
            try:
                if has_come():
                    break
            except FileNotFoundError:
                pass
            time.sleep(0.001)
        time.sleep(delay)
        os.kill(os.getpid(), signal.SIGKILL)

    if int(os.environ["RANK"]) in victims:
        threading.Thread(target=kill, daemon=True).start()
    return main(["train", *flags(**job)])


def soak(root, kills, seed=0):
    """Returns how many kills left a save unfinished, and the steps that the runs resumed from."""
    job = {
        "model_name_or_path": save_tiny_model(root / "model", "gpt2", dropout=0.1),
        "train_file": write_rows(root / "rows.jsonl", token_rows(37)),
        "global_batch_size": 6,
        "learning_rate": 0.01,
        "max_steps": 5 * kills + 30,
        "zero_stage": 2,
        "save_steps": 2,
        "save_total_limit": 1,
        "compile": "off",
        "report_to": "none",
    }
    run, generator, mid_save, reached = root / "killed", random.Random(seed), 0, set()
    for _ in range(kills):
        trigger, longest = generator.choices([("start", 1.0), ("step", 0.1), ("save", 0.02)], [1, 5, 4])[0]
        victims, delay = generator.choice([[0], [1], [0, 1]]), generator.uniform(0, longest)
        moment = victims, last_saved(run) + generator.choice([0, 2, 2]), trigger, delay
        outcomes = try_ranks(2, train_until_killed, job | {"output_dir": run}, *moment, as_launcher=True)
        assert -signal.SIGKILL in [outcome.exit_code for outcome in outcomes], outcomes
        assert "damaged" not in outcomes[0].output
        mid_save += any(run.glob(".checkpoint-*.partial"))
        reached.add(last_saved(run))
    train(2, **job, output_dir=run)
    train(2, **job, output_dir=root / "unbroken")
    assert_same_weights(final_weights(run), final_weights(root / "unbroken"), tolerance=0)
    assert figures(run) == figures(root / "unbroken")
    return mid_save, sorted(reached)


if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 50
    with tempfile.TemporaryDirectory() as folder:
        from tests.checkpoint import soak as importable  # ranks find a function by its module's name

        unfinished, steps = importable.soak(Path(folder), count)
    print(f"{count} kills, {unfinished} of them in a save; resumed from steps {steps}.")
    print("The weights and the metrics equal the unbroken run's, bit for bit.")
