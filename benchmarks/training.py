"""Training speed and memory on the CPU, in fp32: truestep against its peers, taking turns on the same batches.

A contender is truestep:off|inductor|auto[:no_dropout][:FLAG=VALUE...], hf (a script for Trainer, with truestep's
import), trainer, trl[:lora] (SFTTrainer), script[:lora] (that with truestep's import), lightning[:flat] or
deepspeed[:flat]. trainer and trl first search for their fastest way, unless options name one: :micro=N (rows in a
micro-batch), :balanced (rows of like length share a micro-batch), :flat (no padding), :compile or :checkpointing.
Ratios are to the first one named. All are in memory at once: for zero3, two take about 18 GB.
"""

import argparse
import json
import os
import re
import select
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers
from jobs import JOBS, MNIST, length

SEARCHED = ("trainer", "trl", "trl:lora", "cached")


class Contender:
    def __init__(self, job_name, name, folder, script):
        self.name, self.folder, self.seconds = name, folder, []
        folder.mkdir()
        for pipe in ("go", "done"):
            os.mkfifo(folder / pipe)
        # Open at both ends, so that a contender that has died blocks nothing.
        self.go, self.done = (os.open(folder / pipe, os.O_RDWR) for pipe in ("go", "done"))
        ranks = job_name in JOBS and JOBS[job_name].zero3_ranks
        launcher = ["-m", "truestep", "launch", "--num_processes", str(ranks)] if ranks else []
        launcher += ["--use_deepspeed"] if ranks and name.startswith(SEARCHED) else []
        command = [sys.executable, *launcher, Path(__file__).with_name(script), job_name, name, folder]
        with (folder / "log").open("w") as log:
            environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"}
            self.process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment)
        started = time.perf_counter()
        self.wait()
        self.start_up = time.perf_counter() - started  # to the end of its first step

    def wait(self):
        while not select.select([self.done], [], [], 1)[0]:
            if self.process.poll() is not None:
                sys.exit(f"{self.name} failed:\n{(self.folder / 'log').read_text()[-3000:]}")
        self.report = json.loads(os.read(self.done, 4096))

    def take(self, steps):
        started = time.perf_counter()
        os.write(self.go, bytes([steps]))
        if steps:
            self.wait()
        return time.perf_counter() - started


def at_its_fastest(job_name, name, root, script):
    """The peer's name with its best options. The search has its own process, to stay out of the peer's peak memory."""
    searcher = Contender(job_name, f"{name}:search:micro=1", Path(root, f"{name}-search"), script)
    searcher.take(0)
    searcher.process.wait()
    print(f"{name} is fastest with {searcher.report['best']}. Rounds: {searcher.report['trials']}", flush=True)
    return f"{name}:{searcher.report['best']}"


def take_turns(job_name, options, root, script="contenders.py", steps=1):
    """The contenders that the options name, with their `seconds`. With no turns, the program ends after the search."""
    names = [at_its_fastest(job_name, name, root, script) if name in SEARCHED else name for name in options.contenders]
    if not options.turns:
        sys.exit()
    contenders = []
    try:
        for index, name in enumerate(names):
            contenders.append(Contender(job_name, name, Path(root, str(index)), script))
            if options.warm_up > 1:
                contenders[-1].take(options.warm_up - 1)
        for turn in range(options.turns):
            for contender in contenders[:: -1 if turn % 2 else 1]:
                contender.seconds.append(contender.take(steps))
            print("Seconds:", *(f"{each.name} {each.seconds[-1]:.2f}" for each in contenders), sep="  ", flush=True)
        for contender in contenders:
            contender.take(0)
            contender.verdicts = re.findall(r".* the speed of eager ones", (contender.folder / "log").read_text())
    finally:
        for contender in contenders:
            contender.process.kill()
    return contenders


def ratio(own, other):
    ratios = [theirs / ours for theirs, ours in zip(other.seconds, own.seconds, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("contenders", nargs="*", help="Default: trainer, trl where it applies, and truestep:inductor.")
    parser.add_argument("--turns", type=int, default=5, help="0 only searches.")
    parser.add_argument("--warm_up", type=int, default=4, help="Untimed steps. truestep:auto compiles in its fourth.")
    options = parser.parse_args()
    job = JOBS[options.job]
    options.contenders = options.contenders or ["trainer", *["trl"] * job.is_causal, "truestep:inductor"]
    rows = job.rows(None if job.data is MNIST else transformers.AutoTokenizer.from_pretrained(job.model))
    size, first = job.batch * job.steps_a_turn, options.warm_up * job.batch
    tokens = [sum(length(rows[first + turn * size + row]) for row in range(size)) for turn in range(options.turns)]
    with tempfile.TemporaryDirectory() as root:
        if job.layers:
            job.save_copy(Path(root, "model"), num_hidden_layers=job.layers)
        contenders = take_turns(options.job, options, root, steps=job.steps_a_turn)
    print(f"| {options.job} | Tokens/s | Ratio (range) | Peak GB | Last loss |\n|---|---|---|---|---|")
    for each in contenders:
        speed = statistics.median(count / seconds for count, seconds in zip(tokens, each.seconds, strict=True))
        peak, loss = each.report["peak_bytes"] / 1e9, each.report["loss"]
        print(f"| {each.name} | {speed:.0f} | {ratio(each, contenders[0])} | {peak:.2f} | {loss:.4f} |")
    trainers = [each for each in contenders if each.name.startswith(SEARCHED)]
    fastest = min(trainers, key=lambda each: sum(each.seconds), default=None)
    for each in contenders:
        if fastest and each.name.startswith(("truestep", "hf", "script")):
            print(f"{each.name} against {fastest.name}, the fastest peer: {ratio(each, fastest)}")
        if each.name.startswith("truestep:auto"):
            print(f"{each.name}: {''.join(each.verdicts) or 'still choosing'}")
        if each.report.get("computed_tokens"):
            print(f"{each.name}: {each.report['tokens'] / each.report['computed_tokens']:.2f} tokens a computed one")
    print("Seconds to the end of the first step:", {each.name: round(each.start_up, 1) for each in contenders})


if __name__ == "__main__":
    main()
