"""Training speed and memory on the CPU, in fp32: truestep against its peers, taking turns on the same batches.

A contender is truestep:off|inductor|auto[:no_dropout][:FLAG=VALUE...], trainer[:flat][:compile], hf (the same
script with truestep.hf's Trainer), trl[:flat][:compile][:checkpointing] (SFTTrainer, with its chunked head),
lightning[:flat] or deepspeed[:flat]. trainer and trl take :micro=N, the rows in a micro-batch. Ratios are to the first
one named. All are in memory at once: for zero3, two take about 18 GB.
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
from jobs import JOBS, MNIST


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
        launcher += ["--use_deepspeed"] if ranks and name.startswith("trainer") else []
        command = [sys.executable, *launcher, Path(__file__).with_name(script), job_name, name, folder]
        with (folder / "log").open("w") as log:
            environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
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


def take_turns(job_name, options, root, script="contenders.py", steps=1):
    """The contenders that the options name, with their `seconds`."""
    contenders = []
    try:
        for index, name in enumerate(options.contenders):
            contenders.append(Contender(job_name, name, Path(root, str(index)), script))
            if options.warm_up > 1:
                contenders[-1].take(options.warm_up - 1)
        for turn in range(options.turns):
            for contender in contenders[:: -1 if turn % 2 else 1]:
                contender.seconds.append(contender.take(steps))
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
    parser.add_argument("contenders", nargs="+")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--warm_up", type=int, default=4, help="Untimed steps. truestep:auto compiles in its fourth.")
    options = parser.parse_args()
    job = JOBS[options.job]
    if job.data is MNIST:
        lengths = [197] * 10_000  # an image's patches, and its class token
    else:
        lengths = [len(row["input_ids"]) for row in job.rows(transformers.AutoTokenizer.from_pretrained(job.model))]
    size = job.batch * job.steps_a_turn
    tokens = [sum(lengths[options.warm_up * job.batch + turn * size :][:size]) for turn in range(options.turns)]
    with tempfile.TemporaryDirectory() as root:
        if job.layers:
            job.save_copy(Path(root, "model"), num_hidden_layers=job.layers)
        contenders = take_turns(options.job, options, root, steps=job.steps_a_turn)
    print(f"| {options.job} | Tokens/s | Ratio (range) | Peak GB | Last loss |\n|---|---|---|---|---|")
    for each in contenders:
        speed = statistics.median(count / seconds for count, seconds in zip(tokens, each.seconds, strict=True))
        peak, loss = each.report["peak_bytes"] / 1e9, each.report["loss"]
        print(f"| {each.name} | {speed:.0f} | {ratio(each, contenders[0])} | {peak:.2f} | {loss:.4f} |")
    trainers = [each for each in contenders if each.name.startswith(("trainer", "trl"))]
    fastest = min(trainers, key=lambda each: sum(each.seconds), default=None)
    for each in contenders:
        if fastest and each.name.startswith(("truestep", "hf")):
            print(f"{each.name} against {fastest.name}, the fastest peer: {ratio(each, fastest)}")
        if each.name.startswith("truestep:auto"):
            print(f"{each.name}: {''.join(each.verdicts) or 'still choosing'}")
        if each.report.get("computed_tokens"):
            print(f"{each.name}: {each.report['tokens'] / each.report['computed_tokens']:.2f} tokens a computed one")
    print("Seconds to the end of the first step:", {each.name: round(each.start_up, 1) for each in contenders})
    print("Seconds:", json.dumps({each.name: [round(turn, 2) for turn in each.seconds] for each in contenders}))


if __name__ == "__main__":
    main()
