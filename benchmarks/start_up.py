"""Seconds from the command to the end of step 1, with warm caches: SmolLM2-135M on the demo's rows, on the CPU.

trainer   a plain script for transformers' Trainer, in one process
truestep  `truestep train` on the same batches, in one process
demo      examples/demo.py: two ranks, ZeRO-2, Inductor, and an evaluation and samples before step 1
mistake   `truestep train` with --eval_steps and no evaluation data, until it has said so
"""

import argparse
import os
import re
import runpy
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DEMO = Path(__file__).resolve().parents[1] / "examples/demo.py"
MODEL, ROWS = "HuggingFaceTB/SmolLM2-135M", "runs/demo/data/rows.jsonl"
TRAINER = f"""
import json, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

tokenizer = AutoTokenizer.from_pretrained("{MODEL}")
tokenizer.pad_token = tokenizer.eos_token
rows = []
for row in map(json.loads, open("{ROWS}")):
    prompt, answer = tokenizer([row["prompt"] + "\\n", row["completion"] + tokenizer.eos_token])["input_ids"]
    rows.append(dict(input_ids=prompt + answer, labels=[-100] * len(prompt) + answer))
model = AutoModelForCausalLM.from_pretrained("{MODEL}", dtype=torch.float32)
arguments = TrainingArguments(
    "run", per_device_train_batch_size=8, train_sampling_strategy="sequential", logging_steps=1, report_to="none"
)
Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), rows).train()
"""
TRAIN = f"""
    -m truestep train --model_name_or_path {MODEL} --train_file {ROWS} --output_dir run --overwrite_output_dir
    --global_batch_size 8 --shuffle false --logging_steps 1
""".split()
COMMANDS = {"trainer": ["-c", TRAINER], "truestep": TRAIN, "demo": [DEMO], "mistake": [*TRAIN, "--eval_steps", "9"]}


def has_ended_wait(name, log):
    if name in ("trainer", "mistake"):
        return re.search("'loss'|no evaluation data", log.read_text())
    metrics = Path("runs/demo" if name == "demo" else "run", "metrics.jsonl")
    return metrics.exists() and '"grad_norm"' in metrics.read_text()


def wait_of(name):
    for metrics in Path().glob("**/metrics.jsonl"):
        metrics.write_text("")
    environment, log = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1"}, Path("log")
    started = time.perf_counter()
    with log.open("w") as output:
        command = [sys.executable, *COMMANDS[name]]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)
    try:
        while True:
            has_exited = process.poll() is not None
            if has_ended_wait(name, log):
                return time.perf_counter() - started
            if has_exited:
                sys.exit(f"{name} failed:\n{log.read_text()[-3000:]}")
            time.sleep(0.05)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # ranks die with their launcher
            process.wait()
            time.sleep(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contenders", nargs="+", choices=COMMANDS)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--warm_up", type=int, default=1, help="Untimed starts, which fill the caches.")
    options, demo = parser.parse_args(), runpy.run_path(str(DEMO))
    seconds = {name: [] for name in options.contenders}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        demo["write"]("rows", demo["questions_and_answers"]())
        for turn in range(-options.warm_up, options.turns):
            for name in options.contenders[:: -1 if turn % 2 else 1]:
                waited = wait_of(name)
                seconds[name] += [waited] * (turn >= 0)
    print("| | Seconds (range) |\n|---|---|")
    for name, own in seconds.items():
        print(f"| {name} | {statistics.median(own):.1f} ({min(own):.1f}-{max(own):.1f}) |")


if __name__ == "__main__":
    main()
