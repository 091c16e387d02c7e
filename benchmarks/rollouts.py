"""GRPO's and distillation's speed and memory on the CPU, in fp32, against TRL's trainers, taking turns.

A contender is truestep:off|inductor[:FLAG=VALUE...], or trl:micro=N (completions in a micro-batch) with any of :static
(a static cache), :continuous (transformers' continuous batching) and :checkpointing. No completion ends early, and
every group has an advantage, so all contenders do the same work. Ratios are to the first one named.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import transformers
from jobs import DATA, SMOL
from training import ratio, take_turns

MODEL, TEACHER = f"{SMOL}-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPTS = {"gsm8k": 2, "long": 1, "distill": 16}  # in a step
LONG_TOKENS = 1000


def prompts(job, count):
    """GSM8K's questions. A long prompt has worked examples before its question, other ones for each."""
    rows = list(map(json.loads, (DATA / "gsm8k/test.jsonl").read_text().splitlines()))
    tokenizer, solved = transformers.AutoTokenizer.from_pretrained(MODEL), reversed(rows)
    for row in rows[:count]:
        ids = tokenizer(row["question"]).input_ids
        while job == "long" and len(ids) < LONG_TOKENS:
            ids = tokenizer("{question}\n{answer}\n\n".format(**next(solved))).input_ids + ids
        yield {"prompt": [{"role": "user", "content": tokenizer.decode(ids[-LONG_TOKENS:])}]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=PROMPTS)
    parser.add_argument("contenders", nargs="*", default=["trl:micro=4", "truestep:auto"])
    parser.add_argument("--prompts", type=int, help=f"Prompts in a step. Default: {PROMPTS}.")
    parser.add_argument("--length", type=int, default=64, help="Tokens in a completion.")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--warm_up", type=int, default=1, help="Untimed steps. Give 2 where a contender compiles.")
    options = parser.parse_args()
    batch = options.prompts or PROMPTS[options.job]
    with tempfile.TemporaryDirectory() as root:
        rows = prompts(options.job, batch * (options.warm_up + options.turns + 1))
        Path(root, "rows.json").write_text(json.dumps(list(rows)))
        Path(root, "job.json").write_text(json.dumps({"batch": batch, "length": options.length}))
        contenders = take_turns(options.job, options, root, "rollout_contenders.py")
    print(f"| {options.job} | Steps an hour | Ratio (range) | Peak GB |\n|---|---|---|---|")
    for each in contenders:
        speed, peak = 3600 / statistics.median(each.seconds), each.report["peak_bytes"] / 1e9
        print(f"| {each.name} | {speed:.0f} | {ratio(each, contenders[0])} | {peak:.2f} |")


if __name__ == "__main__":
    main()
