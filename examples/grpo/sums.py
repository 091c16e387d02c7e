"""Sums with a checkable answer. As a script, it writes train.jsonl and test.jsonl into a folder: sums.py FOLDER."""

import itertools
import json
import random
import re
import sys
from pathlib import Path

HELD_OUT = 32


def correct(completions, answer, **_):
    """1 if the last number that the model wrote is the sum."""
    numbers = (re.findall(r"\d+", turns[-1]["content"]) for turns in completions)
    return [float(found[-1:] == [str(total)]) for found, total in zip(numbers, answer, strict=True)]


def splits():
    pairs = list(itertools.combinations(range(2, 26), 2))
    random.Random(0).shuffle(pairs)
    rows = [{"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": a + b} for a, b in pairs]
    return {"train": rows[HELD_OUT:], "test": rows[:HELD_OUT]}


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for name, rows in splits().items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
