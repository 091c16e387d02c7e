"""DPO's speed and memory on the CPU, in fp32: truestep against TRL's DPOTrainer, taking turns on the same batches.

A contender is truestep:off|inductor[:FLAG=VALUE...], or trl, which first searches for its fastest micro-batch, unless
it has any of :micro=N (pairs in a micro-batch), :balanced, :precompute (no second model), :compile and :checkpointing.
The contender script is trl's script with truestep's import.
Every pair is new, as in a run of one epoch: where the reference is computed before the first step, each turn is charged
its share of that time. Ratios are to the first one named.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from preference_jobs import BATCHES, read_rows
from training import ratio, take_turns


def answers_share(row):
    return len(json.dumps([row["chosen"], row["rejected"]])) / len(json.dumps(row))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=BATCHES)
    parser.add_argument("contenders", nargs="*", default=["trl", "truestep:off"])
    parser.add_argument("--batch", type=int, help=f"Pairs in a step. Default: {BATCHES}.")
    parser.add_argument("--max_length", type=int, default=512)
    parser.add_argument("--long_prompts", action="store_true", help="Take the pairs that are mostly prompt.")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--warm_up", type=int, default=1, help="Untimed steps. Give 2 where a contender compiles.")
    options = parser.parse_args()
    batch = options.batch or BATCHES[options.job]
    with tempfile.TemporaryDirectory() as root:
        rows = read_rows(options.job, options.max_length)
        rows = sorted(rows, key=answers_share) if options.long_prompts else rows
        rows = rows[: batch * (options.warm_up + options.turns)]
        Path(root, "rows.json").write_text(json.dumps(rows))
        Path(root, "job.json").write_text(json.dumps({"batch": batch, "max_length": options.max_length}))
        contenders = take_turns(options.job, options, root, "preference_contenders.py")
        for contender in contenders:
            contender.found = json.loads((contender.folder / "found.json").read_text())
    for each in contenders:
        tokens, reference = each.found["tokens"], each.found["reference_seconds"]
        each.tokens = tokens[options.warm_up :]
        each.seconds = [own + reference * n / sum(tokens) for own, n in zip(each.seconds, each.tokens, strict=True)]
    show(options.job, contenders)


def show(job, contenders):
    print(f"| {job} | Tokens/s | Ratio (range) | Peak GB | Last loss |\n|---|---|---|---|---|")
    for each in contenders:
        speed = statistics.median(n / seconds for n, seconds in zip(each.tokens, each.seconds, strict=True))
        peak, loss = each.report["peak_bytes"] / 1e9, each.report["loss"]
        print(f"| {each.name} | {speed:.0f} | {ratio(each, contenders[0])} | {peak:.2f} | {loss:.4f} |")
    peers = [each for each in contenders if each.name.startswith("trl")]
    fastest = min(peers, key=lambda each: sum(each.seconds), default=None)
    for each in contenders:
        if fastest and each not in peers:
            speed, memory = ratio(each, fastest), each.report["peak_bytes"] / fastest.report["peak_bytes"]
            print(f"{each.name} against {fastest.name}, TRL's fastest: {speed}, in {memory:.0%} of its memory")
    for each in (each for each in contenders if "computed_tokens" in each.found):
        computed = sum(each.found["computed_tokens"][-len(each.tokens) :])
        print(f"{each.name}: {sum(each.tokens) / computed:.2f} tokens a computed one")


if __name__ == "__main__":
    main()
