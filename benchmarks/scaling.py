"""How truestep scales: memory with ZeRO-3's ranks, time and memory with the batch, and compiling with a warm cache."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from jobs import DATA, MINILM, SMOL

MRPC = ["--train_file", DATA / "mrpc/train.tsv", "--task_name", "mrpc", "--model_name_or_path", MINILM]
GSM8K = ["--train_file", DATA / "gsm8k/test.jsonl", "--model_name_or_path", SMOL]


def train(*flags, cache=None):
    """The steps' metrics, and compile.json."""
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-m", "truestep", "train", "--use_cpu", "--output_dir", run, *map(str, flags)]
        environment = os.environ | ({"TRUESTEP_CACHE": cache} if cache else {})
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
        lines = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
        return lines, json.loads(Path(run, "compile.json").read_text())


def ranks():
    print("| ZeRO-3 ranks | Peak GB a rank |\n|---|---|")
    for count in (1, 2, 4):
        layout = ["--num_processes", count, "--zero_stage", 3, "--compile", "off"]
        lines, _ = train(*GSM8K, *layout, "--global_batch_size", count, "--max_seq_length", 96, "--max_steps", 2)
        print(f"| {count} | {lines[-1]['peak_memory_bytes'] / 1e9:.2f} |")


def batch():
    print("| Batch | Micro-batches | Tokens a step | ms a token | Peak GB |\n|---|---|---|---|---|")
    for size, tokens in ((16, 1024), (160, 1024), (160, 16384)):
        flags = ["--global_batch_size", size, "--micro_batch_tokens", tokens, "--max_steps", max(4, 320 // size)]
        _, *lines = train(*MRPC, *flags, "--compile", "off")[0]
        cost = statistics.median(1000 * line["seconds"] / line["tokens"] for line in lines)
        figures = f"{statistics.fmean(line['tokens'] for line in lines):.0f} | {cost:.2f}"
        print(f"| {size} | to {tokens} tokens | {figures} | {lines[-1]['peak_memory_bytes'] / 1e9:.2f} |")


def cache():
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--compile", "inductor", "--global_batch_size", 2, "--max_steps", 1]
        cold, warm = (train(*MRPC, *flags, cache=folder)[1]["compile_seconds"] for _ in range(2))
    print(f"Compiling MiniLM: {cold:.1f} s with an empty cache, then {warm:.1f} s ({warm / cold:.2f}).")


if __name__ == "__main__":
    parts = {"ranks": ranks, "batch": batch, "cache": cache}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
