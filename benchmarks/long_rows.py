"""Memory and speed on long rows. Every contender runs the same script for SFTTrainer, on a random model.

    long_rows.py split     the speed of rows that two ranks split, against two ranks with a whole row each
    long_rows.py memory    a rank's memory for one such row at SmolLM2's full depth, against one process
    long_rows.py growth    one process with gradient checkpointing, against TRL, on ever longer rows

Memory is what a step's peak has beyond a step's on short rows: in tensors, by torch's profiler, and in the process.
"""

import argparse
import importlib
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SHAPES = {  # SmolLM2-135M's blocks; and Llama 3 8B's proportions at a 32nd of its width
    "split": {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3},
    "growth": {"hidden_size": 128, "intermediate_size": 448, "num_attention_heads": 4, "num_key_value_heads": 1},
}
SHAPES["memory"] = SHAPES["split"]
LAYERS, VOCABULARY, SHORT = {"split": 4, "memory": 30, "growth": 8}, 4096, 64
RECOMPUTED = {"gradient_checkpointing": True}
CONTENDERS = {  # the ranks, the config's settings, and the trainer's
    "whole rows": (2, {}, {}),
    "split": (2, {"gradient_accumulation_steps": 2}, {"sequence_parallel_size": 2}),
    "one process": (1, {}, {}),
    "one split row": (2, {}, {"sequence_parallel_size": 2}),
    "trl": (1, RECOMPUTED, {}),
    "truestep": (1, RECOMPUTED, {}),
    "tiles": (1, RECOMPUTED, {"mlp_tile_tokens": 1024}),
    "tiles and offload": (1, RECOMPUTED | {"activation_offloading": True}, {"mlp_tile_tokens": 1024}),
}


def contend(job, name, lengths, folder):
    import datasets
    import torch
    import transformers
    import trl
    from jobs import SMOL

    _, settings, own = CONTENDERS[name]
    library, steps = trl if name == "trl" else importlib.import_module("truestep.trl"), []

    class Measure(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            self.profile = torch.profiler.profile(profile_memory=True)
            self.profile.start()
            self.started = time.perf_counter()

        def on_step_end(self, *args, **kwargs):
            seconds, peak = time.perf_counter() - self.started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            self.profile.stop()
            events = [each for each in self.profile.profiler.kineto_results.events() if each.name() == "[memory]"]
            sizes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
            steps.append({"seconds": seconds, "added": 1024 * peak, "tensors": max(itertools.accumulate(sizes))})

    settings = {"gradient_checkpointing": False, "per_device_train_batch_size": 1, "max_length": None} | settings
    settings |= {"bf16": False, "use_cpu": True, "save_strategy": "no", "num_train_epochs": 1, "report_to": "none"}
    arguments = trl.SFTConfig(folder, train_sampling_strategy="sequential", logging_steps=1, **settings)
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": LAYERS[job], "vocab_size": VOCABULARY, "max_position_embeddings": 2**17}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPES[job], **sizes))
    batch = 2 if job == "split" else 1
    rows = [torch.randint(VOCABULARY, (length,)).tolist() for length in (SHORT, SHORT, *lengths) for _ in range(batch)]
    given = {"train_dataset": datasets.Dataset.from_dict({"input_ids": rows}), "callbacks": [Measure()]}
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    (trainer := library.SFTTrainer(model, arguments, processing_class=tokenizer, **given, **own)).train()
    found = [step | {key: step[key] - steps[1][key] for key in ("added", "tensors")} for step in steps[2:]]
    found[-1]["loss"] = trainer.state.log_history[-2]["loss"]
    Path(folder, f"rank-{arguments.process_index}.json").write_text(json.dumps(found))


def measure(job, name, lengths):
    """For each length, the slowest and the fullest rank's figures."""
    with tempfile.TemporaryDirectory() as folder:
        launcher = ["-m", "truestep", "launch", "--num_processes", "2"] if CONTENDERS[name][0] > 1 else []
        command = [sys.executable, *launcher, __file__, job, name, "--folder", folder, "--lengths", *map(str, lengths)]
        unmapping = {"MALLOC_MMAP_THRESHOLD_": str(2**18)} if name == "trl" else {}  # as truestep has it for tiles
        done = subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | unmapping)
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stderr[-3000:]}")
        ranks = [json.loads(path.read_text()) for path in Path(folder).glob("rank-*.json")]
    return [{key: max(own[key] for own in step) for key in step[0]} for step in zip(*ranks, strict=True)]


def compare_split(length, turns):
    pairs = [[measure("split", name, [length])[0] for name in ("whole rows", "split")] for _ in range(turns)]
    print("| | Tokens/s | A rank's tensors, MB | Its process, MB | Loss |\n|---|---|---|---|---|")
    for name, runs in zip(("whole rows", "split"), zip(*pairs, strict=True), strict=True):
        seconds, tensors, added = (
            statistics.median(run[key] for run in runs) for key in ("seconds", "tensors", "added")
        )
        print(
            f"| {name} | {2 * length / seconds:.0f} | {tensors / 1e6:.0f} | {added / 1e6:.0f} | {runs[0]['loss']:.5f} |"
        )
    speeds = ", ".join(f"{whole['seconds'] / split['seconds']:.0%}" for whole, split in pairs)
    sizes = ", ".join(f"{split['tensors'] / whole['tensors']:.0%}" for whole, split in pairs)
    print(f"Split, by turn: {speeds} of the speed, in {sizes} of the tensors' memory.")


def compare_memory(job, names, lengths):
    print(f"| Tensors / process, MB (seconds) | {' | '.join(f'{length:,}' for length in lengths)} | Loss |")
    print("|---" * (len(lengths) + 2) + "|")
    for name in names:
        steps = measure(job, name, lengths)
        cells = " | ".join(f"{x['tensors'] / 1e6:.0f} / {x['added'] / 1e6:.0f} ({x['seconds']:.0f})" for x in steps)
        print(f"| {name} | {cells} | {steps[-1]['loss']:.5f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=SHAPES)
    parser.add_argument("names", nargs="*", default=["trl", "tiles", "tiles and offload"])
    parser.add_argument("--lengths", type=int, nargs="+")
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder:
        contend(options.job, options.names[0], options.lengths, options.folder)
    elif options.job == "split":
        compare_split((options.lengths or [8192])[0], options.turns)
    elif options.job == "memory":
        compare_memory("memory", ["one process", "one split row"], options.lengths or [8192])
    else:
        compare_memory("growth", options.names, options.lengths or [4096, 8192, 16384, 32768])
