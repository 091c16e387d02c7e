"""Teaches a small pretrained model to explain Python's standard library: two ranks, ZeRO-2, compiled blocks."""

import importlib
import inspect
import json
import random
import subprocess
import sys
from pathlib import Path

FOLDER = Path("runs/demo")
MODULES = "os os.path math cmath operator itertools heapq bisect statistics shutil time random ast inspect signal"


def questions_and_answers():
    for name in MODULES.split():
        for function, value in inspect.getmembers(importlib.import_module(name), inspect.isroutine):
            answer = " ".join((inspect.getdoc(value) or "").partition("\n\n")[0].split())
            if not function.startswith("_") and 20 < len(answer) < 110 and function not in answer:
                yield {"prompt": f"What does {name}.{function} do?", "completion": answer}


def write(name, rows):
    path = FOLDER / "data" / f"{name}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def main():
    rows = list(questions_and_answers())
    random.Random(0).shuffle(rows)
    samples = [{"prompt": f"What does {name} do?"} for name in ("math.cbrt", "os.getppid")]
    rows = [row for row in rows if {"prompt": row["prompt"]} not in samples]
    import torch

    command = f"""
        train --model_name_or_path HuggingFaceTB/SmolLM2-135M --output_dir {FOLDER} --overwrite_output_dir
        --train_file {write("train", rows[32:])} --validation_file {write("validation", rows[:32])}
        --sample_prompts {write("samples", samples)} --eval_on_start
        --global_batch_size 16 --max_steps 16 --learning_rate 2e-4 --warmup_steps 2 --logging_steps 2
        --num_processes 2 --zero_stage 2 --compile inductor {"--use_cpu" * (torch.cuda.device_count() == 1)}
    """.split()
    print("truestep", *command, end="\n\n", flush=True)
    return subprocess.run([sys.executable, "-m", "truestep", *command]).returncode


if __name__ == "__main__":
    sys.exit(main())
