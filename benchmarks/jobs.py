"""The benchmarks' jobs. Every contender gets the same rows in the file's order, so the same batches."""

import csv
import json
import os
from dataclasses import dataclass
from pathlib import Path

DATA = Path(os.environ.get("TRUESTEP_SHARED", "../shared")) / "data"
MINILM, SMOL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M"


@dataclass(frozen=True)
class Job:
    model: str
    batch: int
    classifier: bool
    steps_a_turn: int
    zero3_ranks: int = 0

    def rows(self, tokenizer):
        return mrpc("train.tsv", tokenizer) if self.classifier else gsm8k(tokenizer)


JOBS = {
    "smol": Job(SMOL, 8, False, 1),
    "minilm": Job(MINILM, 16, True, 5),
    "bert": Job("bert-base-cased", 16, True, 1),
    "zero3": Job(SMOL, 8, False, 1, zero3_ranks=2),
}


def mrpc(name, tokenizer):
    with (DATA / "mrpc" / name).open(encoding="utf-8-sig", newline="") as file:
        return [
            {**tokenizer(row["#1 String"], row["#2 String"], truncation=True, max_length=128)}
            | {"label": int(row["Quality"])}
            for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        ]


def gsm8k(tokenizer):
    rows = []
    for row in map(json.loads, (DATA / "gsm8k/test.jsonl").read_text(encoding="utf-8").splitlines()):
        question, answer = tokenizer([row["question"] + "\n", row["answer"]])["input_ids"]
        answer.append(tokenizer.eos_token_id)
        rows.append({"input_ids": question + answer, "labels": [-100] * len(question) + answer})
    return rows
